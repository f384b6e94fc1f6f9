"""A mask that is described block by block."""

from dataclasses import dataclass

from torch import Tensor

HIDDEN = 0
FULL = 1
FIRST_PATTERN = 2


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
