"""The gradients of sparse attention and of DeepSeek-V4's, from those of their dense forms."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attentile._reference.accuracy import _check_form, _check_gradient
from attentile._reference.backward import Problem, differentiate
from attentile._reference.blocks import Options

_CACHES = ("cache", "kv", "compressed")


def assert_listed_gradients_accurate(
    written_out: Callable[..., dict[str, Any]],
    grads: Mapping[str, Tensor],
    d_out: Tensor | None,
    d_lse: Tensor | None = None,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    checked_pages: Tensor | None = None,
    **call: Any,
) -> None:
    """Holds `grads`, by input name, to the rule of `assert_gradients_accurate`.

    `written_out` turns the rest of the call into a dense batch with a sequence for each token. A
    slot's gradient is the sum of those of its copies there, as a key and as a value. With
    `checked_pages`, the rest of a cache's first axis is left out.
    """
    q = call["q"]
    caches = {
        name: call[name].detach().double().requires_grad_() for name in _CACHES if name in call
    }
    with torch.enable_grad():
        dense = written_out(**call | caches)
    k, v = dense["k"], dense["v"]
    problem = Problem(
        None if d_out is None else d_out.flatten(0, -3)[:, None],
        None if d_lse is None else d_lse.mT.flatten(0, -2)[..., None],
        dense["q"], k, v, Options(key_mask=dense["key_mask"], scale=scale, sinks=sinks),
    )  # fmt: skip

    def by_input(sums: dict[str, Tensor], *, absolute: bool = False) -> dict[str, Tensor]:
        copies, terms = [k, v], [sums["k"], sums["v"]]
        if absolute:  # A rotation's signs must not let these cancel.
            padding = (0, k.shape[-1] - v.shape[-1])
            copies, terms = [k], [sums["k"] + torch.nn.functional.pad(sums["v"], padding)]
        slots = {name: torch.zeros_like(cache) for name, cache in caches.items()}
        if k.requires_grad:
            leaves = list(caches.values())
            totals = torch.autograd.grad(
                copies, leaves, terms, retain_graph=True, materialize_grads=True
            )
            slots = dict(zip(caches, totals, strict=True))
        return sums | slots | {"q": sums["q"].view(q.shape)}

    signed, absolute = differentiate(problem, problem.inputs(), torch.float64)
    exact, absolute_sums = by_input(signed), by_input(absolute, absolute=True)
    plain = functools.cache(lambda: by_input(differentiate(problem, problem.inputs(), q.dtype)[0]))
    inputs: dict[str, Any] = call | {"sinks": sinks}

    def plain_error(name: str) -> float:
        errors = (plain()[name].to(inputs[name].dtype) - exact[name]).abs()
        return float(errors.nan_to_num(nan=0, posinf=0).max())

    for name, gradient in grads.items():
        _check_form(f"d_{name}", gradient, inputs[name].shape, inputs[name].dtype)
        at = checked_pages if name in caches and checked_pages is not None else slice(None)
        if gradient.numel() > 0:
            found, sums = gradient.detach()[at], absolute_sums[name][at]
            _check_gradient(name, found, exact[name][at], sums, q.dtype, plain_error)
