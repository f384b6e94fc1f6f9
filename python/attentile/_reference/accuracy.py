"""How close a kernel's results must come to the reference's."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._reference.backward import Problem, differentiate
from attentile._reference.blocks import Options
from attentile._reference.forward import Result, attend

_FP32_RELATIVE_ERROR = 1e-5


def _worst(errors: Tensor) -> tuple[int, ...]:
    """The index of a NaN if there is one, else of the largest entry."""
    flat = errors.nan_to_num(nan=math.inf, posinf=math.inf).argmax().cpu()
    return tuple(int(i) for i in torch.unravel_index(flat, errors.shape))


def _rounding_allowance(dtype: torch.dtype, absolute_sum: Tensor) -> Tensor:
    if dtype == torch.float32:
        return _FP32_RELATIVE_ERROR * absolute_sum
    info = torch.finfo(dtype)
    binade = absolute_sum.clamp(min=info.smallest_normal).log2().floor().exp2()
    return (2 * info.eps * binade).masked_fill(absolute_sum == 0, 0)


def _check_form(name: str, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if x.shape != shape or x.dtype != dtype:
        raise AssertionError(f"{name} is {x.dtype} {list(x.shape)}, not {dtype} {list(shape)}")


def _check_lse(lse: Tensor, exact: Result) -> None:
    expected, tolerance = exact.lse.mT, exact.lse_tolerance.mT
    errors = (lse.double() - expected).abs().masked_fill(lse == expected, 0)
    if not (errors <= tolerance).all():
        at = _worst(errors - tolerance)
        raise AssertionError(
            f"lse{list(at)} is {lse[at].item():.9g}, not {expected[at].item():.9g}: the error "
            f"{errors[at].item():.3g} exceeds {tolerance[at].item():.3g}"
        )


def assert_accurate(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, *, lse: Tensor | None = None, **options: Any
) -> None:
    """Raises AssertionError unless `out`, and `lse` if given, are attention's for these inputs.

    The output's largest error against FP64 may be twice that of plain attention computed in the
    input type, plus two ulps of that type (for FP32, 1e-5) at the largest sum of absolute terms.
    Each LSE may be off by what FP32 arithmetic does to the terms of its row's logits. A row
    without visible keys must be exactly zero, and NaN never passes.
    """
    settings = Options(**options)
    exact = attend(q, k, v, settings, torch.float64)
    _check_form("out", out, exact.out.shape, q.dtype)
    if lse is not None:
        _check_form("lse", lse, exact.lse.mT.shape, torch.float32)
    if out.numel() == 0:
        return
    if exact.out.isnan().any():
        raise AssertionError("the reference holds NaN, so the inputs have no defined result")

    out = out.detach()
    errors = (out.double() - exact.out).abs()
    error = errors.max().item()
    limit = _rounding_allowance(q.dtype, exact.absolute_sum.max()).item()
    if error > limit:  # otherwise the plain version's error, which only adds, is not needed
        plain_errors = (attend(q, k, v, settings, q.dtype).out - exact.out).abs()
        limit += 2 * plain_errors.nan_to_num(nan=0, posinf=0).max().item()
    if not error <= limit:
        at = _worst(errors)
        raise AssertionError(
            f"out{list(at)} is {out[at].item():.6g}, not {exact.out[at].item():.6g}: the error "
            f"{error:.3g} exceeds {limit:.3g}, as {int((~(errors <= limit)).sum())} of "
            f"{errors.numel()} elements do"
        )
    stray = errors * exact.lse.isneginf()[..., None]
    if stray.any():
        at = _worst(stray)
        raise AssertionError(f"out{list(at)} is {out[at].item():.6g}; a row without keys must be 0")
    if lse is not None:
        _check_lse(lse.detach(), exact)


def _check_gradient(
    name: str,
    gradient: Tensor,
    exact: Tensor,
    absolute_sum: Tensor,
    dtype: torch.dtype,
    plain_error: Callable[[str], float],
) -> None:
    if exact.isnan().any():
        raise AssertionError("the reference holds NaN, so the inputs have no defined result")
    errors = (gradient.double() - exact).abs()
    is_rows = name not in ("sinks", "key_bias", "mask")
    # A maximum over all tokens would let the first rows of a causal problem excuse all the others.
    largest_sum = absolute_sum.amax(-1, keepdim=True) if is_rows else absolute_sum
    limits = _rounding_allowance(dtype, largest_sum).expand_as(errors)
    if not (errors <= limits).all():  # otherwise the plain version's error is not needed
        limits = limits + 3 * plain_error(name)
    if not (errors <= limits).all():
        at = _worst(errors - limits)
        raise AssertionError(
            f"d_{name}{list(at)} is {gradient[at].item():.6g}, not {exact[at].item():.6g}: the "
            f"error {errors[at].item():.3g} exceeds {limits[at].item():.3g}, as "
            f"{int((~(errors <= limits)).sum())} of {errors.numel()} elements do"
        )
    stray = errors * (absolute_sum == 0)
    if stray.any():
        at = _worst(stray)
        raise AssertionError(
            f"d_{name}{list(at)} is {gradient[at].item():.6g}; what takes no part must get 0"
        )


def assert_gradients_accurate(
    grads: Mapping[str, Tensor],
    d_out: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    d_lse: Tensor | None = None,
    **options: Any,
) -> None:
    """Raises AssertionError unless `grads`, by input name, are attention's gradients.

    An element's error against FP64 may be three times the largest of plain attention computed in
    the input type, plus two ulps of that type (for FP32, 1e-5) at its sum of absolute terms; for q,
    k and v, at the largest such sum among the token's channels. What takes no part must be
    exactly zero, and NaN never passes.
    """
    problem = Problem(d_out, d_lse, q, k, v, Options(**options))
    inputs = problem.inputs()
    for name, gradient in grads.items():
        _check_form(f"d_{name}", gradient, inputs[name].shape, inputs[name].dtype)
    exact, absolute_sums = differentiate(problem, grads, torch.float64)
    plain = functools.cache(lambda: differentiate(problem, grads, q.dtype)[0])

    def plain_error(name: str) -> float:
        errors = (plain()[name].to(inputs[name].dtype) - exact[name]).abs()
        return float(errors.nan_to_num(nan=0, posinf=0).max())

    for name, gradient in grads.items():
        if gradient.numel() > 0:
            sums = absolute_sums[name]
            _check_gradient(name, gradient.detach(), exact[name], sums, q.dtype, plain_error)
