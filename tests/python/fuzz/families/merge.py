"""`merge_states`, with empty parts that hold NaN."""

import math

import torch

import attentile
from fuzz.calls import call, unwritten
from harness import coin, randn
from test_merge import DTYPES, assert_close, reference, states


def _exact(outs, lses, is_empty):
    has_parts = ~is_empty.all(0)
    lses = lses.masked_fill(is_empty, -math.inf).masked_fill(~has_parts, 0)
    out, lse = reference(outs.masked_fill(is_empty[..., None], 0), lses)
    return out, lse.masked_fill(~has_parts, -math.inf)


def fuzz(case):
    trains, dtype = case.chance(0.4), case.choice(DTYPES)
    rows = [case.pick(0, 1, 2, 2, 3, 3, 5, 7, 7) for _ in range(case.randint(0, 4))]
    # The gradients' tolerance is for short rows.
    width = case.count(16 if trains else 600, 1)
    outs, lses = states(case.pick(1, 2, 2, 3, 5, 17), rows, width, dtype)
    is_empty = coin(*lses.shape, heads=case.pick(0, 0.3))
    outs[is_empty], lses[is_empty] = math.nan, case.pick(-math.inf, math.inf)
    given = {"outs": outs, "lses": lses}
    out_dtype = dtype if trains else case.choice(DTYPES)
    if not trains:
        given |= case.pick(
            {"out_dtype": out_dtype}, {"out": unwritten(*rows, width, dtype=out_dtype)}
        )
    upstream = [(randn(*rows, width) / 4).to(dtype), randn(*rows)] if trains else []
    wanted = ["outs", "lses"] if trains else []
    results = call(
        case, attentile.merge_states, given, written=["out"], wanted=wanted, upstream=upstream
    )
    assert results.values[0].dtype == out_dtype, f"out is {results.values[0].dtype}"
    leaves = [x.double().requires_grad_(trains) for x in (outs, lses)]
    exact = _exact(*leaves, is_empty)
    if trains:
        exact += torch.autograd.grad(exact, leaves, [x.double() for x in upstream])
    for pair in zip([*results.values, *results.gradients.values()], exact, strict=True):
        assert_close(*pair)
