"""The loss that trains the lightning indexer to imitate the main attention."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attentile import _arguments, _autocast, _ops
from attentile._library import ops
from attentile._transforms import refuse_transforms

_forward = ops.indexer_loss.default
_backward = ops.indexer_loss_backward.default


class _Call(NamedTuple):
    """The arguments that both operators end with, in their order."""

    index_q: Tensor
    index_k: Tensor
    index_weights: Tensor
    q: Tensor | None
    k: Tensor | None
    lse: Tensor | None
    indices: Tensor | None
    lengths: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    max_seqlen_k: int | None
    scale: float | None
    deterministic: bool


_TENSOR_COUNT = _Call._fields.index("max_seqlen_k")


def kl_loss(
    index_q: Tensor,
    index_k: Tensor,
    index_weights: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    indices: Tensor | None = None,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    scale: float | None = None,
    lse: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """Each token's KL(target ‖ softmax(logits)) over its keys, which are a list or a range.

    Key j's logit is Σ_g index_weights[g] * max(0, index_q[g] · index_k[j]). Its target is the main
    attention's probability for it, summed over the heads and normalised over the token's keys.
    Other keys may hold NaN. A token without keys has loss 0, and zero gradients.

    Only `index_q`, `index_k` and `index_weights` get gradients.

    Args:
        index_q: [T, G, 128], not quantised. G is at most 64.
        index_k: [N, 128], in `index_q`'s dtype, as `q` and `k` are.
        index_weights: [T, G], with the model's constant factors. Any of bfloat16, float16, float32.
        q: The main attention's queries, [T, H, W], where W is 576 or 512.
        k: Its keys, [N, W], which all heads share.
        indices: [T, K], each token's list of keys. An entry that names no key, such as -1, is
            skipped wherever it is, and a repeated one counts each time.
        lengths: [T]. Only a list's entries before its length count.
        starts: [T], without `indices`: each token's first key. The default is 0.
        ends: [T], without `indices`: the key after its last. The default is N. A range that leaves
            the keys counts as empty; `check_errors` then raises, and the CPU raises at once.
        max_seqlen_k: A bound on the ranges' lengths, with which more tokens are taken at once.
        scale: Multiplies q·k, and is positive. The default is W ** -0.5; a model has its own.
        lse: The main attention's float32 LSE, [H, T]. It is needed if a sink or a window takes
            probability too. Otherwise it saves a pass over the keys.
        deterministic: Gives `index_k`'s gradient the same bits on every run, as all else has.

    Returns:
        Float32 [T].

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """

    def required(name: str, x: object) -> Tensor:
        return _arguments.tensor(name, x, index_q, "index_q")

    def optional(name: str, x: object) -> Tensor | None:
        return None if x is None else required(name, x).detach()

    index_q, k, index_k, q = _autocast.with_keys(
        required("index_q", index_q),
        required("k", k).detach(),
        required("index_k", index_k),
        required("q", q).detach(),
    )
    call = _Call(
        index_q,
        index_k,
        required("index_weights", index_weights),
        q,
        k,
        optional("lse", lse),
        optional("indices", indices),
        optional("lengths", lengths),
        optional("starts", starts),
        optional("ends", ends),
        None if max_seqlen_k is None else _arguments.length_bound("max_seqlen_k", max_seqlen_k),
        None if scale is None else _arguments.real("scale", scale),
        _arguments.flag("deterministic", deterministic),
    )
    trained = call[:3]
    refuse_transforms("attentile.indexer.kl_loss", trained)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in trained)
    # An exported program may be trained, whatever its example inputs were.
    needs_gradient = needs_gradient or torch.compiler.is_exporting()
    try:
        loss: Tensor = _forward(needs_gradient, *call)[0]
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return loss


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = _Call(*inputs[1:])
    logit_gradients = output[1]
    if call.indices is not None:  # then those are all that the gradients need of the target
        call = call._replace(q=None, k=None, lse=None)
    ctx.mark_non_differentiable(logit_gradients)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logit_gradients, *call[:_TENSOR_COUNT])
    ctx.options = call[_TENSOR_COUNT:]


def _differentiate(ctx: Any, d_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    gradients = (None, None, None)
    if d_loss is not None:
        *options, deterministic = ctx.options
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        # Autograd casts the weights' gradient to their dtype.
        gradients = _backward(d_loss, *ctx.saved_tensors, *options, deterministic)
    return (None, *gradients, *[None] * (len(_Call._fields) - len(gradients)))


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError(
        "attentile.indexer.kl_loss does not support double backward: its gradients cannot be "
        "differentiated again"
    )


def _fake_forward(keeps_logit_gradients: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    call = _Call(*arguments)
    kept = call.indices.shape if keeps_logit_gradients and call.indices is not None else (0,)
    return (
        call.index_q.new_empty(call.index_q.shape[:1], dtype=torch.float32),
        call.index_q.new_empty(kept, dtype=torch.float32),
    )


def _fake_backward(d_loss: Tensor, kept: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, weights = arguments[:3]
    return q.new_empty(q.shape), k.new_empty(k.shape), d_loss.new_empty(weights.shape)


torch.library.register_fake(_forward, _fake_forward)
torch.library.register_fake(_backward, _fake_backward)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save)
torch.library.register_autograd(_backward, _refuse_second_derivative)
