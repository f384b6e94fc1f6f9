"""Rows that hold several documents end to end, as `cu_seqlens` over the flattened batch."""

from collections.abc import Callable, Iterator
from inspect import getclosurevars
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

# transformers hands over its pattern as nested closures, each known by the code that it runs.
_ALL_OF = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_SAME_DOCUMENT = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__


def packed_band(mask_function: Callable[..., Any]) -> dict[str, Any] | None:
    """The options for causal documents, with or without a window, or None for any other pattern."""
    causal = False
    widths: list[int] = []
    documents: list[Tensor] = []
    for term in _terms(mask_function):
        code = getattr(term, "__code__", None)
        if term is masking_utils.causal_mask_function:
            causal = True
        elif code is _WINDOW:
            widths += getclosurevars(term).nonlocals.values()
        elif code is _SAME_DOCUMENT:
            documents += getclosurevars(term).nonlocals.values()
        else:
            return None
    if not causal or len(documents) != 1 or (documents[0].diff() < 0).any():
        return None
    window = (min(widths) - 1, 0) if widths else None
    return {"causal": True, "window": window, **_bounds(documents[0])}


def same_document(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, batch: int, length: int) -> Tensor:
    """The boolean [B, 1, S, S] mask that keeps each query to its own document."""
    tokens = torch.arange(batch * length, device=cu_seqlens_q.device).view(batch, 1, length)
    queries, keys = (torch.bucketize(tokens, cu, right=True) for cu in (cu_seqlens_q, cu_seqlens_k))
    return queries[..., None] == keys[..., None, :]


def _terms(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The functions that must all hold for `function` to hold."""
    if getattr(function, "__code__", None) is _ALL_OF:
        (terms,) = getclosurevars(function).nonlocals.values()
        for term in terms:
            yield from _terms(term)
    else:
        yield function


def _bounds(documents: Tensor) -> dict[str, Any]:
    """Takes each token's document number, as [B, S], ascending along each row."""
    is_first = documents.diff(prepend=documents[:, :1] - 1).bool().flatten()
    starts = torch.cat([is_first, is_first.new_ones(1)]).nonzero().flatten().int()
    longest = int(starts.diff().max())
    return {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }
