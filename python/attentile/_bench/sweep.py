"""Grids of shapes around the benchmark's rows, in which a heuristic's cliffs show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from attentile._bench.contenders import PEERS, Contender
from attentile._bench.decode_contenders import DECODE_PEERS, UNPAGED_SUFFIX
from attentile._bench.results import OURS, Result
from attentile._bench.workloads import AnyWorkload, DecodeWorkload, Workload

# A point slower than this beside its peer is a cliff.
CLIFF = 0.95

# By the value of a grid's axis and the length; None where a contender failed.
Speedups = dict[tuple[int, int], float | None]

_LENGTHS = {
    "cuda": (1, 7, 33, 100, 257, 1000, 2049, 8192, 32771, 131072),
    "cpu": (1, 33, 257),
}
_AXES: dict[str, dict[str, tuple[int, ...]]] = {
    "cuda": {"batch": (1, 4, 32, 256), "group": (1, 2, 7, 16, 32), "page": (1, 8, 48, 64, 256)},
    "cpu": {"batch": (1, 3), "group": (1, 7), "page": (1, 48)},
}
_KV_HEADS, _GROUP, _HEAD_DIM = 4, 4, 128
# Larger points take seconds each, and only repeat their neighbours' ratios.
_MOST_FLOPS = 2e14
_MOST_INPUT_BYTES = 3e9


@dataclass(frozen=True)
class Grid:
    """One pass at every length, and at every value of one more axis."""

    family: str
    axis: str

    @property
    def name(self) -> str:
        return f"{self.family}-{self.axis}"

    def points(self, device: str) -> list[AnyWorkload]:
        make = _MAKERS[self.family]
        every = (
            make(f"{self.name}:{value}:{length}", device, length, **{self.axis: value})
            for value in _AXES[device][self.axis]
            for length in _LENGTHS[device]
        )
        return [x for x in every if x.flops <= _MOST_FLOPS and x.input_bytes <= _MOST_INPUT_BYTES]

    def peers(self, device: str) -> Mapping[str, Contender[Any]]:
        name = "cudnn" if device == "cuda" else "sdpa"
        if self.family == "decode":
            return {name + UNPAGED_SUFFIX: DECODE_PEERS[name + UNPAGED_SUFFIX]}
        return {name: PEERS[name]}


def by_grid(results: Sequence[Result]) -> dict[str, Speedups]:
    grids: dict[str, Speedups] = {}
    for result in results:
        name, _, numbers = result.id.partition(":")
        value, _, length = numbers.partition(":")
        if name not in GRIDS or not (value.isdecimal() and length.isdecimal()):
            raise ValueError(f"the row {result.id!r} is not a point of a sweep")
        grids.setdefault(name, {})[int(value), int(length)] = result.speedup(OURS)
    return grids


def _dense(
    name: str, device: str, length: int, *, backward: bool, batch: int = 1, group: int = _GROUP
) -> Workload:
    return Workload(
        name,
        device,
        (length,) * batch,
        packed=False,
        heads=_KV_HEADS * group,
        kv_heads=_KV_HEADS,
        head_dim=_HEAD_DIM,
        value_dim=_HEAD_DIM,
        causal=True,
        backward=backward,
    )


def _decode(
    name: str, device: str, length: int, *, batch: int = 8, group: int = _GROUP, page: int = 16
) -> DecodeWorkload:
    return DecodeWorkload(
        name,
        device,
        (length,) * batch,
        queries=1,
        heads=_KV_HEADS * group,
        kv_heads=_KV_HEADS,
        head_dim=_HEAD_DIM,
        value_dim=_HEAD_DIM,
        page_size=page,
    )


_MAKERS: dict[str, Callable[..., AnyWorkload]] = {
    "forward": partial(_dense, backward=False),
    "backward": partial(_dense, backward=True),
    "decode": _decode,
}
_EVERY_GRID: Sequence[Grid] = [
    *(Grid(family, axis) for family in _MAKERS for axis in ("batch", "group")),
    Grid("decode", "page"),
]
GRIDS = {grid.name: grid for grid in _EVERY_GRID}
