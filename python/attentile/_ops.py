"""The registered operators, their arguments and their fake kernels.

A result that was not asked for is an empty tensor. Shapes are checked where the kernel runs, so a
compiled function raises the same errors as an eager call.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attentile._library import ops

attention = ops.attention.default
attention_out = ops.attention_out.default
attention_backward = ops.attention_backward.default
explain = ops.explain.default
check_errors = ops.check_errors.default

# How the binding marks a RuntimeError that stands for NotImplementedError.
_UNSUPPORTED = "unsupported: "


class Call(NamedTuple):
    """The arguments that every attention operator ends with, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    return_lse: bool = False
    causal: bool = False
    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    top_left: bool = False
    chunk: int | None = None
    softcap: float | None = None
    q_offset: int | None = None
    k_offset: int | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    sm_margin: int | None = None
    dropout: float | None = None
    deterministic: bool = False
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    key_mask: Tensor | None = None
    key_bias: Tensor | None = None
    mask: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    seed: Tensor | None = None


def raise_if_unsupported(error: RuntimeError) -> None:
    if str(error).startswith(_UNSUPPORTED):
        raise NotImplementedError(str(error).removeprefix(_UNSUPPORTED)) from None


def _fake_float32(q: Tensor, wanted: bool, *shape: int) -> Tensor:
    return q.new_empty(shape if wanted else (0,), dtype=torch.float32)


def _fake_lse(q: Tensor, return_lse: bool) -> Tensor:
    batch, tokens, heads = q.shape[:-3], q.shape[-3:-2], q.shape[-2:-1]
    return _fake_float32(q, return_lse, *batch, *heads, *tokens)


def _fake_attention(
    q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, *options: object
) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], *v.shape[-1:])), _fake_lse(q, return_lse)


def _fake_attention_out(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, *options: object
) -> Tensor:
    return _fake_lse(q, return_lse)


def _fake_row_gradient(x: Tensor) -> Tensor:
    if x.dim() >= 3 and x.stride(-2) > x.stride(-3):
        return x.new_empty(x.transpose(-3, -2).shape).transpose(-3, -2)
    return x.new_empty(x.shape)


def _fake_attention_backward(
    d_out: Tensor | None,
    d_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    wants_sinks: bool,
    wants_key_bias: bool,
    wants_mask: bool,
    *arguments: object,
) -> tuple[Tensor, ...]:
    call = Call(*arguments)  # type: ignore[arg-type]
    q, k = call.q, call.k
    mask_shape = (1, 1, 1, 1, *(() if call.mask is None else call.mask.shape))
    return (
        *(_fake_row_gradient(x) for x in (q, k, call.v)),
        _fake_float32(q, wants_sinks, *q.shape[-2:-1]),
        _fake_float32(q, wants_key_bias, *k.shape[:-2]),
        _fake_float32(q, wants_mask, *mask_shape[-4:-1], *k.shape[-3:-2]),
    )


torch.library.register_fake(attention, _fake_attention)
torch.library.register_fake(attention_out, _fake_attention_out)
torch.library.register_fake(attention_backward, _fake_attention_backward)
