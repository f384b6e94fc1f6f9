"""Converts FlexAttention's BlockMask."""

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from attentile._masks import checks
from attentile._masks.block_mask import BlockMask, blocks_in
from attentile._masks.evaluation import evaluate


def from_flex(mask: flex_attention.BlockMask, batch: int | None, heads: int | None) -> BlockMask:
    if not isinstance(mask, flex_attention.BlockMask):
        raise TypeError(
            f"mask has type {type(mask).__name__}; it must be a "
            "torch.nn.attention.flex_attention.BlockMask"
        )
    if any(side <= 0 or side % 64 for side in mask.BLOCK_SIZE):
        raise ValueError(
            f"mask has BLOCK_SIZE {mask.BLOCK_SIZE}; both sides must be multiples of 64. "
            "BlockMask.from_function takes its mask_mod directly."
        )
    size = 64 if any(side % 128 for side in mask.BLOCK_SIZE) else 128
    partial = _listed(mask, mask.kv_num_blocks, mask.kv_indices, size)
    full = torch.zeros_like(partial)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed(mask, mask.full_kv_num_blocks, mask.full_kv_indices, size)
    if mask.mask_mod is flex_attention.noop_mask:
        full, partial = full | partial, torch.zeros_like(partial)

    full, partial = torch.broadcast_tensors(full, partial & ~full)
    shape = _axis("batch", batch, full.shape[0]), _axis("heads", heads, full.shape[1]), -1, -1
    queries, keys = mask.seq_lengths
    return evaluate(mask.mask_mod, full.expand(shape), partial.expand(shape), queries, keys, size)


def _axis(name: str, wanted: int | None, present: int) -> int:
    if wanted is None:
        return present
    if present not in (checks.count(name, wanted, 1), 1):
        raise ValueError(f"{name} is {wanted}; it must be the mask's, {present}")
    return wanted


def _listed(mask: flex_attention.BlockMask, counts: Tensor, indices: Tensor, size: int) -> Tensor:
    """Boolean [B, H, nq, nk]: which blocks of `size` lie in a block that the lists name."""
    (queries, keys), (height, width) = mask.seq_lengths, mask.BLOCK_SIZE
    rows, columns = blocks_in(queries, height), blocks_in(keys, width)
    if indices.dim() > 4 or counts.shape != indices.shape[:-1] or counts.shape[-1] < rows:
        raise ValueError(
            f"mask has counts of shape {list(counts.shape)} and indices of shape "
            f"{list(indices.shape)}; they must be [B, H, {rows}] and [B, H, {rows}, n]"
        )
    in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    if (in_use & (indices < 0)).any():
        raise ValueError("mask lists a negative block index; each must be 0 or more")
    # An extra column takes the unused entries, and the blocks that lie past the last key.
    targets = indices.long().where(in_use, columns).clamp(max=columns)
    grid = in_use.new_zeros(*counts.shape, columns + 1).scatter_(-1, targets, True)
    row = torch.arange(0, blocks_in(queries, size) * size, size, device=grid.device) // height
    column = torch.arange(0, blocks_in(keys, size) * size, size, device=grid.device) // width
    return grid[..., row[:, None], column][(None,) * (4 - grid.dim())]
