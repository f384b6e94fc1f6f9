"""FlashAttention-3's functions.

The attention functions return the output, or (output, LSE) under `return_attn_probs`. `num_splits`
and `pack_gqa` are performance hints, which attentile's own choices replace.
"""

import math
from typing import Any

import torch
from torch import Tensor

import attentile
from attentile.compat._arguments import Length, Window, refuse, refuse_fp8, unstack
from attentile.compat._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q [B, Sq, H, D] over k [B, Sk, Hk, D] and v [B, Sk, Hk, Dv]."""
    return flash_attn_varlen_func(
        q, k, v, None, None, None, None, None, None, softmax_scale, causal, qv, q_descale,
        k_descale, v_descale, window_size, attention_chunk, softcap, num_splits, pack_gqa,
        deterministic, sm_margin, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [B, S, 3, H, D], or [B, S, H + 2 Hk, D] with H in `num_heads_q`."""
    q, k, v = _unpack(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Length | None,
    max_seqlen_k: Length | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of packed sequences, of which only the first `seqused` tokens may be in use.

    A side whose cu_seqlens is None is batched.
    """
    refuse("latent attention term", qv=qv)
    refuse("FP8 attention", q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    refuse_fp8(q=q, k=k, v=v)
    result = attentile.attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=bool(causal),
        window=window_size,
        chunk=attention_chunk,
        softcap=softcap,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        seqlens_q=seqused_q,
        seqlens_k=seqused_k,
        deterministic=bool(deterministic),
        sm_margin=sm_margin,
        return_lse=bool(return_attn_probs),
    )
    if return_attn_probs and k.numel() == 0:
        # The original marks an empty row with -inf, unless the whole call has no keys.
        out, lse = result
        return out, torch.full_like(lse, math.inf)
    return result


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges attention over disjoint sets of keys.

    Args:
        out_partial: Float32 [splits, B, S, H, D].
        lse_partial: Float32 [splits, B, S, H]. An infinity marks an empty part, whose output may
            hold anything.
        out: Where to write the output.
        out_dtype: The output's dtype, float32 by default.

    Returns:
        The output [B, S, H, D], and the LSE [B, S, H].
    """
    dtype = out_dtype or torch.float32
    if out_partial.dim() != 5:
        raise ValueError(
            f"out_partial has shape {list(out_partial.shape)}; it must be "
            "[splits, batch, tokens, heads, head_dim]"
        )
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"out_dtype is {dtype}; it must be float32, bfloat16 or float16")
    _check_form("out_partial", out_partial, torch.float32, out_partial.shape)
    _check_form("lse_partial", lse_partial, torch.float32, out_partial.shape[:-1])
    if out is not None:
        _check_form("out", out, dtype, out_partial.shape[1:])

    empty = lse_partial.isinf()
    lse_partial = lse_partial.masked_fill(empty, -math.inf)
    weights = lse_partial.softmax(0).masked_fill(empty, 0)
    merged = (weights[..., None] * out_partial.masked_fill(empty[..., None], 0)).sum(0)
    return merged.to(dtype) if out is None else out.copy_(merged), lse_partial.logsumexp(0)


def _unpack(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    if not isinstance(qkv, Tensor) or qkv.dim() != 4:
        return unstack("qkv", qkv, 3, "batch, tokens")
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q is {num_heads_q}; it must say how many of qkv's {heads} heads are "
            "queries, and leave as many for keys as for values"
        )
    return qkv.split_with_sizes([num_heads_q, *[(heads - num_heads_q) // 2] * 2], dim=2)


def _check_form(name: str, x: Tensor, dtype: torch.dtype, shape: torch.Size) -> None:
    if x.dtype != dtype or x.shape != shape:
        raise ValueError(f"{name} is {x.dtype} {list(x.shape)}; it must be {dtype} {list(shape)}")
