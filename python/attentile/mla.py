"""Multi-head latent attention (MLA), in the absorbed form that decoding uses."""

from typing import Any

from torch import Tensor

from attentile import _arguments, _attention, _shortcut
from attentile._ops import Call
from attentile._preparation import prepare_query
from attentile._preparation import write_mla_cache as write_cache
from attentile._sparse import sparse_attention, sparse_workspace_bytes

__all__ = [
    "decode",
    "prepare_query",
    "sparse_attention",
    "sparse_workspace_bytes",
    "workspace_bytes",
    "write_cache",
]


def decode(
    q: Tensor,
    cache: Tensor,
    *,
    value_dim: int = 512,
    page_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    cache_scale: Tensor | float | None = None,
    tree_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    batch_invariant: bool = False,
    num_splits: int = 0,
    sm_margin: int | None = None,
    schedule: Tensor | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention in which a cache's rows are the keys, and their first columns the values.

    It is forward only, and never copies the cache. Options that are not listed here are those of
    `attentile.attention`.

    Args:
        q: [B, S, H, W], or [T, H, W] with `cu_seqlens_q`. A row is `value_dim` latent columns and
            then at most 64 rotary ones.
        cache: [pages, page_size, Hk, W] or [pages, page_size, W]; without `page_table` the first
            two axes are [B, N]. Its dtype is q's, or float8_e4m3fn.
        value_dim: How many of the columns are latent.
        scale: Multiplies q·k. The default is W ** -0.5; a model usually has its own.
        cache_scale: For an FP8 cache: real = stored * scale.

    Returns:
        The output, shaped like `q` with `value_dim` as its last axis; with `return_lse`,
        (output, LSE).
    """
    if (
        seqlens_k is not None
        and tree_mask is None and seqlens_q is None and sm_margin is None
        and return_lse is False
        and type(value_dim) is int
        and type(num_splits) is int and not num_splits
    ):  # fmt: skip
        result = _shortcut.decode(
            q, cache, cache, seqlens_k, page_table, schedule, causal, scale, value_dim, None,
            cache_scale, None, None, sinks, cu_seqlens_q, max_seqlen_q, batch_invariant, out,
            workspace,
        )  # fmt: skip
        if result is not None:
            return result
    call = _make_call(
        q, cache, value_dim=value_dim, page_table=page_table, seqlens_k=seqlens_k, scale=scale,
        causal=causal, cache_scale=cache_scale, tree_mask=tree_mask, sinks=sinks,
        cu_seqlens_q=cu_seqlens_q, seqlens_q=seqlens_q, max_seqlen_q=max_seqlen_q,
        batch_invariant=batch_invariant, num_splits=num_splits, sm_margin=sm_margin,
        schedule=schedule, workspace=workspace, return_lse=return_lse, out=out,
    )  # fmt: skip
    return _attention.run(call, out, workspace)


_DEFAULTS: dict[str, Any] = dict(decode.__kwdefaults__ or {})


def workspace_bytes(q: Tensor, cache: Tensor, **options: Any) -> int:
    """The size of the `workspace` that `decode` needs for these arguments. Runs nothing."""
    if unknown := options.keys() - _DEFAULTS.keys():
        raise TypeError(f"decode() got an unexpected keyword argument {min(unknown)!r}")
    call = _make_call(q, cache, **(_DEFAULTS | options))
    return _attention.plan(call, options.get("out"), None)[1]


def _make_call(
    q: Tensor, cache: Tensor, *, value_dim: int, cache_scale: Tensor | float | None, **options: Any
) -> Call:
    _arguments.tensor("cache", cache, _arguments.tensor("q", q, q))
    if cache_scale is not None:
        _arguments.cache_scale("cache_scale", cache_scale, q)
    call = _attention.make_call(q, cache, cache, {"v_scale": cache_scale, **options})
    return call._replace(latent_dim=_arguments.integer("value_dim", value_dim))
