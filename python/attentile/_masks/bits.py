"""Patterns as booleans, and as the words that a BlockMask stores."""

import torch
from torch import Tensor

WORD_BITS = 32


def pack(visible: Tensor) -> Tensor:
    """Boolean [..., n] to int32 [..., n / 32]."""
    bits = torch.unflatten(visible, -1, (-1, WORD_BITS)).int()
    return bits.bitwise_left_shift(_places(visible)).sum(-1, dtype=torch.int32)


def unpack(words: Tensor) -> Tensor:
    """int32 [..., n] to boolean [..., 32 n]."""
    return (words[..., None] >> _places(words) & 1).bool().flatten(-2)


def _places(like: Tensor) -> Tensor:
    return torch.arange(WORD_BITS, dtype=torch.int32, device=like.device)
