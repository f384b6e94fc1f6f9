"""The forward-only variants of attention, whose operators take a few arguments ahead of a `Call`.

Each parameter of an operator costs every call some time, so plain attention is spared these.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attentile import _autograd, _ops
from attentile._library import ops
from attentile._ops import Call


class Scaling(NamedTuple):
    """What `attention` takes for an FP8 q, and for an output of another dtype than the default."""

    q_scale: Tensor | None = None
    out_scale: Tensor | None = None
    q_scale_value: float | None = None  # a scale that was given as a number
    out_scale_value: float | None = None
    out_dtype: torch.dtype | None = None

    def is_idle(self, call: Call, out: Tensor | None) -> bool:
        """Whether it only says what would happen anyway, so that the call may have gradients."""
        scales = (self.q_scale, self.out_scale, self.q_scale_value, self.out_scale_value)
        usual = call.default_out_dtype() if out is None else out.dtype
        return all(x is None for x in scales) and self.out_dtype == usual

    def new_out(self, call: Call) -> Tensor:
        return call.new_out(self.out_dtype)


class Method(NamedTuple):
    """How `fp8_attention` quantises and weighs."""

    int8_qk: bool
    smooth_v: bool
    bit_exp: bool
    lazy_rescale: bool
    diagonal_first: bool
    repair_tau: float

    def new_out(self, call: Call) -> Tensor:
        return call.new_out()


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")


class Variant:
    """A variant's operators. Making one registers their fake and autograd kernels."""

    def __init__(self, name: str, own_type: type[Scaling | Method], subject: str) -> None:
        self.allocating = getattr(ops, name).default
        self.into = getattr(ops, f"{name}_into").default
        self._explain = getattr(ops, f"explain_{name}").default
        self._own_type = own_type
        self._subject = subject
        torch.library.register_fake(self.allocating, self._fake_allocating)
        torch.library.register_fake(self.into, self._fake_into)
        _kernels.impl(name, self._checked_allocating)
        _kernels.impl(f"{name}_into", self._checked_into)

    def run(
        self, own: Scaling | Method, call: Call, out: Tensor | None, workspace: Tensor | None
    ) -> Any:
        """Returns what `attention` does."""
        # An eager call enters the autograd kernels directly, as one of plain attention does.
        is_traced = _autograd.is_traced()
        try:
            if out is None and workspace is None:
                allocating: Callable[..., Any] = (
                    self.allocating if is_traced else self._checked_allocating
                )
                out, lse = allocating(*own, *call)
            else:
                out = own.new_out(call) if out is None else out
                into: Callable[..., Any] = self.into if is_traced else self._checked_into
                lse = into(out, workspace, *own, *call)
        except (RuntimeError, ValueError) as error:
            _ops.raise_if_refused(error)
            raise
        return (out, lse) if call.return_lse else out

    def plan(
        self, own: Scaling | Method, call: Call, out: Tensor | None, workspace: Tensor | None
    ) -> tuple[str, int]:
        """The description of the call's plan, and the size of its workspace."""
        try:
            return self._explain(out, workspace, *own, *call)  # type: ignore[no-any-return]
        except (RuntimeError, ValueError) as error:
            _ops.raise_if_refused(error)
            raise

    def refuse_derivatives(self, *arguments: object) -> None:
        records, has_tangents = torch.is_grad_enabled(), forward_ad._current_level >= 0
        if not (records or has_tangents):
            return
        for x in arguments:
            if x is None or not isinstance(x, Tensor):
                continue
            if records and x.requires_grad:
                raise NotImplementedError(
                    f"an input requires grad, but {self._subject} is forward only; use "
                    "torch.no_grad(), or detach the inputs"
                )
            if has_tangents and forward_ad.unpack_dual(x).tangent is not None:
                raise NotImplementedError(
                    f"an input has a tangent, but {self._subject} is forward only, and has no "
                    "derivative in either mode"
                )

    def _checked_allocating(self, *arguments: object) -> Any:
        self.refuse_derivatives(*arguments)
        return _ops.below_autograd(self.allocating, arguments)

    def _checked_into(self, out: Tensor, *arguments: object) -> Any:
        self.refuse_derivatives(out, *arguments)
        lse = _ops.below_autograd(self.into, (out, *arguments))
        torch.autograd.graph.increment_version(out)
        return lse

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Scaling | Method, Call]:
        count = len(self._own_type._fields)
        return self._own_type(*arguments[:count]), Call(*arguments[count:])

    def _fake_allocating(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        own, call = self._split(arguments)
        return own.new_out(call), _ops.fake_lse(call)

    def _fake_into(self, out: Tensor, workspace: Tensor | None, *arguments: Any) -> Tensor:
        return _ops.fake_lse(self._split(arguments)[1])


SCALED_ATTENTION = Variant("scaled_attention", Scaling, "attention with an FP8 q or output")
FP8_ATTENTION = Variant("fp8_attention", Method, "fp8_attention")
