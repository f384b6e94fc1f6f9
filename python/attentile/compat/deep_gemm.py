"""DeepGEMM's indexer functions, on attentile. Its matrix products are not here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attentile import _arguments, _indexer

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_LOGIT_TYPES = (torch.float32, torch.bfloat16)
# Callers read rows in wide loads, so each starts on a multiple of this many bytes.
_ROW_ALIGNMENT = 1024


def get_num_sms() -> int:
    """The current card's multiprocessors, for `get_paged_mqa_logits_metadata`; 1 without a card."""
    if not torch.cuda.is_available():
        return 1
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Float32 [T, N], or with `max_seqlen_k` that many columns, counted from each row's start."""
    codes, scales = _pair("kv", kv)
    _arguments.tensor("kv[0]", codes, _arguments.tensor("q", q, q))
    from_start = _arguments.integer("max_seqlen_k", max_seqlen_k) > 0
    if codes.dim() != 2:
        raise ValueError(f"kv[0] has shape {list(codes.shape)}; it must be [keys, 128]")
    # DeepGEMM stops at the last key, where indexer.logits would leave the row empty.
    ends = _arguments.tensor("cu_seq_len_k_end", cu_seq_len_k_end, q).clamp(max=codes.shape[0])
    return _indexer.logits(
        q, codes, weights, k_scale=scales, starts=cu_seq_len_k_start, ends=ends,
        max_seqlen_k=max_seqlen_k if from_start else None, fill=clean_logits,
        out=_padded_rows(q, q.shape[:-2], max_seqlen_k if from_start else codes.shape[0]),
    )  # fmt: skip


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule: attentile's kernel shares out its own work."""
    _refuse_indices(indices)
    _arguments.tensor("context_lens", context_lens, context_lens)
    return context_lens.new_zeros(_arguments.integer("num_sms", num_sms) + 1, 2, dtype=torch.int32)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Float32 [B * S, max_context_len]. `context_lens` is [B, S], or [B] for causal tokens."""
    _refuse_indices(indices)
    _arguments.tensor("q", q, q)
    _arguments.tensor("weights", weights, q)
    per_token = _arguments.tensor("context_lens", context_lens, q).dim() != 1
    if q.dim() != 4:
        raise ValueError(f"q has shape {list(q.shape)}; it must be [batch, tokens, heads, 128]")
    batch, tokens, heads, _ = q.shape
    if weights.shape != (batch * tokens, heads):
        raise ValueError(
            f"weights has shape {list(weights.shape)}; it must be [batch * tokens, heads] = "
            f"{[batch * tokens, heads]}"
        )
    if _arguments.integer("max_context_len", max_context_len) < 0:
        raise ValueError(f"max_context_len is {max_context_len}; it must not be negative")
    return _indexer.logits(
        q, kv_cache, weights.unflatten(0, (batch, tokens)), page_table=block_table,
        ends=context_lens if per_token else None, seqlens_k=None if per_token else context_lens,
        max_seqlen_k=max_context_len, fill=clean_logits,
        out=_padded_rows(q, (batch, tokens), max_context_len),
    ).flatten(0, 1)  # fmt: skip


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`fp8_mqa_logits`, with q as (codes, None). FP4 is refused."""
    _arguments.dtype("logits_dtype", logits_dtype, _LOGIT_TYPES)
    result = fp8_mqa_logits(
        _fp8_codes(q), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k
    )
    return _in_dtype(result, logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits`, with q as (codes, None). FP4 is refused."""
    _arguments.dtype("logits_dtype", logits_dtype, _LOGIT_TYPES)
    result = fp8_paged_mqa_logits(
        _fp8_codes(q), kv_cache, weights, context_lens, block_table, schedule_meta,
        max_context_len, clean_logits, indices,
    )  # fmt: skip
    return _in_dtype(result, logits_dtype)


def _pair(name: str, value: object) -> tuple[Tensor, Tensor | None]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (codes, scales)")
    return value[0], value[1]


def _fp8_codes(q: object) -> Tensor:
    codes, scales = _pair("q", q)
    if scales is not None:
        raise NotImplementedError("q's scales must be None: attentile has no FP4 indexer")
    return codes


def _refuse_indices(indices: Tensor | None) -> None:
    if indices is not None:
        raise NotImplementedError("indices must be None, as it must be for DeepGEMM on Hopper")


def _padded_rows(
    like: Tensor, rows: Sequence[int], columns: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    multiple = _ROW_ALIGNMENT // dtype.itemsize
    stride = (columns + multiple - 1) // multiple * multiple
    return like.new_empty((*rows, stride), dtype=dtype)[..., :columns]


def _in_dtype(logits: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == logits.dtype:
        return logits
    return _padded_rows(logits, logits.shape[:1], logits.shape[1], dtype).copy_(logits)
