"""The lightning indexer's logits, exact top-k, and the two in one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import _arguments, _ops
from attentile._library import ops

_indexer = ops.indexer.default
_topk = ops.topk.default

_MAX_TOPK = 4096


class _Call(NamedTuple):
    """The arguments that the indexer's operators end with, in their order."""

    q: Tensor
    k: Tensor
    weights: Tensor
    k_scale: Tensor | None
    page_table: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    seqlens_k: Tensor | None
    max_seqlen_k: int | None
    topk: int | None = None
    fill: bool = False
    slots: bool = False

    def check_types(self) -> None:
        for name, x in (("q", self.q), ("k", self.k), ("weights", self.weights)):
            _arguments.tensor(name, x, self.q)
        _check_optional(
            self.q, "q", k_scale=self.k_scale, page_table=self.page_table, starts=self.starts,
            ends=self.ends, seqlens_k=self.seqlens_k,
        )  # fmt: skip
        if self.max_seqlen_k is not None:
            _check_range("max_seqlen_k", self.max_seqlen_k, 0, _arguments.MOST_TOKENS)
        _arguments.size_within("q", math.prod(self.q.shape[:-2]), "tokens")
        _arguments.flag("fill", self.fill)
        _arguments.flag("slots", self.slots)

    def logit_columns(self) -> int:
        """0 for shapes that the operator will refuse."""
        if self.max_seqlen_k is not None:
            return self.max_seqlen_k
        if self.page_table is None:
            return self.k.shape[0] if self.k.dim() == 2 else 0
        if self.k.dim() < 3 or self.page_table.dim() != 2:
            return 0
        return self.page_table.shape[1] * self.k.shape[1]


def logits(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    k_scale: Tensor | None = None,
    page_table: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    fill: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Scores key j for token t: k_scale[j] * Σ_h weights[t, h] * max(0, q[t, h] · k[j]).

    Each token has a range of keys, which is empty unless it ends after its start. Keys outside it
    may hold NaN. A range that leaves the keys counts as empty, and the keys of a page outside the
    cache score -inf; `check_errors` then raises, and the CPU raises at once.

    Args:
        q: Float8_e4m3fn [T, H, 128], or [B, S, H, 128] with `page_table`. H is at most 64.
        k: Float8_e4m3fn [N, 128]. With `page_table`, the indexer's cache, which is never copied:
            uint8 [pages, page_size, 132] or [pages, page_size, 1, 132].
        weights: Float32, shaped like `q` without its last axis. They include q's scales.
        k_scale: Float32 [N], for keys that are not paged.
        page_table: [B, pages_per_sequence]. N is then pages_per_sequence * page_size.
        starts: [T], each token's first key; not with `page_table`. The default is 0.
        ends: [T] or [B, S], the key after each token's last. The default is N.
        seqlens_k: [B], in place of `ends`: each sequence's keys, its S new ones included. Token i
            sees the first seqlens_k - S + i + 1.
        max_seqlen_k: A bound on the ranges' lengths. The result then has this many columns, and
            key j is at column j - start. An int, or a 0-d tensor on the CPU.
        fill: Write -inf outside the ranges. Otherwise those entries are left as they are.
        out: Where to write the result. Its last axis must be contiguous.

    Returns:
        Float32 [T, N] or [B, S, N].

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value, or needs a gradient.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    bound = _read_bound(max_seqlen_k)
    if bound is None and max_seqlen_k is not None:
        raise ValueError(
            "max_seqlen_k is a tensor that cannot be read without waiting; it sizes the logits, so "
            "it must be an int"
        )
    call = _Call(q, k, weights, k_scale, page_table, starts, ends, seqlens_k, bound, fill=fill)
    call.check_types()
    _check_optional(q, "q", out=out)
    if torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, k, weights, k_scale, out)
    ):
        raise ValueError(
            "an input or out requires grad, but indexer.logits has no backward pass; use "
            "torch.no_grad(), or detach them"
        )
    if out is None:
        columns = call.logit_columns()
        _arguments.size_within("k", columns, "keys")
        out = q.new_empty((*q.shape[:-2], columns), dtype=torch.float32)
    return _write(_indexer, out, None, *call)


