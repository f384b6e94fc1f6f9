"""Merging the results of attention over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd
from torch.autograd import forward_ad

from attentile import _arguments, _ops
from attentile._library import ops

_merge_states = ops.merge_states.default
_merge_states_out = ops.merge_states_out.default

# The operators take the parts, three outer axes and the row.
_MOST_AXES = 5


def merge_states(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Turns the results of attention over disjoint sets of keys into the result over all of them.

    A part whose LSE is infinite is empty, and its output may hold NaN. If all parts of a row are
    empty, it gets output 0 and LSE -inf. Give the sinks to one part only.

    Gradients flow from both results to `outs` and `lses`, and are 0 for an empty part.

    Args:
        outs: [parts, ..., D] in float32, bfloat16 or float16, with any outer strides. A sequence of
            tensors [..., D] is stacked first, which copies them.
        lses: Float32 [parts, ...], or a sequence likewise. The axes are in the order of `outs`, so
            pass `lse.transpose(-1, -2)` for an LSE from `attention`.
        out: Where to write the output; it may be one of the parts. A call that needs gradients
            cannot take it.
        out_dtype: Float32, bfloat16 or float16. The default is that of `out`, or else of `outs`.

    Returns:
        (output, LSE), shaped like one part of `outs` and of `lses`.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype or device.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    outs = _stacked("outs", outs, None)
    lses = _stacked("lses", lses, outs)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype has type {type(out_dtype).__name__}; it must be a torch.dtype")
    if out is not None:
        _arguments.tensor("out", out, outs, "outs")
        if out_dtype not in (None, out.dtype):
            raise ValueError(f"out has dtype {out.dtype}; it must be out_dtype, {out_dtype}")
    if outs.dim() > _MOST_AXES:
        return _merge_many_axes(outs, lses, out, out_dtype)
    traced = torch.compiler.is_compiling()
    try:
        if out is not None:
            return out, (_merge_states_out if traced else _merge_into)(out, outs, lses)
        merged, lse = (_merge_states if traced else _merge)(outs, lses, out_dtype or outs.dtype)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return merged, lse


def _stacked(name: str, parts: object, outs: Tensor | None) -> Tensor:
    if not isinstance(parts, (list, tuple)):
        return _arguments.tensor(name, parts, parts if outs is None else outs, "outs")
    if not parts:
        raise ValueError(f"{name} is empty; a sequence must have at least one part")
    first = parts[0]
    for index, part in enumerate(parts):
        _arguments.tensor(f"{name}[{index}]", part, first if outs is None else outs, "outs")
        if part.shape != first.shape:
            raise ValueError(
                f"{name}[{index}] has shape {list(part.shape)}; it must be that of {name}[0], "
                f"{list(first.shape)}"
            )
    return torch.stack(parts)


def _merge_many_axes(
    outs: Tensor, lses: Tensor, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    for name, x, shape in (("lses", lses, outs.shape[:-1]), ("out", out, outs.shape[1:])):
        if x is not None and x.shape != shape:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be {list(shape)}")
    dtype = out_dtype if out is None else out.dtype
    merged, lse = merge_states(outs.flatten(1, -4), lses.flatten(1, -3), out_dtype=dtype)
    merged = merged.view(outs.shape[1:])
    return merged if out is None else out.copy_(merged), lse.view(lses.shape[1:])


def _needs_gradient(*tensors: Tensor) -> bool:
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError(
            "attentile.merge_states does not support forward-mode differentiation (jvp); use "
            "reverse mode"
        )
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _merge(outs: Tensor, lses: Tensor, out_dtype: torch.dtype) -> Any:
    if _needs_gradient(outs, lses):
        if _are_functorch_transforms_active():
            raise NotImplementedError(
                "attentile.merge_states does not support torch.func's grad, vjp and jacrev; use "
                "torch.autograd.grad"
            )
        return _Merge.apply(outs, lses, out_dtype)  # type: ignore[no-untyped-call]
    with _AutoDispatchBelowAutograd():
        return _merge_states(outs, lses, out_dtype)


def _merge_into(out: Tensor, outs: Tensor, lses: Tensor) -> Tensor:
    if _needs_gradient(out, outs, lses):
        raise ValueError(
            "out was given, and it or an input requires grad; a call with out has no backward "
            "pass, so leave out `out` or use torch.no_grad()"
        )
    with _AutoDispatchBelowAutograd():
        lse: Tensor = _merge_states_out(out, outs, lses)
    torch.autograd.graph.increment_version(out)
    return lse


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outs: Tensor, lses: Tensor, out_dtype: torch.dtype) -> Any:
        ctx.save_for_backward(outs, lses)
        return _merge(outs.detach(), lses.detach(), out_dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        """The merged results are rounded, so the weights and the output are worked out again."""
        outs, lses = ctx.saved_tensors
        d_out, d_lse = gradients[0].float(), gradients[1]
        empty = lses.isinf()
        weights = lses.masked_fill(empty, torch.finfo(lses.dtype).min).softmax(0)
        weights = weights.masked_fill(empty, 0)
        dots = (outs.masked_fill(empty[..., None], 0) * d_out).sum(-1)
        d_outs = (weights[..., None] * d_out).masked_fill(empty[..., None], 0)
        d_lses = weights * (d_lse + (dots - (weights * dots).sum(0)))
        return d_outs.to(outs.dtype), d_lses.masked_fill(empty, 0), None


def _fake_lse(lses: Tensor) -> Tensor:
    return lses.new_empty(lses.shape[1:], dtype=torch.float32)


def _fake_merge(outs: Tensor, lses: Tensor, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:], dtype=out_dtype), _fake_lse(lses)


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
_kernels.impl("merge_states", _merge)
_kernels.impl("merge_states_out", _merge_into)
torch.library.register_fake(_merge_states, _fake_merge)
torch.library.register_fake(_merge_states_out, lambda out, outs, lses: _fake_lse(lses))
