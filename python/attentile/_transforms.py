"""The ways to differentiate that operators with only a registered backward pass cannot serve."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad


def refuse_transforms(subject: str, inputs: Collection[Tensor]) -> None:
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in inputs
    ):
        raise NotImplementedError(
            f"{subject} does not support forward-mode differentiation (jvp); use reverse mode"
        )
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if needs_gradient and _are_functorch_transforms_active():
        raise NotImplementedError(
            f"{subject} does not support torch.func's grad, vjp and jacrev; use torch.autograd.grad"
        )
