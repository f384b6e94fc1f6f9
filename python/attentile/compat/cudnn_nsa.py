"""The Native Sparse Attention of cuDNN's front end, `cudnn.NSA`.

Tensors are [B, H, S, D], or [T, H, D] with the cumulative lengths. Tiles, `is_persistent`,
`skip_compile` and a cuDNN handle are accepted, and change nothing.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import attentile
from attentile import nsa
from attentile._nsa.selection import Selection, attend

__all__ = [
    "CompressionAttention",
    "compression_attention_wrapper",
    "selection_attention_wrapper",
    "sliding_window_attention_wrapper",
    "topk_reduction_wrapper",
]

_FP8 = torch.float8_e4m3fn
_OUT_TYPES = (torch.float16, torch.bfloat16, _FP8)
# The top-k leaves block 0 and these last ones, counted at the next token, for its caller to add.
_WITHHELD_BLOCKS = 3


class _Results(tuple[Any, ...]):
    """A tuple whose items also answer to their names."""

    _named: dict[str, Any]

    def __new__(cls, **named: Any) -> "_Results":
        results = super().__new__(cls, named.values())
        results._named = named
        return results

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), self._named

    def __getitem__(self, key: Any) -> Any:
        return self._named[key] if isinstance(key, str) else super().__getitem__(key)


class CompressionAttention:
    """Attention in which query i sees the first (i + 1) // r entries, r being queries // entries.

    The samples give the shapes, strides and types of later calls.
    """

    def __init__(
        self, sample_q: Tensor, sample_k: Tensor, sample_v: Tensor, sample_o: Tensor,
        sample_lse: Tensor | None = None, sample_cum_seqlen_q: Tensor | None = None,
        sample_cum_seqlen_k: Tensor | None = None, qk_acc_dtype: torch.dtype = torch.float32,
        pv_acc_dtype: torch.dtype = torch.float32, mma_tiler_mn: tuple[int, int] = (128, 128),
        is_persistent: bool = False, scale_q: float = 1.0, scale_k: float = 1.0,
        scale_v: float = 1.0, inv_scale_o: float = 1.0, scale_softmax: float | None = None,
    ) -> None:  # fmt: skip
        self._samples = (
            sample_q, sample_k, sample_v, sample_o, sample_lse, sample_cum_seqlen_q,
            sample_cum_seqlen_k,
        )  # fmt: skip
        self._sum_types = {"qk_acc_dtype": qk_acc_dtype, "pv_acc_dtype": pv_acc_dtype}
        self._scales = (scale_q, scale_k, scale_v, inv_scale_o, scale_softmax)

    def check_support(self) -> bool:
        """True, or else it raises with the reason."""
        _check_sum_types(**self._sum_types)
        q, k, v, out, lse, q_starts, k_starts = self._samples
        _check_results(q, v, out, lse)
        options = _packing(q, q_starts, k_starts)
        attentile.explain(_tokens_first(q), _tokens_first(k), _tokens_first(v), **options)
        return True

    def compile(self, current_stream: Any = None) -> None:
        """The kernels are precompiled, so this only checks."""
        self.check_support()

    def execute(
        self, q_tensor: Tensor, k_tensor: Tensor, v_tensor: Tensor, o_tensor: Tensor,
        lse_tensor: Tensor | None = None, cum_seqlen_q_tensor: Tensor | None = None,
        cum_seqlen_k_tensor: Tensor | None = None, current_stream: Any = None,
        skip_compile: bool = False, scale_q: float | None = None, scale_k: float | None = None,
        scale_v: float | None = None, inv_scale_o: float | None = None,
        scale_softmax: float | None = None,
    ) -> None:  # fmt: skip
        """Writes `o_tensor` and `lse_tensor`. A scale of None is the constructor's."""
        _check_sum_types(**self._sum_types)
        _check_results(q_tensor, v_tensor, o_tensor, lse_tensor)
        given = (scale_q, scale_k, scale_v, inv_scale_o, scale_softmax)
        scales: list[Any] = [
            kept if new is None else new for new, kept in zip(given, self._scales, strict=True)
        ]
        softmax_scale = q_tensor.shape[-1] ** -0.5 if scales[4] is None else scales[4]
        rows = [_tokens_first(x) for x in (q_tensor, k_tensor, v_tensor, o_tensor)]
        lse = lse_tensor if lse_tensor is None else _heads_first_lse(q_tensor, lse_tensor)
        with _on(current_stream), torch.no_grad():
            packing = _packing(q_tensor, cum_seqlen_q_tensor, cum_seqlen_k_tensor)
            for parts, own_lse, options in _by_ratio(rows, lse, packing):
                options["scale"] = softmax_scale * scales[0] * scales[1]
                _attend_entries(parts, own_lse, scales[2] * scales[3], options)


