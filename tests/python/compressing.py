"""What the tests of v4.compress share."""

import pytest
import torch

from harness import randn
from preparing import random_table

# (ratio, channels)
KINDS = [(4, 512), (4, 128), (128, 512), (128, 128)]
every_kind = pytest.mark.parametrize("kind", KINDS, ids="{0[0]}-{0[1]}".format)
both_ratios = pytest.mark.parametrize("kind", [(4, 512), (128, 512)], ids="{0[0]}".format)
# A GPU takes float32 too.
every_float = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def width_of(kind):
    ratio, channels = kind
    return 2 * channels if ratio == 4 else channels


def tokens(kind, *shape, dtype=torch.float32):
    """Content and gate, as the halves of one projection."""
    content, gate = randn(*shape, 2 * width_of(kind), dtype=dtype).chunk(2, -1)
    return {"content": content, "gate": gate.mul_(2)}


def parameters(kind, positions=1024):
    return {
        "position_bias": randn(kind[0], width_of(kind)),
        "rotary_table": random_table(positions),
        "norm_weight": randn(kind[1]),
    }


def assert_close(actual, exact):
    """FP32's error, at the size of the largest element, and then one rounding."""
    rounding = torch.finfo(actual.dtype).eps / 2
    size = exact.abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(actual.double(), exact.double(), rtol=rounding, atol=3e-6 * size)
