"""Sparse MLA: each token attends to the slots of a cache that its own list names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import _arguments, _autocast, _ops
from attentile._autograd import is_traced
from attentile._library import ops
from attentile._sparse_autograd import Operators

VALUE_DIM = 512

_sparse_attention = ops.sparse_attention.default
_sparse_attention_out = ops.sparse_attention_out.default


class Call(NamedTuple):
    """The operators' arguments, in order."""

    q: Tensor
    cache: Tensor
    indices: Tensor
    lengths: Tensor | None
    sinks: Tensor | None
    scale: float | None
    num_splits: int
    sm_margin: int
    return_lse: bool
    as_flash_mla: bool
    extra_cache: Tensor | None = None
    extra_indices: Tensor | None = None
    extra_lengths: Tensor | None = None
    deterministic: bool = False


_operators = Operators("sparse_attention", "mla.sparse_attention", Call, ("cache", "extra_cache"))


def sparse_attention(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    lengths: Tensor | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    num_splits: int = 0,
    sm_margin: int | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention of each token over the slots of the cache that its list names.

    All heads of a token share its keys, whose first 512 channels are also the values. There is no
    causal mask but the lists. An entry that names no slot, such as -1, is skipped wherever it is,
    and a repeated one counts each time. Slots that are not listed may hold NaN.

    Gradients flow from the output and the LSE to q, `sinks` and a cache that is not quantised.

    Args:
        q: [B, S, H, W] or [T, H, W], where W is 576 or 512.
        cache: [pages, page_size, W], [pages, page_size, 1, W] or [slots, W], in q's dtype. Or the
            656-byte format (for W = 512, the 584-byte one) as uint8, int8 or float8_e4m3fn; q is
            then not float16. It may have any outer strides, and is never copied.
        indices: [B, S, K] or [T, K], of slots: page * page_size + the place in that page.
        lengths: [B, S], [B] or [T]. Only a list's entries before its length count.
        scale: Multiplies q·k, and is positive. The default is W ** -0.5; a model has its own.
        sinks: [H], a logit for each head that joins the softmax and has no value.
        deterministic: The gradients have the same bits in every run.
        num_splits: A GPU cuts each list into at most this many parts, and a token's bits then
            depend on no other token. 0 chooses by the shapes.
        sm_margin: How many of the GPU's multiprocessors to leave free for other kernels.
        workspace: A uint8 vector of at least `sparse_workspace_bytes`, to allocate none.
        return_lse: Also returns the float32 LSE, [B, H, S] or [H, T], which includes the sinks.
        out: Where to write the output.

    Returns:
        The output, shaped like `q` with 512 as its last axis; with `return_lse`, (output, LSE).

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The back end cannot serve the call, or it lacks a needed gradient.
    """
    call = make_call(
        q, cache, indices, lengths=lengths, scale=scale, sinks=sinks, num_splits=num_splits,
        sm_margin=sm_margin, return_lse=return_lse, deterministic=deterministic,
    )  # fmt: skip
    out, lse, _ = run(call, out, workspace)
    return (out, lse) if call.return_lse else out


def sparse_workspace_bytes(q: Tensor, cache: Tensor, indices: Tensor, **options: Any) -> int:
    """The size of the `workspace` that `sparse_attention` needs for these arguments."""
    return plan(q, cache, indices, **options)[1]


def plan(
    q: Tensor, cache: Tensor, indices: Tensor, *, out: object = None, workspace: object = None,
    **options: Any,
) -> tuple[str, int]:  # fmt: skip
    """The plan's description, and its workspace's size. Runs nothing."""
    call = make_call(q, cache, indices, **options)
    if out is None:
        call = _under_autocast(call)
    try:
        description, size = _ops.below_autograd(ops.explain_sparse_attention.default, call)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return description, size


def make_call(
    q: object, cache: object, indices: object, *, lengths: object = None, scale: object = None,
    sinks: object = None, num_splits: object = 0, sm_margin: object = None,
    return_lse: object = False, deterministic: object = False,
) -> Call:  # fmt: skip
    return Call(
        _arguments.tensor("q", q, q),
        _arguments.tensor("cache", cache, q),
        _arguments.tensor("indices", indices, q),
        None if lengths is None else _arguments.tensor("lengths", lengths, q),
        None if sinks is None else _arguments.tensor("sinks", sinks, q),
        None if scale is None else _arguments.real("scale", scale),
        _arguments.integer("num_splits", num_splits),
        0 if sm_margin is None else _arguments.integer("sm_margin", sm_margin),
        _arguments.flag("return_lse", return_lse),
        False,
        deterministic=_arguments.flag("deterministic", deterministic),
    )


def _under_autocast(call: Call) -> Call:
    if _autocast.active_dtype(call.q) is None:
        return call
    q, cache, extra_cache = _autocast.with_keys(call.q, call.cache, call.extra_cache)
    return call._replace(q=q, cache=cache, extra_cache=extra_cache)


def run(
    call: Call, out: Tensor | None = None, workspace: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the largest logits. What the call does not ask for is empty."""
    if out is None:
        call = _under_autocast(call)
    if workspace is not None:
        _arguments.tensor("workspace", workspace, call.q)
        out = _new_out(call.q) if out is None else out
    if out is not None:
        _arguments.tensor("out", out, call.q)
    traced = is_traced()
    try:
        if out is None:
            out, lse, max_logits = (_sparse_attention if traced else _operators.attend)(*call)
        else:
            lse, max_logits = (_sparse_attention_out if traced else _operators.attend_into)(
                out, workspace, *call
            )
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return out, lse, max_logits


def _new_out(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-1], VALUE_DIM))


def _fake_statistics(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    q = call.q
    tokens_first = call.as_flash_mla and q.dim() == 3
    shape = q.shape[:-1] if tokens_first else (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])
    return (
        q.new_empty(shape if call.return_lse else (0,), dtype=torch.float32),
        q.new_empty(shape if tokens_first else (0,), dtype=torch.float32),
    )


torch.library.register_fake(
    _sparse_attention, lambda q, *rest: (_new_out(q), *_fake_statistics(q, *rest))
)
torch.library.register_fake(
    _sparse_attention_out, lambda out, workspace, *rest: _fake_statistics(*rest)
)
