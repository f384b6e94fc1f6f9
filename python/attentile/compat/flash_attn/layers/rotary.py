"""Rotary position embedding, in plain PyTorch."""

import torch
from torch import Tensor

from attentile.compat._packing import locate_tokens

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first R channels of each head by its token's position. Differentiable in `x`.

    Args:
        x: [B, S, H, D], or [T, H, D] with `cu_seqlens`.
        cos: [positions, R / 2], with R at most D.
        sin: Like `cos`.
        interleaved: Channel 2u pairs with 2u + 1. Otherwise u pairs with u + R / 2.
        inplace: Write the result into `x`.
        seqlen_offsets: The position of each sequence's first token: an int, or [B]. Where a tensor
            puts a token beyond the tables, that token is not rotated.
        cu_seqlens: [B + 1], where each packed sequence starts, and where the last ends.
        max_seqlen: A bound on the packed lengths.
    """
    _check(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    outside = ((positions < 0) | (positions >= len(cos)))[..., None, None]
    rows = positions.clamp(0, len(cos) - 1)[..., None]
    precision = torch.promote_types(x.dtype, torch.float32)
    cos = cos.detach()[rows].to(precision).masked_fill(outside, 1)
    sin = sin.detach()[rows].to(precision).masked_fill(outside, 0)

    half = cos.shape[-1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    a, b = x[..., first], x[..., second]
    a, b = a * cos - b * sin, a * sin + b * cos
    out = x if inplace else x.clone()
    out[..., first], out[..., second] = a, b
    return out


apply_rotary_emb_func = apply_rotary_emb


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's position, broadcasting to x's token axes."""
    if cu_seqlens is None:
        starts = offsets[:, None] if isinstance(offsets, Tensor) else offsets
        return torch.arange(x.shape[1], device=x.device) + starts
    sequence, index = locate_tokens(cu_seqlens, len(x))
    positions = index + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
    return positions.masked_fill(index < 0, -1)


def _check(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None,
    max_seqlen: int | None,
) -> None:
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {list(x.shape)}; it must be [batch, tokens, heads, head_dim], or "
            "[tokens, heads, head_dim] with cu_seqlens"
        )
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}; both must be "
            f"[positions, at most {x.shape[-1] // 2}]"
        )
    batch, length = x.shape[:2] if cu_seqlens is None else (len(cu_seqlens) - 1, max_seqlen)
    if length is None:
        raise ValueError("max_seqlen is None; it must be an int when cu_seqlens is given")
    if isinstance(offsets, Tensor) and offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets has shape {list(offsets.shape)}; it must be [{batch}]")
    needed = length if isinstance(offsets, Tensor) else length + offsets
    if needed > len(cos):
        raise ValueError(f"cos and sin have {len(cos)} positions; they must have {needed} or more")
