"""The sharing out of a step's work, done once for all its layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attentile import _arguments, _ops

_CACHE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)


def schedule(
    seqlens_k: Tensor,
    *,
    q_heads: int,
    k_heads: int,
    head_dim: int,
    value_dim: int | None = None,
    q_tokens: int = 1,
    cu_seqlens_q: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    align: str = "bottom_right",
    chunk: int | None = None,
    kv_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Shares out the keys among the multiprocessors, for calls with these lengths and shapes.

    Pass the result as `schedule` to `attention` or `mla.decode`. It only balances work: one that
    was made for other lengths of the same batch is slower, and never wrong.

    Args:
        seqlens_k: [B], each sequence's keys.
        q_heads: How many heads q has.
        k_heads: Likewise for k; 1 for MLA.
        head_dim: The last axis of q and k; the cache's width for MLA.
        value_dim: The last axis of v. The default is `head_dim`.
        q_tokens: The token axis of a batched q. It is not used with `cu_seqlens_q`.
        cu_seqlens_q: As for `attention`, like the options up to `chunk`.
        kv_dtype: The cache's dtype. The default stands for any 16-bit one.
        out: int32 [B], where to write the schedule.

    Returns:
        int32 [B], on the device of `seqlens_k`.
    """

    def tensor(name: str, value: object) -> Tensor:
        return _arguments.tensor(name, value, seqlens_k, "seqlens_k")

    tensor("seqlens_k", seqlens_k)
    if kv_dtype is not None and kv_dtype not in _CACHE_TYPES:
        raise ValueError(
            f"kv_dtype is {kv_dtype!r}; it must be bfloat16, float16, float32 or float8_e4m3fn"
        )
    if out is None:
        out = seqlens_k.new_empty(seqlens_k.shape[:1], dtype=torch.int32)
    try:
        _ops.schedule(
            tensor("out", out),
            seqlens_k,
            None if cu_seqlens_q is None else tensor("cu_seqlens_q", cu_seqlens_q),
            None if seqlens_q is None else tensor("seqlens_q", seqlens_q),
            _arguments.integer("q_heads", q_heads),
            _arguments.integer("k_heads", k_heads),
            _arguments.integer("head_dim", head_dim),
            head_dim if value_dim is None else _arguments.integer("value_dim", value_dim),
            _arguments.integer("q_tokens", q_tokens),
            None if max_seqlen_q is None else _arguments.length_bound("max_seqlen_q", max_seqlen_q),
            _arguments.flag("causal", causal),
            *((None, None) if window is None else _arguments.window_sides(window)),
            _arguments.is_top_left(align),
            None if chunk is None else _arguments.integer("chunk", chunk),
            kv_dtype == torch.float8_e4m3fn,
        )
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return out
