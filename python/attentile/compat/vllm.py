"""vLLM's fused preparation of DeepSeek-V3.2's queries, and its support check."""

import torch
from torch import Tensor

from attentile import _library, mla

__all__ = ["fused_q_cutedsl", "is_fused_q_cutedsl_supported"]


def is_fused_q_cutedsl_supported(
    q_pe: Tensor, index_q: Tensor | None, ql_nope: Tensor, *, has_indexer: bool, quantize_mqa: bool
) -> bool:
    """Says whether `fused_q_cutedsl` takes such tensors, on their device.

    Unlike the original it takes any number of heads, float16, and `quantize_mqa=False`.
    """

    def has_rows(x: Tensor | None, width: int) -> bool:
        return x is not None and x.dtype == q_pe.dtype and x.dim() == 3 and x.shape[2] == width

    return (
        q_pe.dtype in (torch.bfloat16, torch.float16)
        and has_rows(q_pe, 64)
        and (not quantize_mqa or has_rows(ql_nope, 512))
        and (not has_indexer or has_rows(index_q, 128))
        and (q_pe.is_cpu or (q_pe.is_cuda and _library.has_kernels_for(q_pe.device)))
    )


def fused_q_cutedsl(
    positions: Tensor,
    q_pe: Tensor,
    rope_cache: Tensor,
    ql_nope: Tensor,
    q_scale: Tensor,
    mqa_output: Tensor,
    idx_q: Tensor,
    idx_rope_cache: Tensor,
    idx_weights: Tensor,
    idx_weights_softmax_scale: float,
    idx_weights_head_scale: float,
    idx_q_fp8: Tensor,
    idx_weights_out: Tensor,
    has_indexer: bool = True,
    index_rope_interleave: bool = True,
    quantize_mqa: bool = True,
) -> None:
    """`mla.prepare_query`, which writes `mqa_output`, `idx_q_fp8` and `idx_weights_out`.

    Args:
        has_indexer: Without it, the arguments that start with `idx_` are not touched.
        quantize_mqa: Without it, `mqa_output` gets the turned `q_pe` alone, in its dtype, and
            `ql_nope` and `q_scale` are not read.
    """
    mla.prepare_query(
        q_pe,
        positions=positions,
        rotary_table=rope_cache,
        q_latent=ql_nope if quantize_mqa else None,
        q_scale=q_scale if quantize_mqa else None,
        index_q=idx_q if has_indexer else None,
        index_weights=idx_weights if has_indexer else None,
        index_rotary_table=idx_rope_cache if has_indexer else None,
        index_interleaved=bool(index_rope_interleave),
        index_weight_scale=(
            idx_weights_softmax_scale * idx_weights_head_scale if has_indexer else None
        ),
        out=mqa_output,
        index_q_out=idx_q_fp8 if has_indexer else None,
        index_weights_out=idx_weights_out if has_indexer else None,
    )
