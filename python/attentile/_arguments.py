"""Checks of Python types. Shapes, dtypes and ranges are checked by the compiled code."""

import numbers
from typing import Any, NoReturn

import torch
from torch import Tensor

_INT64_MAX = 2**63 - 1
MOST_TOKENS = 2**30 - 1


def _reject(name: str, value: object, expected: str) -> NoReturn:
    raise TypeError(f"{name} has type {type(value).__name__}; it must be {expected}")


def tensor(name: str, value: object, q: Any, q_name: str = "q") -> Tensor:
    """Also refuses the tensors that PyTorch would send to another kernel than ours."""
    if not isinstance(value, Tensor):
        _reject(name, value, "a torch.Tensor")
    if value.is_nested or value.layout is not torch.strided:
        kind = "nested" if value.is_nested else str(value.layout)
        raise ValueError(f"{name} is a {kind} tensor; it must be a plain strided one")
    if value is not q and value.device != q.device:
        raise ValueError(
            f"{name} is on {value.device}; it must be on {q_name}'s device, {q.device}"
        )
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | torch.SymBool):
        _reject(name, value, "a bool")
    return bool(value)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        _reject(name, value, "a float")
    return float(value)


def integer(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        _reject(name, value, "an int")
    if not torch.compiler.is_compiling() and abs(int(value)) > _INT64_MAX:
        raise ValueError(f"{name} is {value}; it must fit in 64 bits")
    return value


def size_within(name: str, size: int, things: str, most: int = MOST_TOKENS) -> None:
    """For a size that would exhaust memory or time before the compiled code refused it."""
    if not torch.compiler.is_compiling() and size > most:
        raise ValueError(f"{name} has {size} {things}; one call takes at most {most}")


def dtype(name: str, value: object, choices: tuple[torch.dtype, ...]) -> torch.dtype:
    """The range is checked here, since not every dtype can be passed to the compiled code."""
    if not isinstance(value, torch.dtype):
        _reject(name, value, "a torch.dtype")
    if value not in choices:
        listed = ", ".join([str(choice) for choice in choices[:-1]])
        raise ValueError(f"{name} is {value}; it must be {listed} or {choices[-1]}")
    return value


def cache_scale(name: str, value: object, q: Any) -> tuple[Tensor | None, float | None]:
    """The operators take a tensor and a number apart."""
    if isinstance(value, Tensor):
        return tensor(name, value, q), None
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        _reject(name, value, "a torch.Tensor or a float")
    return None, real(name, value)


def window_sides(window: object) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)):
        _reject("window", window, "a pair (left, right)")
    if len(window) != 2:
        raise ValueError(f"window has {len(window)} entries; it must be a pair (left, right)")
    left, right = window
    return (
        None if left is None else integer("window[0]", left),
        None if right is None else integer("window[1]", right),
    )


def is_top_left(align: object) -> bool:
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align is {align!r}; it must be 'bottom_right' or 'top_left'")
    return align == "top_left"


def length_bound(name: str, value: object) -> Any:
    """A max_seqlen. It is only a hint, so one that could not be read without waiting is dropped."""
    if not isinstance(value, Tensor):
        return integer(name, value)
    if value.dim() != 0 or value.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} is a {value.dtype} tensor of shape {list(value.shape)}; it must be an int, "
            "or a 0-d int32 or int64 tensor"
        )
    return int(value) if value.is_cpu and not torch.compiler.is_compiling() else None
