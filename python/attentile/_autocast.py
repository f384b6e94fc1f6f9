"""What autocast converts."""

from typing import Any

import torch
from torch import Tensor


def active_dtype(q: Tensor) -> torch.dtype | None:
    device_type = "cuda" if q.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def covers(x: Tensor | None) -> bool:
    return x is not None and x.is_floating_point() and x.dtype != torch.float64


def with_keys(q: Tensor, keys: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The arguments, in one dtype. Keys of one or two bytes may be a cache, so they decide it."""
    given = (q, keys, *others)
    if (dtype := active_dtype(q)) is None:
        return given
    if keys.element_size() == 1:
        dtype = torch.bfloat16
    elif keys.element_size() == 2 and covers(keys):
        dtype = keys.dtype
    return tuple(
        x.to(dtype) if x is not None and covers(x) and x.element_size() > 1 else x for x in given
    )
