"""A call's tensors on the device: with odd strides, in poison, and between guard bands."""

import enum
import os
from typing import NamedTuple

import torch

from harness import BACKEND

GUARD_BYTE = 0x7B  # no kernel writes it by habit, as it does 0, -1 and NaN
NAN_BYTE = 0xFF  # in every floating type
_ROW_ALIGNMENT, _BUFFER_ALIGNMENT = 16, 256
_LONGEST_BAND = 16384
# A sanitizer sees an overrun only where it leaves an allocation.
_ALLOCATES_APART = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ


class Layout(enum.Enum):
    """What an argument's strides must keep to."""

    ANY = enum.auto()
    ROWS = enum.auto()  # the last axis is contiguous
    ALIGNED_ROWS = enum.auto()  # and each row starts at a multiple of 16 bytes
    PAGES = enum.auto()  # all but the first axis are contiguous, and aligned likewise
    CONTIGUOUS = enum.auto()


def _round_up(size, unit):
    return -(-size // unit) * unit


def _draw_strides(case, x, layout):
    """Returns the strides, and how many elements off its alignment the tensor starts."""
    if layout in (Layout.ANY, Layout.ROWS):
        # Most are such as a kernel reads in place, since the others only test a copy.
        layout = case.choices([layout, Layout.ALIGNED_ROWS, Layout.CONTIGUOUS], [2, 5, 3])[0]
    is_aligned = layout not in (Layout.ANY, Layout.ROWS)
    unit = _ROW_ALIGNMENT // x.itemsize if is_aligned else 1
    axes = list(reversed(range(x.dim())))
    padded = {Layout.CONTIGUOUS: [], Layout.PAGES: [0]}.get(layout, axes[1:])
    if layout == Layout.ANY and case.chance(0.3):
        padded = axes
    if case.chance(0.4):
        axes[len(axes) - len(padded) :] = case.sample(padded, len(padded))
    strides, extent = [0] * x.dim(), 1
    for axis in axes:
        if x.stride(axis) == 0 and x.shape[axis] > 1 and x.numel() > 0:
            continue
        if axis in padded:
            extent = (_round_up(extent, unit) // unit + case.pick(0, 1, 2) | 1) * unit
        strides[axis] = extent
        extent *= max(x.shape[axis], 1)
    return strides, unit * case.randrange(4)


class _Spot(NamedTuple):
    """Where a tensor lies in its buffer of bytes."""

    like: torch.Tensor
    strides: list[int]
    offset: int

    def inside(self, buffer):
        start = buffer.storage_offset() // self.like.itemsize + self.offset
        # Not a view, whose version counter all the call's tensors would share.
        tensor = torch.empty(0, dtype=self.like.dtype, device=buffer.device)
        return tensor.set_(buffer.untyped_storage(), start, self.like.shape, self.strides)

    def fill(self, buffer, values):
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in self.strides)
        self.inside(buffer)[once].copy_(values[once])


def _poison(dtype):
    """A stray read must change the result: index 0 counts where -1 would be skipped."""
    return {torch.int32: 0, torch.int64: 0, torch.bool: 1}.get(dtype, NAN_BYTE)


class Placement:
    """One copy takes all the tensors to the device and one back, since a shared GPU is slow."""

    def __init__(self, case, tensors, layouts, written):
        self._written, self._spots, self._sizes = written, {}, []
        for name, x in tensors.items():
            strides, shift = _draw_strides(case, x, layouts.get(name, Layout.ANY))
            span = sum(max(n - 1, 0) * stride for n, stride in zip(x.shape, strides, strict=True))
            step = min(max(strides, default=1) * x.itemsize, _LONGEST_BAND)
            band = _round_up(step + _BUFFER_ALIGNMENT, _BUFFER_ALIGNMENT)
            if _ALLOCATES_APART and name not in written:
                band = 0
            size = (shift + span + 1) * x.itemsize + 2 * band
            self._spots[name] = _Spot(x, strides, band // x.itemsize + shift)
            self._sizes.append(_round_up(size, 8 if _ALLOCATES_APART else _BUFFER_ALIGNMENT))
        self._before = torch.empty(sum(self._sizes), dtype=torch.uint8)
        for name, spot, buffer in self._each(self._before):
            buffer.fill_(GUARD_BYTE if name in written else _poison(spot.like.dtype))
            spot.fill(buffer, spot.like)
        parts = self._before.split(self._sizes) if _ALLOCATES_APART else [self._before]
        self._on_device = [part.to(BACKEND.device, copy=True) for part in parts]
        buffers = self._on_device if _ALLOCATES_APART else self._on_device[0].split(self._sizes)
        self.tensors = {
            name: spot.inside(buffer)
            for (name, spot), buffer in zip(self._spots.items(), buffers, strict=True)
        }

    def _each(self, memory):
        return zip(self._spots, self._spots.values(), memory.split(self._sizes), strict=True)

    def copy_back(self):
        """Updates the host's copies of the written tensors. No other byte may have changed."""
        parts = [part.cpu() for part in self._on_device]
        after = torch.cat(parts) if _ALLOCATES_APART else parts[0]
        for (name, spot, old), new in zip(
            self._each(self._before), after.split(self._sizes), strict=True
        ):
            if name in self._written:
                spot.like.copy_(spot.inside(new))
                spot.fill(old, spot.like)
            if not torch.equal(old.view(torch.int64), new.view(torch.int64)):
                at = int((old != new).nonzero()[0]) // spot.like.itemsize - spot.offset
                what = "outside" if name in self._written else "in or around the input"
                raise AssertionError(f"written {what} {name}, {at} elements from its start")
