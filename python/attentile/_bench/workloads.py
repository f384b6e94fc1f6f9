"""The benchmark's rows: their shapes, their cost, and their selection by name."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

BACKWARD_SUFFIX = "/backward"

_FILES = {"cuda": "workloads.json", "cpu": "cpu_workloads.json"}


@dataclass(frozen=True)
class Workload:
    """Self-attention over sequences of the given lengths: BF16 on a GPU, FP32 on the CPU."""

    id: str
    device: str
    lengths: tuple[int, ...]
    packed: bool
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool
    visible_keys: int | None = None  # A causal window's width, the query's own key included.
    backward: bool = False

    @property
    def window(self) -> tuple[int, int] | None:
        """The window as `attention` takes it."""
        return None if self.visible_keys is None else (self.visible_keys - 1, 0)

    @property
    def flops(self) -> int:
        """The cost of the products, two forward or five backward, over visible pairs alone."""
        pairs = sum(self._visible_pairs(length) for length in self.lengths)
        return (5 if self.backward else 2) * pairs * self.heads * (self.head_dim + self.value_dim)

    @property
    def input_bytes(self) -> int:
        channels = (self.heads + self.kv_heads) * self.head_dim + self.kv_heads * self.value_dim
        return self._bytes(channels)

    @property
    def traffic_bytes(self) -> int:
        """One pass over the inputs and the output, and backward over their gradients too."""
        forward = self.input_bytes + self._bytes(self.heads * self.value_dim)
        return 2 * forward if self.backward else forward

    def _bytes(self, channels_per_token: int) -> int:
        return sum(self.lengths) * channels_per_token * (4 if self.device == "cpu" else 2)

    def _visible_pairs(self, length: int) -> int:
        if not self.causal:
            return length * length
        width = min(length, self.visible_keys or length)
        return width * (width + 1) // 2 + (length - width) * width


@dataclass(frozen=True)
class Unimplemented:
    """A row whose operator the library does not have yet."""

    id: str
    device: str


Row = Workload | Unimplemented


def all_rows() -> list[Row]:
    return [
        row
        for device, name in _FILES.items()
        for entry in json.loads(files("attentile._bench").joinpath(name).read_text())
        for row in _parse(entry, device)
    ]


def select_rows(patterns: Sequence[str]) -> list[Row]:
    """The rows whose ids match any of the shell-style patterns, in the files' order."""
    rows = all_rows()
    for pattern in patterns:
        if not any(fnmatchcase(row.id, pattern) for row in rows):
            known = ", ".join(row.id for row in rows if isinstance(row, Workload))
            raise ValueError(f"--rows got {pattern!r}, which matches no row; it takes {known}")
    return [row for row in rows if any(fnmatchcase(row.id, pattern) for pattern in patterns)]


def _parse(entry: dict[str, Any], device: str) -> Iterator[Row]:
    row: Row
    if entry["op"] in ("dense", "varlen"):
        packed = entry["op"] == "varlen"
        row = Workload(
            id=entry["id"],
            device=device,
            lengths=tuple(entry["lengths"] if packed else [entry["s"]] * entry["b"]),
            packed=packed,
            heads=entry["hq"],
            kv_heads=entry["hk"],
            head_dim=entry["d"],
            value_dim=entry.get("dv", entry["d"]),
            causal=entry["causal"],
            visible_keys=entry.get("window"),
        )
    else:
        row = Unimplemented(entry["id"], device)
    yield row
    if entry.get("backward"):
        row = replace(row, id=row.id + BACKWARD_SUFFIX)
        yield replace(row, backward=True) if isinstance(row, Workload) else row
