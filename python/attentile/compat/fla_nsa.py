"""flash-linear-attention's `parallel_nsa`."""

from typing import Any

import torch
from torch import Tensor

from attentile import nsa
from attentile._nsa.attention import attend_window, last_positions
from attentile._nsa.selection import Selection, attend

__all__ = ["parallel_nsa"]

_FORCED_BLOCKS = 3
# The backward pass's workspace grows with the square of the longest sequence's bound.
_MOST_UNBOUNDED_TOKENS = 2**17


def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | int = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: Tensor | tuple[Tensor, Tensor] | None = None,
    head_first: bool = False,
) -> Tensor:
    """NSA with one K and V, whose entries are the means of whole blocks.

    Tensors are [B, T, H, D], and gates [B, T, H]. With `cu_seqlens` B is 1. Without `g_cmp` there
    is no compression branch, so `block_indices` is needed. Given both, the indices are used.
    """
    if g_cmp is None and block_indices is None:
        raise ValueError("block_indices is None; without g_cmp it is needed")
    if block_indices is None and not isinstance(block_counts, Tensor) and block_counts < 1:
        raise ValueError(f"block_counts is {block_counts}; it must be 1 or more")
    if g_swa is None and window_size > 0:
        raise ValueError(f"window_size is {window_size}, but g_swa is None")
    if cu_seqlens is not None and len(q) != 1:
        raise ValueError(f"q has a batch of {len(q)}; with cu_seqlens it must be 1")

    def ours(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x.transpose(1, 2) if head_first else x
        return x if cu_seqlens is None else x.squeeze(0)

    q, k, v, blocks, counts = map(ours, (q, k, v, block_indices, block_counts))
    ones = q.new_ones(()).expand(q.shape[:-1])
    gates = torch.stack([ones if g is None else ours(g) for g in (g_cmp, g_slc, g_swa)], -1)
    q_starts, k_starts = cu_seqlens if isinstance(cu_seqlens, tuple) else (cu_seqlens, cu_seqlens)
    shared: dict[str, Any] = {"scale": scale, "cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts}
    if q_starts is not None and len(q) > _MOST_UNBOUNDED_TOKENS and not _is_recording(q):
        shared["max_seqlen_q"] = int(q_starts.diff().max())

    compression_out = None
    if g_cmp is not None:
        rule: dict[str, Any] = {"length": block_size, "stride": block_size}
        k_entries, v_entries = (nsa.compress(x, cu_seqlens=k_starts, **rule) for x in (k, v))
        placed = {**shared, **rule, **last_positions(q, k, shared)}
        if k_starts is not None:
            (k_entries, placed["cu_seqlens_k"]), v_entries = k_entries, v_entries[0]
        compression_out, lse = nsa.compression_attention(
            q, k_entries, v_entries, return_lse=True, **placed
        )
        if blocks is None:
            blocks = _best_first(q, k_entries, lse, counts, block_size=block_size, **placed)
            blocks = blocks if isinstance(counts, Tensor) else blocks[..., :counts]
    counts = counts if isinstance(counts, Tensor) else None
    window_out = attend_window(q, k, v, window_size, **shared)
    own = Selection(blocks, counts, gates, compression_out, window_out, block_size)
    out = attend(q, k, v, own, causal=True, **shared)[0]
    out = out if cu_seqlens is None else out.unsqueeze(0)
    return out.transpose(1, 2) if head_first else out


def _is_recording(q: Tensor) -> bool:
    return torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing())


def _best_first(q: Tensor, k: Tensor, lse: Tensor, counts: Tensor | int, **options: Any) -> Any:
    """Lists whose first `counts` entries are the best so many."""
    if not isinstance(counts, Tensor) and counts >= _FORCED_BLOCKS:
        return nsa.select_blocks(q, k, lse, count=counts, **options)
    has_counts = isinstance(counts, Tensor) and counts.numel() > 0
    most = max(int(torch.as_tensor(counts).max()) if has_counts else 0, _FORCED_BLOCKS)
    blocks, scores = nsa.select_blocks(q, k, lse, count=most, return_scores=True, **options)
    behind = blocks.amax(-1, keepdim=True) - blocks
    is_forced = (blocks == 0) | ((blocks > 0) & (behind < 2))
    # Of the forced blocks, the nearest come first.
    scores = scores.masked_fill(is_forced, torch.inf).flip(-1)
    return blocks.flip(-1).gather(-1, scores.argsort(dim=-1, descending=True, stable=True))
