"""FlashMLA's decode and prefill functions, dense and sparse.

The LSE leaves out any sink, and is +inf for a row without keys.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import attentile
from attentile import _arguments, _sparse
from attentile.compat._arguments import Length, check_rank, integer_vector
from attentile.compat._lse import with_positive_infinity

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]


@dataclass
class FlashMLASchedMeta:
    """Keeps the schedule of the first dense decode call that gets it, for the later ones."""

    tile_scheduler_metadata: Tensor | None = None

    @property
    def have_initialized(self) -> bool:
        return self.tile_scheduler_metadata is not None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Empty metadata, and the `num_splits` to pass with it. No argument is read."""
    return FlashMLASchedMeta(), None


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of q [B, S, H, W] over k_cache [pages, page_size, Hk, W], without gradients.

    The values are the cache's first `head_dim_v` channels. Returns the output and the LSE,
    [B, H, S]. With `indices` [B, S, K], a query sees only those slots, of which the first
    `topk_length[b]` count, and `is_fp8_kvcache` says that the cache has the 656-byte format, or
    for W = 512 the 584-byte one. The extra cache, indices and lengths add a second list.
    """
    extra = {
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "extra_topk_length": extra_topk_length,
    }
    if num_splits is not None:
        raise ValueError("num_splits must be None, as get_mla_metadata returns it")
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise TypeError(
            f"tile_scheduler_metadata has type {type(tile_scheduler_metadata).__name__}; it must "
            "be the FlashMLASchedMeta that get_mla_metadata returns"
        )
    check_rank("q", q, q, "batch, tokens")
    check_rank("k_cache", k_cache, q, "pages, tokens")
    if indices is not None:
        if causal:
            raise ValueError("causal must be False with indices, which say what each query sees")
        _check_format(k_cache, bool(is_fp8_kvcache))
        _check_value_dim("head_dim_v", head_dim_v)
        _check_extra(extra, q)
        call = _listed_call(q, k_cache, indices, softmax_scale, attn_sink, topk_length)._replace(
            extra_cache=extra_k_cache, extra_indices=extra_indices_in_kvcache,
            extra_lengths=extra_topk_length,
        )  # fmt: skip
        return _sparse.run(call, out)[:2]
    for name, value in {"attn_sink": attn_sink, "topk_length": topk_length, **extra}.items():
        if value is not None:
            raise ValueError(f"{name} must be None without indices")
    if is_fp8_kvcache:
        raise NotImplementedError(
            "is_fp8_kvcache must be False without indices: only sparse MLA reads that format"
        )
    page_table = _arguments.tensor("block_table", block_table, q)
    lengths = integer_vector("cache_seqlens", cache_seqlens, len(q), q)
    schedule = _schedule(tile_scheduler_metadata, q, k_cache, lengths, head_dim_v, bool(causal))
    result, lse = attentile.mla.decode(
        q, k_cache, value_dim=head_dim_v, page_table=page_table, seqlens_k=lengths,
        scale=softmax_scale, causal=bool(causal), schedule=schedule, return_lse=True, out=out,
    )  # fmt: skip
    return result, with_positive_infinity(lse)


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention of q [T, H, W] over the rows of kv [N, 1, W] that indices [T, 1, K] names.

    Returns the output, the largest logits and the LSE; the last two are [T, H]. No gradients flow.
    """
    check_rank("q", q, q, "tokens")
    for name, x, axes in (("kv", kv, "keys, 1, width"), ("indices", indices, "tokens, 1, topk")):
        if _arguments.tensor(name, x, q).dim() != 3 or x.shape[1] != 1:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{axes}]")
    _check_value_dim("d_v", d_v)
    call = _listed_call(q, kv, indices[:, 0], sm_scale, attn_sink, topk_length)
    out, lse, max_logits = _sparse.run(call, out)
    return out, max_logits, lse


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: Length,
    max_seqlen_kv: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Attention of packed q [Tq, H, D] over k [Tk, Hk, D] and v [Tk, Hk, Dv]. The LSE is [Tq, H].

    `is_varlen=False` promises equal lengths, which changes nothing.
    """
    out, lse = attentile.attention(
        q, k, v, scale=softmax_scale, causal=bool(causal), dropout=dropout_p,
        cu_seqlens_q=cu_seqlens_qo, cu_seqlens_k=cu_seqlens_kv, max_seqlen_q=max_seqlen_qo,
        max_seqlen_k=max_seqlen_kv, deterministic=bool(deterministic), return_lse=True,
    )  # fmt: skip
    return out, with_positive_infinity(lse).mT


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: Length,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` with q, k and v side by side, as [T, H, 2 D + Dv]."""
    q, k, v = _split_channels("qkv", qkv, head_dim_qk, 2)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        deterministic, is_varlen,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: Length,
    max_seqlen_kv: Length,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` with k and v side by side, as [Tk, Hk, D + Dv]."""
    k, v = _split_channels("kv", kv, head_dim_qk, 1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv, dropout_p,
        softmax_scale, causal, deterministic, is_varlen,
    )  # fmt: skip


def _check_format(cache: Tensor, is_fp8: bool) -> None:
    if is_fp8 != (cache.element_size() == 1):
        raise ValueError(f"is_fp8_kvcache is {is_fp8}, but k_cache has dtype {cache.dtype}")


def _check_extra(extra: dict[str, Tensor | None], q: Tensor) -> None:
    given = [name for name, value in extra.items() if value is not None]
    for name in given:
        _arguments.tensor(name, extra[name], q)
    for name in ("extra_k_cache", "extra_indices_in_kvcache"):
        if given and name not in given:
            raise ValueError(f"{name} is None; {given[0]} needs it")


def _check_value_dim(name: str, value: int) -> None:
    if _arguments.integer(name, value) != _sparse.VALUE_DIM:
        raise ValueError(f"{name} is {value}; with indices it must be {_sparse.VALUE_DIM}")


def _listed_call(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    scale: float | None,
    sinks: Tensor | None,
    lengths: Tensor | None,
) -> _sparse.Call:
    call = _sparse.make_call(
        q, cache, indices, lengths=lengths, scale=scale, sinks=sinks, return_lse=True
    )
    return call._replace(as_flash_mla=True)


def _schedule(
    metadata: FlashMLASchedMeta,
    q: Tensor,
    cache: Tensor,
    lengths: Tensor,
    value_dim: int,
    causal: bool,
) -> Tensor:
    batch, tokens, heads, width = q.shape
    if metadata.tile_scheduler_metadata is None:
        metadata.tile_scheduler_metadata = attentile.schedule(
            lengths, q_heads=heads, k_heads=cache.shape[2], head_dim=width, value_dim=value_dim,
            q_tokens=tokens, causal=causal,
        )  # fmt: skip
    schedule = metadata.tile_scheduler_metadata
    if len(schedule) != batch:
        raise ValueError(
            f"tile_scheduler_metadata was first used with a batch of {len(schedule)}; one of "
            f"{batch} needs its own, from get_mla_metadata"
        )
    return schedule


def _split_channels(name: str, joined: Tensor, head_dim: int, parts: int) -> tuple[Tensor, ...]:
    """Views of `parts` tensors of `head_dim` channels, and of v, which has the rest."""
    check_rank(name, joined, joined, "tokens")
    value_dim = joined.shape[-1] - parts * _arguments.integer("head_dim_qk", head_dim)
    if head_dim <= 0 or value_dim <= 0:
        raise ValueError(
            f"head_dim_qk is {head_dim}; it must be positive, and leave some of {name}'s "
            f"{joined.shape[-1]} channels for v"
        )
    return joined.split_with_sizes([*[head_dim] * parts, value_dim], dim=-1)