def compression_attention_wrapper(
    q_tensor: Tensor, k_tensor: Tensor, v_tensor: Tensor, cum_seqlen_q_tensor: Tensor | None = None,
    cum_seqlen_k_tensor: Tensor | None = None, enable_lse: bool = False,
    o_dtype: torch.dtype | None = None, qk_acc_dtype: torch.dtype = torch.float32,
    pv_acc_dtype: torch.dtype = torch.float32, mma_tiler_mn: tuple[int, int] = (128, 128),
    is_persistent: bool = False, scale_q: float = 1.0, scale_k: float = 1.0, scale_v: float = 1.0,
    inv_scale_o: float = 1.0, scale_softmax: float | None = None, stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """`CompressionAttention` in one call: (o_tensor, lse_tensor or None)."""
    _check_rank(q_tensor)
    with _on(stream):
        out = _like(q_tensor, v_tensor.shape[-1], o_dtype or q_tensor.dtype)
        lse = None
        if enable_lse:
            is_packed = q_tensor.dim() == 3
            shape = q_tensor.shape[1::-1] if is_packed else q_tensor.shape[:3]
            lse = q_tensor.new_empty(shape, dtype=torch.float32)
            lse = lse.T[..., None] if is_packed else lse
        tensors = (q_tensor, k_tensor, v_tensor, out, lse, cum_seqlen_q_tensor, cum_seqlen_k_tensor)
        CompressionAttention(
            *tensors, qk_acc_dtype, pv_acc_dtype, mma_tiler_mn, is_persistent, scale_q, scale_k,
            scale_v, inv_scale_o, scale_softmax,
        ).execute(*tensors)  # fmt: skip
    return _Results(o_tensor=out, lse_tensor=lse)


def topk_reduction_wrapper(
    q_tensor: Tensor, k_tensor: Tensor, lse_tensor: Tensor,
    cum_seqlen_q_tensor: Tensor | None = None, cum_seqlen_k_tensor: Tensor | None = None,
    max_s_q: int | None = None, max_s_k: int | None = None, acc_dtype: torch.dtype = torch.float32,
    k_value: int = 16, selection_block_size: int = 64, compress_stride: int = 32,
    is_causal: bool = True, mma_tiler_mn: tuple[int, int] = (128, 128),
    scale_softmax: float | None = None, current_stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """(topk_scores_tensor, topk_indices_tensor), of the blocks J with 0 < J < (i + 1) // size - 2.

    `lse_tensor` holds -LSE * log2(e). Those blocks lie in the past, so `is_causal` changes nothing.
    """
    _check_sum_types(acc_dtype=acc_dtype)
    packing = _packing(q_tensor, cum_seqlen_q_tensor, cum_seqlen_k_tensor)
    with _on(current_stream):
        blocks, scores = nsa.select_blocks(
            _tokens_first(q_tensor), _tokens_first(k_tensor),
            _heads_first_lse(q_tensor, lse_tensor) * -math.log(2), length=compress_stride,
            stride=compress_stride, block_size=selection_block_size,
            count=k_value + 1 + _WITHHELD_BLOCKS, local_blocks=_WITHHELD_BLOCKS, offset=1,
            scale=scale_softmax, max_seqlen_q=max_s_q, max_seqlen_k=max_s_k, return_scores=True,
            **packing,
        )  # fmt: skip
        is_withheld = blocks > blocks.amax(-1, keepdim=True) - _WITHHELD_BLOCKS
        scores, blocks = (
            _tokens_first(x.masked_fill(is_withheld, fill)[..., 1 : k_value + 1].contiguous())
            for x, fill in ((scores, -math.inf), (blocks, -1))
        )
    return _Results(topk_scores_tensor=scores, topk_indices_tensor=blocks)


def selection_attention_wrapper(
    q_tensor: Tensor, k_tensor: Tensor, v_tensor: Tensor, block_indices_tensor: Tensor,
    block_counts_tensor: Tensor, cum_seqlen_q_tensor: Tensor | None = None,
    cum_seqlen_k_tensor: Tensor | None = None, block_size: int = 64,
    scale_softmax: float | None = None, o_dtype: torch.dtype | None = None,
    acc_dtype: torch.dtype = torch.float32, max_s_q: int | None = None, max_s_k: int | None = None,
    stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """(o_tensor, l_tensor, m_tensor) of packed tokens, without a causal mask.

    m is a row's largest logit, and l the sum of exp(logit - m).
    """
    _check_sum_types(acc_dtype=acc_dtype)
    if q_tensor.dim() != 3:
        raise ValueError(f"q_tensor has shape {list(q_tensor.shape)}; it must be [T, H, D]")
    own = Selection(block_indices_tensor, block_counts_tensor, None, None, None, block_size)
    k_starts = cum_seqlen_q_tensor if cum_seqlen_k_tensor is None else cum_seqlen_k_tensor
    with _on(stream):
        out, lse, largest = attend(
            q_tensor, k_tensor, v_tensor, own, with_max=True, return_lse=True, scale=scale_softmax,
            max_seqlen_q=max_s_q, max_seqlen_k=max_s_k,
            **_packing(q_tensor, cum_seqlen_q_tensor, k_starts),
        )  # fmt: skip
        sums = (lse - largest).exp().masked_fill(largest == -math.inf, 0)
        return _Results(
            o_tensor=out.to(o_dtype or out.dtype),
            l_tensor=sums.T.contiguous()[..., None],
            m_tensor=largest.T.contiguous()[..., None],
        )


def sliding_window_attention_wrapper(
    q_tensor: Tensor, k_tensor: Tensor, v_tensor: Tensor, seq_len_q_tensor: Tensor | None = None,
    seq_len_kv_tensor: Tensor | None = None, q_ragged_offset_tensor: Tensor | None = None,
    k_ragged_offset_tensor: Tensor | None = None, v_ragged_offset_tensor: Tensor | None = None,
    o_ragged_offset_tensor: Tensor | None = None, stats_ragged_offset_tensor: Tensor | None = None,
    left_bound: int = 0, right_bound: int = 0, is_infer: bool = False,
    attn_scale: float | None = None, o_dtype: torch.dtype | None = None,
    intermediate_data_type: torch.dtype = torch.float32,
    compute_data_type: torch.dtype = torch.float32, cudnn_handle: Any = None, stream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """(o_tensor, stats_tensor or None). Query i sees keys i - left_bound < j <= i + right_bound.

    A `left_bound` of 0 is no bound. Packed tensors need both lengths.
    """
    _check_sum_types(
        intermediate_data_type=intermediate_data_type, compute_data_type=compute_data_type
    )
    _check_rank(q_tensor)
    with _on(stream):
        options: dict[str, Any] = {
            name: None if lengths is None else lengths.flatten()
            for name, lengths in (("seqlens_q", seq_len_q_tensor), ("seqlens_k", seq_len_kv_tensor))
        }
        if q_tensor.dim() == 3:
            heads = q_tensor.shape[1]
            options["cu_seqlens_q"] = _ragged_starts(
                "seq_len_q_tensor", options["seqlens_q"],
                (q_ragged_offset_tensor, q_tensor.stride(0)),
                (o_ragged_offset_tensor, heads * v_tensor.shape[-1]),
                (stats_ragged_offset_tensor, heads),
            )  # fmt: skip
            options["cu_seqlens_k"] = _ragged_starts(
                "seq_len_kv_tensor", options["seqlens_k"],
                (k_ragged_offset_tensor, k_tensor.stride(0)),
                (v_ragged_offset_tensor, v_tensor.stride(0)),
            )  # fmt: skip
        out, lse = attentile.attention(
            *(_tokens_first(x) for x in (q_tensor, k_tensor, v_tensor)), scale=attn_scale,
            window=(left_bound - 1, right_bound), align="top_left", return_lse=True, **options,
        )  # fmt: skip
        stats = (
            None if is_infer else (lse.T.contiguous() if q_tensor.dim() == 3 else lse)[..., None]
        )
        return _Results(o_tensor=_tokens_first(out).to(o_dtype or out.dtype), stats_tensor=stats)


def _on(stream: Any) -> contextlib.AbstractContextManager[Any]:
    if stream is None or not torch.cuda.is_available():
        return contextlib.nullcontext()
    if not isinstance(stream, torch.cuda.Stream):
        handle = int(stream)
        stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
    return torch.cuda.stream(stream)


def _check_sum_types(**dtypes: torch.dtype) -> None:
    for name, dtype in dtypes.items():
        if dtype != torch.float32:
            raise ValueError(f"{name} is {dtype}; it must be torch.float32")


def _check_rank(q: Tensor) -> None:
    if q.dim() not in (3, 4):
        raise ValueError(f"q has shape {list(q.shape)}; it must be [B, H, S, D] or [T, H, D]")


def _check_results(q: Tensor, v: Tensor, out: Tensor, lse: Tensor | None) -> None:
    _check_rank(q)
    shape = [*q.shape[:-1], v.shape[-1]]
    if list(out.shape) != shape or out.dtype not in (q.dtype, *_OUT_TYPES):
        raise ValueError(
            f"o is {out.dtype} {list(out.shape)}; it must be {shape}, in float16, bfloat16 or "
            "float8_e4m3fn"
        )
    if lse is not None:
        _heads_first_lse(q, lse)


def _tokens_first(x: Tensor) -> Tensor:
    """Also the way back."""
    return x.transpose(1, 2) if x.dim() == 4 else x


def _heads_first_lse(q: Tensor, lse: Tensor) -> Tensor:
    rows = lse[..., 0] if lse.shape == (*q.shape[:-1], 1) else lse
    if rows.shape != q.shape[:-1] or lse.dtype != torch.float32:
        raise ValueError(
            f"lse is {lse.dtype} {list(lse.shape)}; it must be float32 {list(q.shape[:-1])}, with "
            "or without a last axis of 1"
        )
    return rows.T if q.dim() == 3 else rows


def _like(q: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """With q's order of strides."""
    order = [*sorted(range(q.dim() - 1), key=lambda axis: -q.stride()[axis]), q.dim() - 1]
    return torch.empty_permuted((*q.shape[:-1], width), order, dtype=dtype, device=q.device)


def _packing(q: Tensor, q_starts: Tensor | None, k_starts: Tensor | None) -> dict[str, Any]:
    _check_rank(q)
    if q.dim() == 4:
        return {}
    if q_starts is None or k_starts is None or q_starts.shape != k_starts.shape:
        raise ValueError("[T, H, D] tensors need cum_seqlen_q and cum_seqlen_k, of equal length")
    return {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts}


def _by_ratio(
    rows: list[Tensor], lse: Tensor | None, packing: dict[str, Any]
) -> Iterator[tuple[list[Tensor], Tensor | None, dict[str, Any]]]:
    """Cuts a call into runs of sequences with one ratio. For packed ones it waits for the GPU."""

    def rule(queries: int, entries: int) -> dict[str, Any]:
        return dict.fromkeys(("length", "stride"), max(queries // max(entries, 1), 1))

    q, k, v, out = rows
    if not packing:
        yield rows, lse, rule(q.shape[1], k.shape[1])
        return
    q_starts, k_starts = (starts.tolist() for starts in packing.values())
    rules = [
        rule(q_starts[at + 1] - q_starts[at], k_starts[at + 1] - k_starts[at])
        for at in range(len(q_starts) - 1)
    ]
    first, token = 0, 0
    for own_rule, group in itertools.groupby(rules or [rule(0, 0)]):
        end = first + len(list(group))
        # The first and last runs also take the tokens that belong to no sequence.
        tokens = slice(token, q_starts[end] if end < len(rules) else len(q))
        own = {name: starts[first : end + 1] for name, starts in packing.items()}
        own["cu_seqlens_q"] = own["cu_seqlens_q"] - token
        yield (
            [q[tokens], k, v, out[tokens]],
            None if lse is None else lse[:, tokens],
            own | own_rule,
        )
        first, token = end, tokens.stop


def _attend_entries(
    rows: list[Tensor], lse: Tensor | None, factor: float, options: dict[str, Any]
) -> None:
    """`factor` multiplies the output."""
    q, k, v, out = rows
    if q.dtype == _FP8:
        options |= {"v_scale": factor, "out": out}
    elif out.dtype == _FP8:
        options |= {"out_scale": 1 / factor if factor else 0.0, "out": out}
    elif factor == 1 and out.dtype == q.dtype:
        options["out"] = out
    result, own_lse = nsa.compression_attention(q, k, v, return_lse=True, **options)
    if result is not out:
        out.copy_(result.float() * factor)
    if lse is not None:
        lse.copy_(own_lse)


def _ragged_starts(name: str, lengths: Tensor | None, *sides: tuple[Tensor | None, int]) -> Tensor:
    """Each side is a tensor's offsets in elements, and the elements of its token."""
    if lengths is None:
        raise ValueError(f"{name} is None; [T, H, D] tensors need it")
    given = [offsets.flatten() // step for offsets, step in sides if offsets is not None]
    if not given:
        return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    if not all(torch.equal(starts, given[0]) for starts in given[1:]):
        raise NotImplementedError(
            "the ragged offsets of q, o and stats, or of k and v, name different tokens; each "
            "group must be packed alike"
        )
    return given[0]
