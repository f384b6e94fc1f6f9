"""What the tests of prepare_query and of the cache writers share."""

import pytest
import torch

import attentile
from harness import DEVICE, ON_CPU

FP8 = torch.float8_e4m3fn
TABLE_ROWS = 50
# Cut to 32 bits, the second would be negative and the last three inside any table or cache.
FAR_NUMBERS = [2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**62 + 3]


def random_table(rows=TABLE_ROWS, dtype=torch.float32):
    angles = 7 * torch.rand(rows, 32, device=DEVICE)
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype)


def random_positions(tokens, dtype=torch.int64):
    return torch.randint(TABLE_ROWS, (tokens,), device=DEVICE, dtype=dtype)


def random_bytes(*shape):
    return torch.randint(256, shape, device=DEVICE, dtype=torch.uint8)


def bits(x):
    return x.contiguous().view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bits(actual), bits(expected))


def assert_reported(message, call):
    """The CPU raises from the call, and a GPU from `check_errors`."""
    if not ON_CPU:
        call()
    with pytest.raises(ValueError, match=message):
        call() if ON_CPU else attentile.check_errors()
