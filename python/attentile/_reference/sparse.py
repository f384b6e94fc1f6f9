"""Sparse attention, written out as the dense attention that it stands for."""

import math
from typing import Any

import torch
from torch import Tensor

from attentile._reference.accuracy import assert_accurate
from attentile._reference.cache_formats import V4_TOKEN_BYTES, unpack_sparse, unpack_v4
from attentile._reference.forward import attention

_VALUE_DIM = 512


def keys_at(cache: Tensor, slots: Tensor) -> Tensor:
    """The keys that a vector of slots names, in the cache's dtype, or else in FP32."""
    pool = cache[:, None] if cache.dim() == 2 else cache.flatten(2)
    page_size = max(pool.shape[1], 1)
    pages, places = slots // page_size, slots % page_size
    if pool.element_size() > 1:
        return pool[pages, places]
    pool = pool.view(torch.uint8)
    if pool.shape[-1] != V4_TOKEN_BYTES:
        return unpack_sparse(pool[pages, places])
    used, pages = pages.unique(return_inverse=True)
    return unpack_v4(pool[used])[pages, places]


def written_out(
    q: Tensor, cache: Tensor, indices: Tensor, lengths: Tensor | None = None
) -> dict[str, Any]:
    """q, k, v and key_mask of a batch that has a sequence for each token."""
    if lengths is not None and lengths.dim() < q.dim() - 2:
        lengths = lengths[:, None].expand(q.shape[:2])
    lists = indices.flatten(0, -2).long()
    counts = (lists >= 0) & (lists < cache.shape[:-1].numel())
    if lengths is not None:
        counts &= torch.arange(lists.shape[1], device=q.device) < lengths.reshape(-1, 1)
    rows = keys_at(cache, lists[counts])
    keys = rows.new_zeros(*lists.shape, 1, q.shape[-1])
    keys[counts] = rows[:, None]
    queries = q.flatten(0, -3)[:, None]
    return {"q": queries, "k": keys, "v": keys[..., :_VALUE_DIM], "key_mask": counts}


def sparse_attention(
    q: Tensor, cache: Tensor, indices: Tensor, *, lengths: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The FP64 output and LSE. The options are `scale` and `sinks`."""
    out, lse = attention(**written_out(q, cache, indices, lengths), **options)
    return out.view(*q.shape[:-1], _VALUE_DIM), lse.reshape(q.shape[:-1]).mT


def largest_logits(
    q: Tensor, cache: Tensor, indices: Tensor, *, lengths: Tensor | None = None, scale: float
) -> Tensor:
    """FP64, shaped like q without its last axis."""
    dense = written_out(q, cache, indices, lengths)
    logits = scale * dense["q"][:, 0].double() @ dense["k"][:, :, 0].double().mT
    logits = logits.masked_fill(~dense["key_mask"][:, None], -math.inf)
    return torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(-1).view(q.shape[:-1])


def assert_sparse_accurate(
    out: Tensor,
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    lse: Tensor | None = None,
    lengths: Tensor | None = None,
    **options: Any,
) -> None:
    """Holds the results of `mla.sparse_attention` to the rule of `assert_accurate`."""
    if out.shape != (*q.shape[:-1], _VALUE_DIM) or (
        lse is not None and lse.mT.shape != q.shape[:-1]
    ):
        raise AssertionError(f"out or lse has the wrong shape for a q of {list(q.shape)}")
    assert_accurate(
        out.flatten(0, -3)[:, None],
        lse=None if lse is None else lse.mT.flatten(0, -2)[..., None],
        **written_out(q, cache, indices, lengths),
        **options,
    )
