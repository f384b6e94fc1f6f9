"""What the drop-ins do alike with their arguments: unpack them, or refuse them."""

import torch
from torch import Tensor

from attentile import _arguments

# The originals take a 0-d tensor wherever they take a max_seqlen.
Length = int | Tensor
Window = tuple[int, int]


def unstack(name: str, stacked: Tensor, parts: int, token_axes: str) -> tuple[Tensor, ...]:
    """Views of the `parts` tensors in a qkv or kv, whose leading axes `token_axes` lists."""
    _arguments.tensor(name, stacked, stacked)
    if stacked.dim() != token_axes.count(",") + 4 or stacked.shape[-3] != parts:
        raise ValueError(
            f"{name} has shape {list(stacked.shape)}; it must be "
            f"[{token_axes}, {parts}, heads, head_dim]"
        )
    return stacked.unbind(-3)


def refuse(feature: str, **arguments: object) -> None:
    """Raises if any of the arguments, which all need `feature`, is given."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} must be None: attentile has no {feature}")


def refuse_fp8(**tensors: object) -> None:
    for name, x in tensors.items():
        if isinstance(x, Tensor) and x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise NotImplementedError(
                f"{name} has dtype {x.dtype}; it must be bfloat16 or float16: attentile has no "
                "FP8 attention"
            )
