"""The registered operators, with their fake kernels and their place in autograd.

Each takes the flat argument list that `_attention._flatten` makes. Without `return_lse` the LSE
that they return is an empty tensor. Shapes are checked where the kernel runs, so a compiled
function raises the same errors as an eager call.
"""

from typing import Any

import torch
from torch import Tensor

from attentile._library import ops

attention = ops.attention.default
attention_out = ops.attention_out.default
explain = ops.explain.default
check_errors = ops.check_errors.default


def _fake_lse(q: Tensor, return_lse: bool) -> Tensor:
    batch, tokens, heads = q.shape[:-3], q.shape[-3:-2], q.shape[-2:-1]
    return q.new_empty((*batch, *heads, *tokens) if return_lse else (0,), dtype=torch.float32)


def _fake_attention(
    q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, *options: object
) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], *v.shape[-1:])), _fake_lse(q, return_lse)


def _fake_attention_out(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, *options: object
) -> Tensor:
    return _fake_lse(q, return_lse)


torch.library.register_fake(attention, _fake_attention)
torch.library.register_fake(attention_out, _fake_attention_out)


# An operator, so that torch.compile can trace the backward pass and only running it raises.
@torch.library.custom_op("attentile::_refuse_backward", mutates_args=())
def _refuse_backward(grad_out: Tensor, grad_lse: Tensor) -> Tensor:
    raise NotImplementedError(
        "attentile.attention has no backward pass, so no gradient can flow through it. Detach its "
        "inputs, or use another attention for training."
    )


@_refuse_backward.register_fake
def _fake_refuse_backward(grad_out: Tensor, grad_lse: Tensor) -> Tensor:
    return grad_out.new_empty(())


class AttentionWithoutBackward(torch.autograd.Function):
    """Keeps the result in the graph, so that a backward pass raises and no gradient is lost."""

    @staticmethod
    def forward(ctx: Any, *arguments: object) -> tuple[Tensor, Tensor]:
        ctx.gradient_specs = [
            (x.shape, x.dtype) if isinstance(x, Tensor) and x.is_floating_point() else None
            for x in arguments
        ]
        out, lse = attention(*arguments)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse_backward(*gradients)
        return tuple(
            None if spec is None else refusal.to(spec[1]).expand(spec[0])
            for spec in ctx.gradient_specs
        )