def topk(
    scores: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Lists where the `k` largest scores of each row's range are, exactly and repeatably.

    Of equal scores the earlier wins, -0 equals +0, and NaN ranks lowest. Ranges, and errors, are
    as for `indexer.logits`.

    Args:
        scores: [rows, N] or [B, S, N] in float32. Bfloat16 and float16 are copied to that.
        k: From 1 to 4096.
        starts: [rows] or [B, S], each row's first column. The default is 0.
        ends: Likewise, the column after its last. The default is N.
        page_table: [rows or B, pages_per_sequence]. With it, each chosen column is listed as its
            slot in the cache: page * page_size + offset. The cache's size is not known here, so a
            page is an error only if it is negative or its slots do not fit int32.
        page_size: The keys in a page, with `page_table`.
        out: Where to write the result. Its last axis must be contiguous.

    Returns:
        Int32 [rows, k] or [B, S, k]: the chosen columns in ascending order, counted from the
        range's start. A range of under `k` scores is listed whole, and followed by -1.
    """
    _arguments.tensor("scores", scores, scores)
    _check_optional(scores, "scores", starts=starts, ends=ends, page_table=page_table, out=out)
    _check_range("k", k, 1, _MAX_TOPK)
    _arguments.size_within("scores", math.prod(scores.shape[:-1]), "rows")
    _arguments.size_within("scores", math.prod(scores.shape[-1:]), "columns")
    if page_size is not None:
        _arguments.integer("page_size", page_size)
    if out is None:
        out = scores.new_empty((*scores.shape[:-1], k), dtype=torch.int32)
    return _write(_topk, out, scores, k, starts, ends, page_table, page_size)


def select(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    k_scale: Tensor | None = None,
    page_table: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    slots: bool = False,
    workspace: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Lists each token's `topk` best keys: `topk(logits(...))`, without holding all the logits.

    Arguments that are not listed here are those of `logits`.

    Args:
        topk: From 1 to 4096.
        max_seqlen_k: A bound on the ranges' lengths, which shrinks the workspace. A 0-d tensor on
            a GPU is ignored, since reading it would wait.
        slots: List each key as `mla.sparse_attention` takes it: its row of `k`, or with
            `page_table` its slot in the cache. Otherwise keys count from the range's start.
        workspace: Uint8, aligned to 16 bytes, of at least `workspace_bytes(...)`. By default each
            call allocates one.

    Returns:
        Int32 [T, topk] or [B, S, topk], in the keys' order, and then -1 if the range is short.
    """
    bound = _read_bound(max_seqlen_k)
    call = _Call(
        q, k, weights, k_scale, page_table, starts, ends, seqlens_k, bound, topk, slots=slots
    )
    call.check_types()
    _check_range("topk", topk, 1, _MAX_TOPK)
    _check_optional(q, "q", workspace=workspace, out=out)
    if out is None:
        out = q.new_empty((*q.shape[:-2], topk), dtype=torch.int32)
    return _write(_indexer, out, workspace, *call)


_DEFAULTS: dict[str, Any] = dict(select.__kwdefaults__ or {})


def workspace_bytes(q: Tensor, k: Tensor, weights: Tensor, topk: int, **options: Any) -> int:
    """The size of the `workspace` that `select` needs for these arguments. Runs nothing."""
    if unknown := options.keys() - _DEFAULTS.keys():
        raise TypeError(f"select() got an unexpected keyword argument {min(unknown)!r}")
    read = {name: x for name, x in (_DEFAULTS | options).items() if name in _Call._fields}
    read["max_seqlen_k"] = _read_bound(read["max_seqlen_k"])
    call = _Call(q, k, weights, topk=topk, **read)
    call.check_types()
    _check_range("topk", topk, 1, _MAX_TOPK)
    try:
        return int(ops.indexer_workspace_bytes.default(*call))
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise


def _read_bound(max_seqlen_k: int | Tensor | None) -> Any:
    return None if max_seqlen_k is None else _arguments.length_bound("max_seqlen_k", max_seqlen_k)


def _check_optional(owner: Tensor, owner_name: str, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            _arguments.tensor(name, x, owner, owner_name)


def _check_range(name: str, value: int, least: int, most: int) -> None:
    """Of a number that sizes the result, and so cannot wait for the operator's own check."""
    if not least <= _arguments.integer(name, value) <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")


def _write(operator: Callable[..., None], out: Tensor, *arguments: object) -> Tensor:
    try:
        operator(out, *arguments)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
for _name in ("indexer", "indexer_workspace_bytes", "topk"):
    _kernels.impl(_name, torch.library.fallthrough_kernel)
for _operator in (_indexer, _topk):
    torch.library.register_fake(_operator, lambda *arguments: None)
