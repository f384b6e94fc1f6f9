"""`mla.sparse_attention` in both passes."""

import math

import torch

from attentile import mla
from attentile._reference import sparse as reference
from attentile._reference.sparse_backward import assert_listed_gradients_accurate
from fuzz.calls import call, unwritten
from fuzz.lists import draw_list_lengths, draw_lists, unnamed
from fuzz.placement import Layout
from fuzz.problems import draw_sinks
from gradients import random_d_lse
from harness import randn
from sparse_inputs import FORMATS, stored


def draw_format(case):
    """A name from FORMATS, and the queries' dtype."""
    dtype = case.dtype()
    if case.chance(0.3):
        return "fp8", torch.bfloat16
    return next(name for name, other in FORMATS.items() if other == dtype), dtype


def draw_heads(case):
    return case.pick(1, 3, 8, 8, 16, 16, 20, 32, 33, 64, 70, 128)


def run_listed(case, function, workspace_bytes, given, caches, *, trains, fault=None):
    """Returns the Results, and the gradients that went in. `caches` gives their Layouts."""
    q, wanted, upstream = given["q"], [], ()
    given = given | {"return_lse": True}
    given |= case.some(0.25, num_splits=case.pick(1, 3), sm_margin=case.sm_margin())
    if trains:
        wanted = [name for name in ("q", *caches, "sinks") if name in given]
        upstream = randn(*q.shape[:-1], 512, dtype=q.dtype), case.pick(None, random_d_lse(q))
        given |= case.some(0.5, deterministic=True)
    elif case.chance(0.7):
        given["out"] = unwritten(*q.shape[:-1], 512, dtype=q.dtype)
    results = call(
        case, function, given, layouts=caches, written=["out"], workspace_bytes=workspace_bytes,
        wanted=wanted, upstream=upstream, fault=fault,
    )  # fmt: skip
    return results, upstream


def fuzz(case):
    (form, dtype), heads = draw_format(case), draw_heads(case)
    width = 576 if form == "fp8" else case.pick(512, 576)
    trains = form != "fp8" and case.chance(0.45)
    budget = case.budget(150 if trains else 500)
    tokens = case.count(min(12, budget // heads), 1)
    tokens = case.pick((tokens,), (1, tokens), (2, -(-tokens // 2)))
    entries = case.count(budget // math.prod(tokens), 1)
    pool = case.pick((case.count(150, 1),), (case.randint(1, 9), case.pick(1, 3, 16)))
    slots = math.prod(pool)
    lists = draw_lists(case, (*tokens, entries), slots)
    lengths = draw_list_lengths(case, tokens, entries) if case.chance(0.4) else None
    keys = randn(slots, width)
    keys[unnamed(lists, lengths, slots)] = math.nan
    given = {
        "q": randn(*tokens, heads, width, dtype=dtype),
        "cache": stored(keys.view(*pool, width), form),
        "indices": lists,
        "lengths": lengths,
    }
    given |= draw_sinks(case, heads) | case.some(0.3, scale=0.07)
    caches = {"cache": Layout.ALIGNED_ROWS}
    results, upstream = run_listed(
        case, mla.sparse_attention, mla.sparse_workspace_bytes, given, caches, trains=trains
    )
    reference.assert_sparse_accurate(results.values[0], lse=results.values[1], **given)
    if trains:
        assert_listed_gradients_accurate(
            reference.written_out, results.gradients, *upstream, **given
        )
