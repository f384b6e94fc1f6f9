"""Attention over compressed entries, and the choice of blocks that follows from its weights."""

from typing import Any

import torch
from torch import Tensor

from attentile import _arguments, _attention, _ops
from attentile._library import ops
from attentile._nsa.pooling import check_rule
from attentile._ops import Call
from attentile._variants import Scaling

_select = ops.nsa_select.default


def compression_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    length: int = 32,
    stride: int = 16,
    offset: int = 0,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention in which token t sees entry c only if c * stride + length - 1 <= t.

    A token that sees none gets the output 0 and the LSE -inf. Gradients flow to q, k and v, except
    with `page_table` or FP8. Every argument is as in `attentile.attention`, but for these:

    Args:
        k: The keys' entries, from `compress` or from a network of your own.
        v: Likewise for the values.
        length: The tokens of an entry.
        stride: The tokens from one entry's first to the next one's.
        offset: Query i is token i + offset.
        cu_seqlens_k: Where each sequence's entries start.
        max_seqlen_k: A bound on a sequence's entries.
        seqlens_k: [B], each sequence's length in tokens, not entries. Its queries are then its last
            tokens, and entries that those do not complete may hold NaN.

    Returns:
        The output; with `return_lse`, (output, LSE).
    """
    call, scaling = _entry_call(
        q, k, v, length, stride, offset, scale=scale, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
        seqlens_q=seqlens_q, seqlens_k=seqlens_k, page_table=page_table, q_scale=q_scale,
        k_scale=k_scale, v_scale=v_scale, out_scale=out_scale, out_dtype=out_dtype,
        deterministic=deterministic, return_lse=return_lse, out=out,
    )  # fmt: skip
    return _attention.run(call, out, None, scaling)


def select_blocks(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    *,
    length: int = 32,
    stride: int = 16,
    block_size: int = 64,
    count: int = 16,
    first_blocks: int = 1,
    local_blocks: int = 2,
    offset: int = 0,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    return_scores: bool = False,
) -> Any:
    """Chooses each token's blocks of keys, one list for each key head. It has no gradient.

    A block's importance is the weight that compression attention gives its entries, summed over the
    GQA group. An entry counts once for each stride that it shares with the block. Of equally
    important blocks, the earlier is chosen. Every argument is as in `compression_attention`, but
    for these:

    Args:
        lse: The LSE of that call.
        block_size: The keys of a block: a multiple of 16 and of `stride`, from `length` up to 128.
            `stride` also divides `length`.
        count: The blocks of a list, the forced ones included. At most 512.
        first_blocks: How many of a sequence's first blocks every list has.
        local_blocks: Likewise, of the token's own block and those just before it.
        return_scores: Also return each chosen block's importance.

    Returns:
        The blocks, int32 [B, Sq, Hk, count] or [Tq, Hk, count]: ascending, and then -1. With
        `return_scores`, (blocks, scores), which are float32 and -inf beside a -1.
    """
    call, _ = _entry_call(
        q, k, k, length, stride, offset, scale=scale, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
        seqlens_q=seqlens_q, seqlens_k=seqlens_k, page_table=page_table,
    )  # fmt: skip
    call, _ = _attention.autocast(call, None, Tensor.to)
    entries = call.k.detach()
    try:
        blocks, scores = _select(
            _arguments.tensor("lse", lse, q).detach(),
            _arguments.integer("block_size", block_size),
            _arguments.integer("count", count),
            _arguments.integer("first_blocks", first_blocks),
            _arguments.integer("local_blocks", local_blocks),
            _arguments.flag("return_scores", return_scores),
            *call._replace(q=call.q.detach(), k=entries, v=entries),
        )
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return (blocks, scores) if return_scores else blocks


def _entry_call(
    q: Tensor, k: Tensor, v: Tensor, length: int, stride: int, offset: int, **options: Any
) -> tuple[Call, Scaling | None]:
    length, stride = check_rule(length, stride)
    call, scaling = _attention.parse(q, k, v, options)
    rule = call._replace(
        q_offset=_arguments.integer("offset", offset),
        compression_length=length,
        compression_stride=stride,
    )
    return rule, scaling


def _fake_lists(
    lse: Tensor, block_size: int, count: int, first_blocks: int, local_blocks: int,
    return_scores: bool, q: Tensor, k: Tensor, *_: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shape = (*q.shape[:-2], k.shape[-2], count)
    scores = q.new_empty(shape if return_scores else (0,), dtype=torch.float32)
    return q.new_empty(shape, dtype=torch.int32), scores


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
_kernels.impl(_select, torch.library.fallthrough_kernel)
torch.library.register_fake(_select, _fake_lists)
