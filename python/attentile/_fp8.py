"""Attention that quantises its inputs to 8 bits by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import _arguments, _attention
from attentile._masks.block_mask import BlockMask
from attentile._ops import Call
from attentile._variants import FP8_ATTENTION, Method


def fp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    align: str = "bottom_right",
    chunk: int | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    block_mask: BlockMask | None = None,
    q_offset: int | None = None,
    k_offset: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    sm_margin: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    qk_dtype: torch.dtype = torch.int8,
    smooth_v: bool = True,
    bit_exp: bool = False,
    lazy_rescale: bool = False,
    diagonal_first: bool = False,
    repair_tau: float = -1.0,
) -> Any:
    """Approximates `attention` with 8-bit products, quantising q, k and v by itself. Forward only.

    The arguments up to `out` are those of `attention`, with head sizes up to 256. q, k, v and the
    output have one dtype, which is not FP8. A `key_bias` of -1e8 or less masks its key. With
    `key_ranges` or `block_mask`, `qk_dtype`, `diagonal_first` and `repair_tau` are fixed.

    Args:
        qk_dtype: What q and k are quantised to: torch.int8 or torch.float8_e4m3fn.
        smooth_v: Takes the mean out of v's lopsided channels before they are quantised.
        bit_exp: Makes each weight's byte a linear function of its logit, in place of exp.
        lazy_rescale: Moves a row's reference logit only once a key weighs 256 times as much.
        diagonal_first: Each 128 queries start with the keys at their own place.
        repair_tau: Undoes the rounding of weights from this size up. Negative is off. It takes head
            sizes up to 128.

    Returns:
        The output, shaped like `q` with Dv as its last axis; with `return_lse`, (output, LSE).

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The call needs a gradient, or its back end cannot serve it.
    """
    method, call = _flatten(
        q, k, v, scale=scale, causal=causal, window=window, align=align, chunk=chunk, sinks=sinks,
        key_mask=key_mask, key_bias=key_bias, q_offset=q_offset, k_offset=k_offset,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k, seqlens_q=seqlens_q, seqlens_k=seqlens_k, sm_margin=sm_margin,
        return_lse=return_lse, out=out, qk_dtype=qk_dtype, smooth_v=smooth_v, bit_exp=bit_exp,
        lazy_rescale=lazy_rescale, diagonal_first=diagonal_first, repair_tau=repair_tau,
        key_ranges=key_ranges, block_mask=block_mask,
    )  # fmt: skip
    if out is None:
        call = _attention.autocast(call, None, Tensor.to)[0]
    return FP8_ATTENTION.run(method, call, out, None)


_DEFAULTS: dict[str, Any] = dict(fp8_attention.__kwdefaults__ or {})


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    """Names the back end and kernel that `fp8_attention` would use, or raises what it would."""
    if unknown := options.keys() - _DEFAULTS.keys():
        raise TypeError(f"fp8_attention() got an unexpected keyword argument {min(unknown)!r}")
    method, call = _flatten(q, k, v, **(_DEFAULTS | options))
    out = options.get("out")
    FP8_ATTENTION.refuse_derivatives(out, *call)
    if out is None:
        call = _attention.autocast(call, None, _attention.stand_in)[0]
    return FP8_ATTENTION.plan(method, call, out, None)[0]


def _flatten(
    q: Tensor, k: Tensor, v: Tensor, *, qk_dtype: object, smooth_v: object, bit_exp: object,
    lazy_rescale: object, diagonal_first: object, repair_tau: object, **options: Any,
) -> tuple[Method, Call]:  # fmt: skip
    call = _attention.make_call(q, k, v, options)
    method = Method(
        _arguments.dtype("qk_dtype", qk_dtype, (torch.int8, torch.float8_e4m3fn)) == torch.int8,
        _arguments.flag("smooth_v", smooth_v),
        _arguments.flag("bit_exp", bit_exp),
        _arguments.flag("lazy_rescale", lazy_rescale),
        _arguments.flag("diagonal_first", diagonal_first),
        _arguments.real("repair_tau", repair_tau),
    )
    return method, call
