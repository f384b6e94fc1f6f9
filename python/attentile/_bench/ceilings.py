"""The best that plain PyTorch gets out of a device's memory and arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attentile._bench.timing import CpuTimer, GraphTimer, median_seconds

# Far more than any cache holds.
_READ_BYTES = {"cuda": 2**32, "cpu": 2**28}
_READ_ROW_ELEMENTS = 2**15
_PRODUCT_SIDE = {"cuda": 8192, "cpu": 512}


class Ceilings(NamedTuple):
    read_gb_per_s: float
    copy_gb_per_s: float  # of the bytes read and the bytes written
    product_tflop_per_s: float


def measure_ceilings(device: str, rounds: int, *, fp8: bool = False) -> Ceilings:
    """A sum, a copy, and a matrix product in FP8 or the type of the device's rows."""
    on_gpu = device == "cuda"
    side = _PRODUCT_SIDE[device]
    dtype = torch.bfloat16 if on_gpu else torch.float32
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    values = torch.rand(_READ_BYTES[device] // 4, device=device).view(-1, _READ_ROW_ELEMENTS)
    source, target = values.chunk(2)
    multiply = _fp8_product(left, right) if fp8 else partial(torch.mm, left, right.T, out=product)

    timer = GraphTimer if on_gpu else CpuTimer
    timers = {
        "sum": timer([values.sum]),
        "row sums": timer([partial(values.sum, 1)]),
        # In a graph, a plain copy would go to the copy engine, which is a third slower.
        "copy": timer([partial(torch.neg, source, out=target)]),
        "product": timer([multiply]),
    }
    seconds = median_seconds(timers, rounds)
    # The quicker way to read counts, since a low ceiling would flatter every row.
    read_seconds = min(seconds["sum"], seconds["row sums"])
    return Ceilings(
        values.nbytes / read_seconds / 1e9,
        values.nbytes / seconds["copy"] / 1e9,
        2 * side**3 / seconds["product"] / 1e12,
    )


def _fp8_product(left: Tensor, right: Tensor) -> Callable[[], Tensor]:
    left, right = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn)
    scale = torch.ones((), device=left.device)
    # Fast accumulation leaves the sums in the tensor cores, which is the quicker way.
    return partial(
        torch._scaled_mm, left, right.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True
    )
