"""NSA's three branches in one call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import _arguments, _attention
from attentile._nsa.compression import compression_attention, select_blocks
from attentile._nsa.pooling import MOST_TOKENS, check_rule, compress, entry_count
from attentile._nsa.selection import Selection, attend


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    *,
    entries: Sequence[Tensor] | None = None,
    window_kv: Sequence[Tensor] | None = None,
    length: int = 32,
    stride: int = 16,
    block_size: int = 64,
    count: int = 16,
    first_blocks: int = 1,
    local_blocks: int = 2,
    window: int = 512,
    blocks: Tensor | None = None,
    counts: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_entries: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    entry_page_table: Tensor | None = None,
    window_page_table: Tensor | None = None,
    deterministic: bool = False,
    return_blocks: bool = False,
) -> Any:
    """The gated sum of causal attention over compressed entries, selected blocks and a window.

    The queries are a sequence's last tokens. The defaults are the paper's. Gradients flow to q, k,
    v, `gates`, `entries` and `window_kv`, except with pages. The lengths, `scale` and
    `deterministic` are as in `attentile.attention`, and the sizes as in `select_blocks`.

    Args:
        q: [B, Sq, H, D], or [Tq, H, D] with `cu_seqlens_q`.
        k: The selection branch's keys, and by default the others' too.
        v: Likewise for values.
        gates: Shaped like `q`, with 3 as the last axis: compression, selection, window.
        entries: The compressed (keys, values). By default, `compress` makes them from `k` and `v`.
        window_kv: The window's own (keys, values), laid out as `k` and `v` are.
        window: How many keys the window has, the token's own included. 0 leaves the branch out.
        blocks: Lists to use in place of those that `select_blocks` would make.
        counts: As in `selection_attention`.
        cu_entries: [B + 1], where each sequence starts in packed `entries`.
        entry_page_table: The pages of paged `entries`.
        window_page_table: Those of `window_kv`, by default `page_table`. Pages behind the window
            are never read.
        return_blocks: Also return the lists.

    Returns:
        The output, shaped like `q` with v's last axis; with `return_blocks`, (output, blocks).

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    for name, x in (("q", q), ("k", k), ("v", v), ("gates", gates)):
        _arguments.tensor(name, x, q)
    rule: dict[str, Any] = dict(zip(("length", "stride"), check_rule(length, stride), strict=True))
    queries: dict[str, Any] = {
        "scale": scale, "cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q,
        "seqlens_q": seqlens_q,
    }  # fmt: skip
    keys: dict[str, Any] = {
        "cu_seqlens_k": cu_seqlens_k, "max_seqlen_k": max_seqlen_k, "seqlens_k": seqlens_k,
        "page_table": page_table,
    }  # fmt: skip
    _check_keys(q, k, v, keys)
    for name, x in (("q", q), ("k", k)):
        _arguments.size_within(name, math.prod(x.shape[-3:-2]), "tokens", MOST_TOKENS)
    k_window, v_window = (k, v) if window_kv is None else _pair("window_kv", window_kv)
    window_out = attend_window(
        q, k_window, v_window, window, deterministic=deterministic, **queries,
        **(keys if window_page_table is None else {**keys, "page_table": window_page_table}),
    )  # fmt: skip

    if entries is not None:
        k_entries, v_entries = _pair("entries", entries)
    elif cu_entries is not None or entry_page_table is not None:
        raise ValueError("cu_entries or entry_page_table was given without entries")
    else:
        k_entries, v_entries = (
            compress(x, **rule, cu_seqlens=cu_seqlens_k, seqlens=seqlens_k, page_table=page_table)
            for x in (k, v)
        )
        if cu_seqlens_k is not None:
            (k_entries, cu_entries), v_entries = k_entries, v_entries[0]
    placed = {
        **rule, **queries, **last_positions(q, k, {**queries, **keys}), "cu_seqlens_k": cu_entries,
        "page_table": entry_page_table,
    }  # fmt: skip
    if entries is not None and "offset" in placed and entry_page_table is cu_entries is None:
        _check_entry_count(k_entries, entry_count(placed["offset"] + q.shape[1], length, stride))
    if max_seqlen_k is not None and "seqlens_k" in placed:
        bound = _arguments.length_bound("max_seqlen_k", max_seqlen_k)
        placed["max_seqlen_k"] = None if bound is None else entry_count(bound, length, stride)
    compression_out, lse = compression_attention(
        q, k_entries, v_entries, deterministic=deterministic, return_lse=True, **placed
    )
    if blocks is None:
        blocks = select_blocks(
            q, k_entries, lse, block_size=block_size, count=count, first_blocks=first_blocks,
            local_blocks=local_blocks, **placed,
        )  # fmt: skip
    own = Selection(blocks, counts, gates, compression_out, window_out, block_size)
    out = attend(q, k, v, own, causal=True, **queries, **keys)[0]
    return (out, blocks) if _arguments.flag("return_blocks", return_blocks) else out


def attend_window(q: Tensor, k: Tensor, v: Tensor, window: int, **options: Any) -> Tensor | None:
    if _arguments.integer("window", window) < 0:
        raise ValueError(f"window is {window}; it must be 0 or more")
    if window == 0:
        return None
    out: Tensor = _attention.attention(q, k, v, causal=True, window=(window - 1, 0), **options)
    return out


def _check_keys(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
    """What the steps on entries would otherwise report under names of their own."""
    for name in ("cu_seqlens_k", "seqlens_k", "page_table"):
        if options[name] is not None:
            _arguments.tensor(name, options[name], q)
    if (table := options["page_table"]) is not None and table.dim() != 2:
        raise ValueError(f"page_table has shape {list(table.shape)}; it must be [batch, pages]")
    axes = 4 if options["cu_seqlens_k"] is None else 3
    for name, x in (("k", k), ("v", v)):
        if x.dim() != axes:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must have {axes} axes")
        if x.element_size() < 2:
            raise ValueError(f"{name} has dtype {x.dtype}; nsa.attention takes 16 or 32 bits")


def _check_entry_count(entries: object, needed: int) -> None:
    if isinstance(entries, Tensor) and entries.dim() == 4 and entries.shape[1] < needed:
        raise ValueError(
            f"entries has {entries.shape[1]} for each sequence; with this length and stride, k's "
            f"tokens make {needed}"
        )


def _pair(name: str, value: object) -> tuple[Tensor, Tensor]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} has type {type(value).__name__}; it must be a pair (keys, values)")
    return value[0], value[1]


def last_positions(q: Tensor, k: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """What tells the operators on entries that the queries are a sequence's last tokens."""
    if (lengths := options.get("seqlens_k")) is not None:
        return {"seqlens_k": lengths}
    if (starts := options.get("cu_seqlens_k")) is not None:
        return {"seqlens_k": starts.diff()}
    table = options.get("page_table")
    batch, tokens = k.shape[:2] if table is None else (len(table), table.shape[1] * k.shape[1])
    if q.dim() == 4 and options.get("seqlens_q") is None:
        return {"offset": tokens - q.shape[1]}
    return {"seqlens_k": q.new_full((batch,), tokens, dtype=torch.int32)}
