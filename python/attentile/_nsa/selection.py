"""Attention over each token's blocks of keys, which can also join NSA's three branches."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attentile import _arguments, _attention, _ops
from attentile._autograd import is_traced
from attentile._library import ops
from attentile._ops import Call
from attentile._transforms import refuse_transforms

_selection = ops.nsa_selection.default
_selection_backward = ops.nsa_selection_backward.default
_SUBJECT = "NSA's selection attention"


class Selection(NamedTuple):
    """What both operators take ahead of a `Call`, in their order."""

    blocks: Tensor
    counts: Tensor | None
    gates: Tensor | None  # with these, the output is the gated sum of the three branches
    compression_out: Tensor | None
    window_out: Tensor | None
    block_size: int


def selection_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    *,
    block_size: int = 64,
    counts: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention in which a token sees only the keys of the blocks that its list names.

    The queries are a sequence's last tokens. One that sees no key gets the output 0 and the LSE
    -inf. Gradients flow from both to q, k and v, except with `page_table`, and have the same bits
    on every run. Every argument is as in `attentile.attention`, but for these:

    Args:
        blocks: Integers, [B, Sq, Hk, n] or [Tq, Hk, n], in any order. Block J is the `block_size`
            keys from J * block_size. A repeated block counts once, and a negative one or one past
            the token's keys not at all. n is at most 512.
        block_size: A multiple of 16, up to 128.
        counts: [B, Sq, Hk] or [Tq, Hk], how many of each list's first entries are in use.
        causal: A token sees no key after its own.

    Returns:
        The output; with `return_lse`, (output, LSE).
    """
    out, lse, _ = attend(
        q, k, v, Selection(blocks, counts, None, None, None, block_size), causal=causal,
        scale=scale, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, page_table=page_table, return_lse=return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def attend(
    q: Tensor, k: Tensor, v: Tensor, own: Selection, *, with_max: bool = False, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and each row's largest logit. Those not asked for may be empty."""
    call, _ = _attention.autocast(_attention.make_call(q, k, v, options), None, Tensor.to)
    _arguments.tensor("blocks", own.blocks, q)
    _arguments.integer("block_size", own.block_size)
    for name, x in (("counts", own.counts), ("gates", own.gates)):
        if x is not None:
            _arguments.tensor(name, x, q)
    trains = _needs_gradient(own, call)
    run = _selection if is_traced() else _forward
    try:
        out, lse, _, largest = run(
            trains, with_max, *own, *call._replace(return_lse=trains or call.return_lse)
        )
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return out, lse, largest


def _split(arguments: tuple[Any, ...]) -> tuple[Selection, Call]:
    count = len(Selection._fields)
    return Selection(*arguments[:count]), Call(*arguments[count:])


def _differentiable(own: Selection, call: Call) -> tuple[Tensor | None, ...]:
    """In the order of the backward operator's results."""
    return call.q, call.k, call.v, own.gates, own.compression_out, own.window_out


def _needs_gradient(own: Selection, call: Call) -> bool:
    inputs = [x for x in _differentiable(own, call) if x is not None]
    if not torch.compiler.is_compiling():
        refuse_transforms(_SUBJECT, inputs)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return False
    if call.page_table is not None:
        raise NotImplementedError(
            f"an input requires grad, but {_SUBJECT} with page_table is forward only; use "
            "torch.no_grad(), or detach the inputs"
        )
    return True


def _forward(keeps_own_output: bool, with_max: bool, *arguments: Any) -> Any:
    own, call = _split(arguments)
    if not _needs_gradient(own, call):
        return _ops.below_autograd(_selection, (keeps_own_output, with_max, *arguments))
    out, lse, own_out, largest = _Attention.apply(*_differentiable(own, call), with_max, own, call)  # type: ignore[no-untyped-call]
    return (
        out,
        lse if call.return_lse else lse.new_empty(0),
        own_out if keeps_own_output else out.new_empty(0, dtype=torch.float32),
        largest,
    )


class _Attention(torch.autograd.Function):
    """Takes the inputs that have gradients, and then the whole call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        with_max, own, call = inputs[-3:]
        arguments = (*own, *call._replace(return_lse=True))
        out, lse, own_out, largest = _ops.below_autograd(_selection, (True, with_max, *arguments))
        ctx.others = [None if isinstance(x, Tensor) else x for x in arguments]
        tensors = (x if isinstance(x, Tensor) else None for x in arguments)
        ctx.save_for_backward(out if own.gates is None else own_out, lse, *tensors)
        ctx.mark_non_differentiable(own_out, largest)
        ctx.set_materialize_grads(False)
        return out, lse, own_out, largest

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, d_lse = output_gradients[:2]
        out, lse, *tensors = ctx.saved_tensors
        if d_out is None:
            d_out = out.new_zeros(out.shape[-1]).expand_as(out)
        arguments = (
            other if x is None else x for x, other in zip(tensors, ctx.others, strict=True)
        )
        try:
            gradients = _selection_backward(d_out, d_lse, out, lse, *arguments)
        except (RuntimeError, ValueError) as error:
            _ops.raise_if_refused(error)
            raise
        kept = zip(gradients, ctx.needs_input_grad, strict=False)
        return *(x if needed else None for x, needed in kept), None, None, None


def _refuse_second_derivatives(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError(f"{_SUBJECT} has no second derivatives")


def _fake_rows(call: Call, wanted: bool) -> Tensor:
    return call.new_out() if wanted else call.q.new_empty(0, dtype=torch.float32)


def _fake_results(keeps_own_output: bool, with_max: bool, *arguments: Any) -> tuple[Tensor, ...]:
    own, call = _split(arguments)
    return (
        call.new_out(),
        _ops.fake_lse(call),
        _fake_rows(call, keeps_own_output and own.gates is not None),
        _ops.fake_lse(call._replace(return_lse=with_max)),
    )


def _fake_gradients(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    own, call = _split(arguments)
    return (
        *(_ops.fake_row_gradient(x) for x in call[:3]),
        lse.new_empty((0,) if own.gates is None else own.gates.shape),
        _fake_rows(call, own.compression_out is not None),
        _fake_rows(call, own.window_out is not None),
    )


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
_kernels.impl(_selection, _forward)
torch.library.register_autograd(_selection_backward, _refuse_second_derivatives)
torch.library.register_fake(_selection, _fake_results)
torch.library.register_fake(_selection_backward, _fake_gradients)
