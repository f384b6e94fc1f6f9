"""Checks of the arguments that masks are built from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import _arguments

Device = torch.device | str | int

_INT32_MAX = 2**31 - 1


def count(name: str, value: object, least: int = 0, most: int = _INT32_MAX) -> Any:
    number = _arguments.integer(name, value)
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}; it must be from {least} to {most}")
    return number


def items(name: str, value: object, expected: str) -> Sequence[object]:
    listed = value.tolist() if isinstance(value, Tensor) and value.dim() > 0 else value
    if not isinstance(listed, Sequence) or isinstance(listed, str | bytes):
        raise TypeError(f"{name} has type {type(value).__name__}; it must be {expected}")
    return listed


def counts(name: str, value: object) -> list[int]:
    listed = items(name, value, "a sequence of ints")
    return [count(f"{name}[{index}]", item) for index, item in enumerate(listed)]


def block_size(value: object) -> int:
    if _arguments.integer("block_size", value) not in (64, 128):
        raise ValueError(f"block_size is {value}; it must be 64 or 128")
    return 64 if value == 64 else 128
