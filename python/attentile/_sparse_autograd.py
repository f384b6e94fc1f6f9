"""The autograd kernels of sparse attention and of DeepSeek-V4's, after those of `attention`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from attentile import _ops
from attentile._autograd import is_traced
from attentile._library import ops


class Operators:
    """The operators `name`, `name`_out and `name`_backward, with their autograd kernels.

    `call_type` holds their arguments, and `caches` names its two caches. The backward operator
    gives the gradients of q, the caches and the sinks.
    """

    def __init__(self, name: str, subject: str, call_type: Any, caches: tuple[str, str]) -> None:
        self.subject = subject
        self.call_type = call_type
        self.allocating = getattr(ops, name).default
        self.into = getattr(ops, f"{name}_out").default
        self.backward = getattr(ops, f"{name}_backward").default
        self._inputs = [call_type._fields.index(field) for field in ("q", *caches, "sinks")]
        self._kernels = torch.library.Library("attentile", "IMPL", "Autograd")
        self._kernels.impl(name, self.attend)
        self._kernels.impl(f"{name}_out", self.attend_into)
        self._kernels.impl(f"{name}_backward", self.differentiate)
        torch.library.register_fake(self.backward, self._fake_gradients)

    def attend(self, *arguments: Any) -> Any:
        if not self._needs_gradient(arguments):
            return _ops.below_autograd(self.allocating, arguments)
        call = self.call_type(*arguments)
        out, lse, *others = _Attention.apply(*(call[at] for at in self._inputs), self, call)  # type: ignore[no-untyped-call]
        return out, lse if call.return_lse else lse.new_empty(0), *others

    def attend_into(self, out: Tensor, workspace: Tensor | None, *arguments: Any) -> Any:
        if self._needs_gradient(arguments, out):
            name = "out" if workspace is None else "workspace"
            raise ValueError(
                f"{name} was given, and an argument requires grad; a call with {name} has no "
                f"backward pass, so leave out `{name}` or use torch.no_grad()"
            )
        statistics = _ops.below_autograd(self.into, (out, workspace, *arguments))
        torch.autograd.graph.increment_version(out if workspace is None else (out, workspace))
        return statistics

    def differentiate(self, *arguments: Any) -> Any:
        self._refuse_tangents(arguments)
        if torch.is_grad_enabled():
            return _Gradients.apply(self, *arguments)  # type: ignore[no-untyped-call]
        return _ops.below_autograd(self.backward, arguments)

    def _needs_gradient(self, arguments: tuple[Any, ...], out: Tensor | None = None) -> bool:
        """Whether autograd must record the call. Raises if it asks for a derivative we lack."""
        if forward_ad._current_level >= 0:
            self._refuse_tangents((out, *arguments))
        if not torch.is_grad_enabled() or not torch._C._any_requires_grad(out, *arguments):
            return False
        call = self.call_type(*arguments)
        if getattr(call, "as_flash_mla", False):
            _refuse("an argument requires grad, but compat.flash_mla is forward only")
        if call[self._inputs[1]].element_size() == 1:
            _refuse(f"an argument requires grad, but {self.subject} is forward only in FP8")
        if (table := getattr(call, "rotary_table", None)) is not None and table.requires_grad:
            _refuse(f"rotary_table requires grad, but {self.subject} has no gradient for it")
        if _are_functorch_transforms_active():
            raise NotImplementedError(
                f"{self.subject} does not support torch.func's grad, vjp and jacrev; use "
                "torch.autograd.grad"
            )
        return True

    def _refuse_tangents(self, arguments: tuple[Any, ...]) -> None:
        for x in arguments if forward_ad._current_level >= 0 else ():
            if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
                raise NotImplementedError(
                    f"{self.subject} does not support forward-mode differentiation (jvp); use "
                    "reverse mode"
                )

    def _fake_gradients(
        self, d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
    ) -> tuple[Tensor, ...]:
        dtypes = (out.dtype, out.dtype, out.dtype, torch.float32)
        return tuple(
            lse.new_empty(0) if (x := arguments[at]) is None else x.new_empty(x.shape, dtype=dtype)
            for at, dtype in zip(self._inputs, dtypes, strict=True)
        )


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(f"{reason}; use torch.no_grad(), or detach it")


class _Attention(torch.autograd.Function):
    """Takes the inputs that have gradients, and then the operators and the whole call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.operators, call = inputs[-2], inputs[-1]._replace(return_lse=True)
        tensors = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}
        ctx.names, ctx.call = list(tensors), call._replace(**dict.fromkeys(tensors))
        out, lse, *others = _ops.below_autograd(ctx.operators.allocating, call)
        ctx.save_for_backward(out, lse, *tensors.values())
        ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        return out, lse, *others

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, d_lse = output_gradients[:2]
        wanted = ctx.needs_input_grad
        if d_out is None and d_lse is None:
            return (None,) * len(wanted)
        out, lse, *tensors = ctx.saved_tensors
        if d_out is None:
            d_out = out.new_zeros(out.shape[-1]).expand_as(out)
        call = ctx.call._replace(
            **dict(zip(ctx.names, tensors, strict=True)),
            deterministic=ctx.call.deterministic or torch.are_deterministic_algorithms_enabled(),
        )
        run = ctx.operators.backward if is_traced() else ctx.operators.differentiate
        try:
            gradients = run(d_out, d_lse, out, lse, *call)
        except (RuntimeError, ValueError) as error:
            _ops.raise_if_refused(error)
            raise
        kept = (x if needed else None for x, needed in zip(gradients, wanted, strict=False))
        return *kept, None, None


class _Gradients(torch.autograd.Function):
    """Keeps the gradients in the graph, so that a second derivative raises and is never lost."""

    @staticmethod
    def forward(ctx: Any, operators: Operators, *arguments: object) -> Any:
        ctx.subject = operators.subject
        return operators.differentiate(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.subject} does not support double backward: its gradients cannot be "
            "differentiated again"
        )
