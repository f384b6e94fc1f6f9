"""Dropout's seed, and which weights it keeps, as src/core/dropout.h defines them."""

import struct

import torch
from torch import Tensor

_LOW_WORD = 2**32 - 1


def draw_seed(device: torch.device) -> Tensor:
    """One word from the device's generator. It stays there, so each graph replay draws anew."""
    return torch.randint(2**63 - 1, (1,), device=device)


def keep_mask(
    seed: Tensor, dropout: float, batch: int, heads: int, queries: int, keys: int
) -> Tensor:
    """Boolean [batch, heads, queries, keys]. Queries and keys are counted within each sequence."""

    def indices(count: int, later_axes: int) -> Tensor:
        return torch.arange(count, device=seed.device).view(count, *[1] * later_axes)

    return is_kept(
        seed, dropout, indices(batch, 3), indices(heads, 2), indices(queries, 1), indices(keys, 0)
    )


def is_kept(
    seed: Tensor, dropout: float, batch: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """Takes int64 indices that broadcast against each other."""
    salts = _mix64(_mix64(seed.reshape(())) + (batch << 32) + head)
    query_word = _mix32((query + salts) & _LOW_WORD)
    key_word = _mix32((~key + (salts >> 32)) & _LOW_WORD)
    (as_float32,) = struct.unpack("f", struct.pack("f", dropout))
    return _stir(query_word ^ key_word) >= int(as_float32 * 2**32)


# PyTorch has no unsigned arithmetic, so words are held in int64, whose products wrap round.
def _mix64(x: Tensor) -> Tensor:
    def folded(x: Tensor, bits: int) -> Tensor:
        return x ^ ((x >> bits) & ((1 << (64 - bits)) - 1))

    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = folded(x, 27) * (0x94D049BB133111EB - 2**64)
    return folded(x, 31)


def _stir(x: Tensor) -> Tensor:
    x = (x * 0x85EBCA6B) & _LOW_WORD
    return ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_WORD


def _mix32(x: Tensor) -> Tensor:
    x = _stir(x ^ (x >> 16))
    return x ^ (x >> 16)
