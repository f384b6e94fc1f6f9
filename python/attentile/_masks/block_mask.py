"""A mask that is described block by block."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attentile import _arguments
from attentile._masks import bits, checks

if TYPE_CHECKING:
    from torch.nn.attention import flex_attention

HIDDEN = 0
FULL = 1
FIRST_PATTERN = 2

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class BlockMask:
    """Which keys each query sees, in square blocks of 64 or 128.

    Attributes:
        blocks: int32 [B or 1, H or 1, ceil(queries / size), ceil(keys / size)]. 0 hides a block,
            1 shows all of it, and n from 2 up gives it pattern n - 2. Anything else hides it.
        patterns: int32 [P, size, size / 32]. Query i of a block sees its key j if bit j % 32 of
            word (i, j // 32) is set.
        queries: The length of `q` that the mask was made for.
        keys: Likewise of `k`.
    """

    blocks: Tensor
    patterns: Tensor
    queries: int
    keys: int

    @property
    def block_size(self) -> int:
        return self.patterns.shape[1]

    @staticmethod
    def from_grid(
        grid: Tensor, *, block_size: int = 128, queries: int | None = None, keys: int | None = None
    ) -> "BlockMask":
        """A mask of whole blocks. It never waits for the device, so it suits every step of a loop.

        Args:
            grid: Boolean [nq, nk], [H, nq, nk] or [B, H, nq, nk]. True shows a block.
            block_size: 64 or 128.
            queries: A length that ends in the last row of blocks. The default fills that row.
            keys: Likewise for the last column.
        """
        size = checks.block_size(block_size)
        if _arguments.tensor("grid", grid, grid).dtype != torch.bool:
            raise ValueError(f"grid has dtype {grid.dtype}; it must be torch.bool")
        if not 2 <= grid.dim() <= 4:
            raise ValueError(
                f"grid has shape {list(grid.shape)}; it must be [nq, nk], [H, nq, nk] or "
                "[B, H, nq, nk]"
            )
        blocks = grid[(None,) * (4 - grid.dim())].int().contiguous()
        return BlockMask(
            blocks,
            blocks.new_empty(0, size, size // bits.WORD_BITS),
            _covered_length("queries", queries, grid.shape[-2], size),
            _covered_length("keys", keys, grid.shape[-1], size),
        )

    @staticmethod
    def from_function(
        function: MaskFunction,
        *,
        queries: int,
        keys: int,
        batch: int | None = None,
        heads: int | None = None,
        block_size: int = 128,
        device: checks.Device | None = None,
    ) -> "BlockMask":
        """Asks `function` about every query and key, a bounded number of blocks at a time.

        Args:
            function: function(b, h, q, k) says whether query q sees key k, as FlexAttention's
                `mask_mod` does. It is never called with an index out of range.
            queries: The length of `q`.
            keys: The length of `k`.
            batch: The number of sequences. With None they share one mask, for which b is 0.
            heads: Likewise for query heads.
            block_size: 64 or 128.
            device: Where the function runs and the mask lies. The default is PyTorch's.
        """
        from attentile._masks.evaluation import from_function

        return from_function(function, queries, keys, batch, heads, block_size, device)

    @staticmethod
    def from_flex(
        mask: "flex_attention.BlockMask", *, batch: int | None = None, heads: int | None = None
    ) -> "BlockMask":
        """What FlexAttention's kernels show: full blocks whole, and partial ones by `mask_mod`.

        Args:
            mask: Both sides of its BLOCK_SIZE are multiples of 64.
            batch: The number of sequences. It is needed only if they share their lists of blocks
                while `mask_mod` tells them apart.
            heads: Likewise for query heads.
        """
        from attentile._masks.flex import from_flex

        return from_flex(mask, batch, heads)

    def to(self, device: checks.Device) -> "BlockMask":
        """The same mask on `device`."""
        if not isinstance(device, checks.Device):
            raise TypeError(f"device has type {type(device).__name__}; it must be a torch.device")
        return replace(self, blocks=self.blocks.to(device), patterns=self.patterns.to(device))

    def to_dense(self) -> Tensor:
        """Boolean [B or 1, H or 1, queries, keys]. True is visible."""
        tiles = bits.unpack(words_by_code(self))[known_codes(self)]
        dense = tiles.transpose(3, 4).flatten(4, 5).flatten(2, 3)
        return dense[..., : self.queries, : self.keys].contiguous()

    def draw(
        self, path: str | os.PathLike[str], *, batch: int = 0, head: int = 0, size: int = 512
    ) -> None:
        """Writes a PNG, as `attentile.masks.draw` does."""
        from attentile._masks.drawing import draw

        draw(self, path, batch=batch, head=head, size=size)

    def __repr__(self) -> str:
        """The density is the share of blocks that are not hidden."""
        shown = int(known_codes(self).count_nonzero())
        return (
            f"BlockMask(shape={[*self.blocks.shape[:2], self.queries, self.keys]}, "
            f"block_size={self.block_size}, patterns={len(self.patterns)}, "
            f"density={shown / max(self.blocks.numel(), 1):.1%})"
        )


def known_codes(mask: BlockMask) -> Tensor:
    """`mask.blocks`, with HIDDEN for every code that hides its block."""
    is_known = (mask.blocks >= FULL) & (mask.blocks < FIRST_PATTERN + len(mask.patterns))
    return mask.blocks.where(is_known, HIDDEN)


def words_by_code(mask: BlockMask) -> Tensor:
    """`mask.patterns`, after those of a hidden block and a full one."""
    hidden = mask.patterns.new_zeros(1, *mask.patterns.shape[1:])
    return torch.cat([hidden, ~hidden, mask.patterns])


def blocks_in(length: int, size: int) -> int:
    return (length + size - 1) // size


def _covered_length(name: str, length: int | None, blocks: int, size: int) -> int:
    if length is None:
        return blocks * size
    if blocks_in(checks.count(name, length), size) != blocks:
        raise ValueError(
            f"{name} is {length}; with {blocks} blocks of {size} in grid it must be from "
            f"{max((blocks - 1) * size + 1, 0)} to {blocks * size}"
        )
    return length
