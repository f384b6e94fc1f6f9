"""What the tests share: the back end under test, random inputs, and the checked call."""

import itertools
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import attentile
from attentile import _library
from attentile._reference import assert_accurate


@dataclass(frozen=True)
class Backend:
    name: str
    device: torch.device
    dtypes: tuple[torch.dtype, ...]


HALF_TYPES = (torch.bfloat16, torch.float16)
_name = _library.selected_backend()
BACKEND = Backend(
    _name,
    _library.selected_device(),
    (*HALF_TYPES, torch.float32) if _name == "cpu" else HALF_TYPES,
)
DEVICE = BACKEND.device
ON_CPU = BACKEND.name == "cpu"
ON_GPU = DEVICE.type == "cuda"
ON_EMULATOR = BACKEND.name.startswith("emulated")
ON_HOPPER = BACKEND.name.endswith("hopper")
ON_PORTABLE = BACKEND.name.endswith("portable")
KERNEL_TABLE = (
    Path(__file__).parents[2] / "src" / ("portable" if ON_PORTABLE else "hopper") / "kernels.cmake"
)

# (head_dim, value_dim)
TUNED_SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]

cpu_only = pytest.mark.skipif(not ON_CPU, reason="tests the CPU back end")
gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
gpu_kernels_only = pytest.mark.skipif(ON_CPU, reason="tests the GPU kernels")
hopper_only = pytest.mark.skipif(not ON_HOPPER, reason="tests the Hopper kernels")
portable_only = pytest.mark.skipif(not ON_PORTABLE, reason="tests the portable kernels")
not_emulated = pytest.mark.skipif(ON_EMULATOR, reason="too large for the emulator")
every_dtype = pytest.mark.parametrize(
    "dtype", BACKEND.dtypes, ids=lambda dtype: str(dtype).removeprefix("torch.")
)
every_tuned_size = pytest.mark.parametrize("sizes", TUNED_SIZES, ids="{0[0]}-{0[1]}".format)


def seed_everything(key):
    """Seeds the inputs, and gives the emulator a timing and a size of its own for this key."""
    seed = zlib.crc32(str(key).encode())
    torch.manual_seed(seed)
    # Most tests are small, and would otherwise never reach the kernels for longer caches.
    os.environ.pop("ATTENTILE_NO_SHORT_DECODE", None)
    if seed // 112 % 2:
        os.environ["ATTENTILE_NO_SHORT_DECODE"] = "1"
    if ON_EMULATOR:
        os.environ["ATTENTILE_EMULATOR_SEED"] = str(seed % 2**31)
        os.environ["ATTENTILE_EMULATOR_SMS"] = str((2, 3, 4, 7)[seed // 7 % 4])
    if ON_EMULATOR and ON_PORTABLE:
        os.environ["ATTENTILE_EMULATOR_CARD"] = str((86, 86, 80, 100)[seed // 28 % 4])


def pin_hopper_kernel(monkeypatch, name):
    """For sparse attention, where the portable back end has one kernel for everything."""
    if ON_HOPPER:
        monkeypatch.setenv("ATTENTILE_GPU_KERNEL", name)


def use_tiles(monkeypatch, *, large):
    """Has the portable kernels fit 99 KiB of shared memory, or else use the 227 of Hopper."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_CARD", "90" if large else "86")
    if not large:
        monkeypatch.setenv("ATTENTILE_SMALL_TILES", "1")
    elif ON_GPU and torch.cuda.get_device_capability() not in ((9, 0), (10, 0)):
        pytest.skip("needs a card with 227 KiB of shared memory")
    else:
        monkeypatch.delenv("ATTENTILE_SMALL_TILES", raising=False)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def coin(*shape, heads=0.5):
    return torch.rand(shape, device=DEVICE) < heads


def lengths(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def starts(sequence_lengths, first=0, dtype=torch.int32):
    return lengths(list(itertools.accumulate(sequence_lengths, initial=first)), dtype)


def batched(batch, queries, keys, heads=(2, 1), sizes=(64, 64), dtype=torch.bfloat16):
    """Random q, k and v. `heads` is (query heads, key heads)."""
    return (
        randn(batch, queries, heads[0], sizes[0], dtype=dtype),
        randn(batch, keys, heads[1], sizes[0], dtype=dtype),
        randn(batch, keys, heads[1], sizes[1], dtype=dtype),
    )


def packed(q_lengths, k_lengths, **shape):
    """Random q, k and v, and the options that say where their sequences lie."""
    q, k, v = (x[0] for x in batched(1, sum(q_lengths), sum(k_lengths), **shape))
    return q, k, v, {"cu_seqlens_q": starts(q_lengths), "cu_seqlens_k": starts(k_lengths)}


def run(q, k, v, **options):
    return attentile.attention(q, k, v, return_lse=True, **options)


def check(q, k, v, **options):
    """Runs attention, holds it to the reference, and returns (output, LSE)."""
    # An element that the call failed to write must not pass by holding an earlier result.
    out = q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)
    out, lse = run(q, k, v, out=out, **options)
    try:
        assert_accurate(out, q, k, v, lse=lse, **options)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{attentile.explain(q, k, v, **options)}") from None
    return out, lse


def compiled(function, **settings):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | settings)


def assert_same(actual, expected):
    """Tensors, or sequences of them, are exactly equal, and hold no NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Guarded:
    """A tensor in the middle of a larger buffer, with a margin on both sides of every axis."""

    FILL = 777.0

    def __init__(self, shape, dtype=torch.bfloat16, row_margin=8):
        margins = [1] * (len(shape) - 1) + [row_margin]
        margins[-3] = 200  # more tokens than any tile has
        axes = list(zip(shape, margins, strict=True))
        self._inside = tuple(slice(margin, margin + size) for size, margin in axes)
        sizes = [size + 2 * margin for size, margin in axes]
        self._buffer = torch.full(sizes, self.FILL, dtype=dtype, device=DEVICE)
        self.tensor = self._buffer[self._inside]

    def assert_margins_untouched(self):
        touched = self._buffer != self.FILL
        touched[self._inside] = False
        assert not touched.any(), f"written outside the output at {touched.nonzero()[0].tolist()}"
