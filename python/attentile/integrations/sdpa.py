"""attentile behind `torch.nn.functional.scaled_dot_product_attention`."""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["register", "unregister"]

_replaced: Callable[..., Tensor] | None = None


def register(*, fallback: bool = False) -> None:
    """Replaces `torch.nn.functional.scaled_dot_product_attention` until `unregister()`.

    Code that has imported the function by name already keeps PyTorch's. Calling this again changes
    only `fallback`.

    Args:
        fallback: Pass the calls that attentile cannot serve to PyTorch. Otherwise they raise
            NotImplementedError.
    """
    # It loads PyTorch's compiler, which takes a second or two.
    from attentile.integrations._sdpa import make_route

    global _replaced
    if _replaced is None:
        _replaced = torch.nn.functional.scaled_dot_product_attention
    torch.nn.functional.scaled_dot_product_attention = make_route(_replaced if fallback else None)


def unregister() -> None:
    """Puts back the function that `register()` replaced, if it has replaced one."""
    global _replaced
    if _replaced is not None:
        torch.nn.functional.scaled_dot_product_attention = _replaced
        _replaced = None
