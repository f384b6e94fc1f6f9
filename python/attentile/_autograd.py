"""The operators' autograd kernels.

They are registered on the operators, so that exported programs and direct calls have gradients too.
An eager call enters them directly, which saves a trip through the dispatcher and back to Python.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from attentile import _ops
from attentile._ops import Call

# A call is q, k and v, then `return_lse`, these options, `deterministic` and the other tensors.
_OPTIONS = slice(Call._fields.index("return_lse") + 1, Call._fields.index("deterministic"))
_OTHER_TENSORS = slice(Call._fields.index("deterministic") + 1, Call._fields.index("seed") + 1)


def attention(call: Call, out: Tensor | None, workspace: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs the forward operator, and returns (output, LSE). Ignore an LSE not asked for."""
    if out is None:
        if workspace is None:
            return _ops.attention(*call) if is_traced() else _forward(call)
        out = call.new_out()
    if not is_traced():
        return out, _forward_into(out, workspace, call)
    operator, arguments = _operator_into(out, workspace, call)
    return out, operator(*arguments)


def needs_gradient(call: Call, out: Tensor | None = None, workspace: Tensor | None = None) -> bool:
    """Whether autograd must record the call. Raises if it asks for a derivative that we lack."""
    if forward_ad._current_level >= 0:
        _refuse_tangents(out, *call)
    if not torch.is_grad_enabled():
        return False
    for x in (
        call.q, call.k, call.v, call.sinks, call.key_bias, call.mask, call.alibi_slopes,
        call.q_latent, call.k_scale, call.v_scale, out,
    ):  # fmt: skip
        if x is not None and x.requires_grad:
            break
    else:
        return False
    if option := _forward_only_option(call):
        raise NotImplementedError(
            f"an input requires grad, but attention with {option} is forward only; use "
            "torch.no_grad(), or detach the inputs"
        )
    if workspace is not None:
        raise ValueError(
            "workspace was given, and an input requires grad; a call with workspace has no "
            "backward pass, so leave out `workspace` or use torch.no_grad()"
        )
    if out is not None:
        raise ValueError(
            "out was given, and it or an input requires grad; a call with out has no backward "
            "pass, so leave out `out` or use torch.no_grad()"
        )
    if call.alibi_slopes is not None and call.alibi_slopes.requires_grad:
        raise NotImplementedError(
            "alibi_slopes requires grad, but attention has no gradient for it; pass "
            "alibi_slopes.detach(), or pass the learned bias as mask"
        )
    if _are_functorch_transforms_active():
        raise NotImplementedError(
            "attentile.attention does not support torch.func's grad, vjp and jacrev; use "
            "torch.autograd.grad"
        )
    return True


def _forward_only_option(call: Call) -> str | None:
    if call.latent_dim is not None or call.q_latent is not None:
        return "latent queries (MLA)"
    if call.page_table is not None:
        return "page_table"
    if call.tree_mask is not None:
        return "tree_mask"
    if call.k.dtype == torch.float8_e4m3fn:
        return "an FP8 cache"
    return None


def is_traced() -> bool:
    """Tracers must see the operator, and torch.func hides which tensors require grad."""
    return torch.compiler.is_compiling() or _are_functorch_transforms_active()


def _refuse_tangents(*arguments: object) -> None:
    for x in arguments:
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                "attentile.attention does not support forward-mode differentiation (jvp); use "
                "reverse mode"
            )


def _forward(call: Call) -> tuple[Tensor, Tensor]:
    if not needs_gradient(call):
        return _ops.below_autograd(_ops.attention, call)  # type: ignore[no-any-return]
    inputs: tuple[Any, ...] = call[:3]
    if call.sinks is not None or call.key_bias is not None or call.mask is not None:
        inputs += (call.sinks, call.key_bias, call.mask)
    return _Attention.apply(call, *inputs)  # type: ignore[no-untyped-call, no-any-return]


def _forward_kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    out, lse = _forward(call)
    was_kept_for_backward = lse.requires_grad and not call.return_lse
    return out, lse.new_empty(0) if was_kept_for_backward else lse


def _operator_into(out: Tensor, workspace: Tensor | None, call: Call) -> tuple[Any, Any]:
    """The operator that writes to these, and its arguments."""
    if workspace is None:
        return _ops.attention_out, (out, *call)
    return _ops.attention_in_workspace, (out, workspace, *call)


def _forward_into(out: Tensor, workspace: Tensor | None, call: Call) -> Tensor:
    needs_gradient(call, out, workspace)
    lse: Tensor = _ops.below_autograd(*_operator_into(out, workspace, call))
    torch.autograd.graph.increment_version(out)
    return lse


def _backward(*arguments: object) -> Any:
    if forward_ad._current_level >= 0:
        _refuse_tangents(*arguments)
    if torch.is_grad_enabled():
        return _Gradients.apply(*arguments)  # type: ignore[no-untyped-call]
    return _ops.below_autograd(_ops.attention_backward, arguments)


class _Attention(torch.autograd.Function):
    """Takes the call, then q, k and v, and then sinks, key_bias and mask unless all are None."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.deterministic = call[_OPTIONS], call.deterministic
        tensors: Any = call[_OTHER_TENSORS]
        out, lse = _ops.below_autograd(_ops.attention, (*call[:3], True, *call[4:]))
        ctx.save_for_backward(out, lse, *call[:3], *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, d_lse = output_gradients
        wanted = ctx.needs_input_grad
        if d_out is None and d_lse is None:
            return (None,) * len(wanted)
        out, lse, q, k, v, *tensors = ctx.saved_tensors
        deterministic = ctx.deterministic or torch.are_deterministic_algorithms_enabled()
        run = _ops.attention_backward if is_traced() else _backward
        try:
            gradients = run(
                d_out, d_lse, out, lse, *(wanted[4:] or (False, False, False)),
                q, k, v, True, *ctx.options, deterministic, *tensors,
            )  # fmt: skip
        except (RuntimeError, ValueError) as error:
            _ops.raise_if_refused(error)
            raise
        # Autograd casts each to its input's dtype, and sums the mask's down to the mask's shape.
        pairs = zip(gradients, wanted[1:], strict=False)
        return None, *[gradient if needed else None for gradient, needed in pairs]


class _Gradients(torch.autograd.Function):
    """Keeps the gradients in the graph, so that a second derivative raises and is never lost."""

    @staticmethod
    def forward(ctx: Any, *arguments: object) -> Any:
        return _backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            "attentile.attention does not support double backward: its gradients cannot be "
            "differentiated again"
        )


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
_kernels.impl("attention", _forward_kernel)
_kernels.impl("attention_out", lambda out, *arguments: _forward_into(out, None, Call(*arguments)))
_kernels.impl(
    "attention_in_workspace",
    lambda out, workspace, *arguments: _forward_into(out, workspace, Call(*arguments)),
)
_kernels.impl("attention_backward", _backward)
