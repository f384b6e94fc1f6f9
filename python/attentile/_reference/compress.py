"""DeepSeek-V4's compressor in plain PyTorch, which autograd can differentiate."""

from itertools import pairwise

import torch
from torch import Tensor

from attentile._reference.preparation import rotate_last


def compress(
    content: Tensor,
    gate: Tensor,
    *,
    position_bias: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    cu_seqlens: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """The entries that `v4.compress` returns, worked out in `dtype` and not rounded."""
    ratio, width = position_bias.shape
    channels = width // 2 if ratio == 4 else width

    def entries_of(content: Tensor, gate: Tensor) -> Tensor:
        """Of one sequence."""
        groups = len(content) // ratio
        values, logits = (
            x[: groups * ratio].to(dtype).view(groups, ratio, width) for x in (content, gate)
        )
        logits = logits + position_bias.to(dtype)
        if ratio == 4:
            values, logits = _overlapped(values, 0), _overlapped(logits, -torch.inf)
        is_weightless = logits.isneginf().all(1, keepdim=True)
        weights = logits.masked_fill(is_weightless, 0).softmax(1) * ~is_weightless
        entries = (values * weights).sum(1)
        if norm_weight is not None:
            factors = (entries.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
            entries = entries * factors * norm_weight.to(dtype)
        return rotate_last(entries, rotary_table[::ratio][:groups])

    result = content.new_zeros(
        (*content.shape[:-2], content.shape[-2] // ratio, channels), dtype=dtype
    )
    if cu_seqlens is None:
        for index, sequence in enumerate(zip(content, gate, strict=True)):
            result[index] = entries_of(*sequence)
    else:
        for start, end in pairwise(cu_seqlens.tolist()):
            entries = entries_of(content[start:end], gate[start:end])
            result[start // ratio :][: len(entries)] = entries
    return result


def _overlapped(groups: Tensor, absent: float) -> Tensor:
    """[groups, 4, 2D] as [groups, 8, D]: the first halves of the group before, then the second."""
    first, second = groups.chunk(2, -1)
    before = torch.cat([torch.full_like(first[:1], absent), first[:-1]])
    return torch.cat([before, second], 1)
