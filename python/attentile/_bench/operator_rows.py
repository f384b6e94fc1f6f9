"""Rows of operators other than dense attention, which bring their own inputs and contenders."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

# Takes one of a row's input sets.
Call = Callable[[Any], Any]
# Does what a server would do once for all layers. It returns None where the peer is not installed.
Peer = Callable[[], Call | None]


class OperatorRow(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def family(self) -> str: ...

    @property
    def device(self) -> str: ...

    @property
    def fp8(self) -> bool:
        """Whether its matrix products are in FP8, and so have that ceiling."""

    @property
    def flops(self) -> int: ...

    @property
    def input_bytes(self) -> int:
        """What one call reads, which leaves out the parts of a cache that it skips."""

    @property
    def traffic_bytes(self) -> int:
        """What one call reads and writes."""

    def make_inputs(self, generator: torch.Generator) -> Any: ...

    def contenders(self) -> Mapping[str, Call]:
        """Ours."""

    def peers(self) -> Mapping[str, Peer]:
        """Listing them imports and compiles nothing."""

    def check(self, name: str, inputs: Any, result: Any) -> None:
        """Raises AssertionError if that contender's result is wrong."""


def normal(generator: torch.Generator, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device, dtype=dtype)


def shuffled_pages(generator: torch.Generator, sequences: int, pages_each: int) -> Tensor:
    """An int32 page table in which each page has one owner."""
    pages = torch.randperm(sequences * pages_each, generator=generator, device=generator.device)
    return pages.int().view(sequences, pages_each)


def spread(rows: int, samples: int) -> list[int]:
    """Evenly spaced rows, the first and the last among them."""
    return sorted({(rows - 1) * sample // (samples - 1) for sample in range(samples)})
