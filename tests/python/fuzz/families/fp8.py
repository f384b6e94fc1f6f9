"""8-bit products: `fp8_attention`, and `attention` on inputs that are FP8 already.

Their tolerances are statistical, so these problems are not as small as the others.
"""

import torch

import attentile
from attentile._reference.fp8_accuracy import assert_follows_model, assert_near_exact
from fp8_inputs import assert_right
from fuzz import problems
from fuzz.calls import call, unwritten
from fuzz.families.dense import PATTERNS, draw_custom_mask, with_block_mask
from fuzz.placement import Layout
from fuzz.sequences import draw_side, spoil_lengths, whole_side
from harness import BACKEND
from paging import FP8


def fp8_attention(**arguments):
    return attentile.fp8_attention(**with_block_mask(**arguments), return_lse=True)


def _draw_sides(case, width, least):
    shape = problems.draw_shape(case, width, batch=case.pick(1, 2, 3), least=48)
    packing = case.pick("", "", "qk", "q", "k")
    queries = draw_side(case, "q", shape.batch, shape.queries, packed="q" in packing, least=least)
    keys = draw_side(case, "k", shape.batch, shape.keys, packed="k" in packing, least=least)
    return shape, queries, keys


def _check_custom_mask(case):
    """The model has no such masks, so the default method is held to exact attention."""
    dtype, size = case.dtype(), case.pick(64, 64, 128, 128, 256)
    shape = problems.draw_shape(case, size, batch=case.pick(1, 2), least=64)
    queries = whole_side("q", shape.batch, shape.queries)
    keys = whole_side("k", shape.batch, shape.keys)
    given = problems.draw_tensors(shape, (size, size), queries, keys, dtype)
    given |= case.some(0.3, causal=True)
    custom, visible = draw_custom_mask(case, shape, given["q"], given["k"])
    custom["out"] = unwritten(*given["q"].shape, dtype=dtype)
    results = call(case, fp8_attention, given | custom, layouts=PATTERNS, written=["out"])
    assert_near_exact(results.values, **given, mask=visible)


def fuzz_quantising(case):
    if case.chance(0.15):
        return _check_custom_mask(case)
    dtype, sizes = case.dtype(), problems.draw_head_sizes(case, least=48)
    shape, queries, keys = _draw_sides(case, max(sizes), least=0)
    options = problems.draw_band(case, shape.keys) | queries.options | keys.options
    options |= problems.draw_sinks(case, shape.heads) | case.some(0.2, scale=0.05)
    options |= problems.draw_key_options(case, keys) if case.chance(0.4) else {}
    options |= case.some(
        0.25, qk_dtype=FP8, smooth_v=False, bit_exp=True, lazy_rescale=True, diagonal_first=True
    )
    options |= case.some(0.2 * (max(sizes) <= 128), repair_tau=0.0)
    given = problems.draw_tensors(shape, sizes, queries, keys, dtype) | options
    bad, sound, fault = {}, {}, None
    if min(queries.used) > 0 and case.chance(0.15):
        bad, sound, fault = spoil_lengths(case, case.pick(queries, keys))
    out = case.some(0.7, out=unwritten(*given["q"].shape[:-1], sizes[1], dtype=dtype))
    if results := call(case, fp8_attention, given | bad | out, written=["out"], fault=fault):
        assert_follows_model(results.values, backend=BACKEND.name, **given | sound)
    return None


def fuzz_quantised(case):
    sizes = problems.draw_head_sizes(case, multiple=16, least=48)
    shape, queries, keys = _draw_sides(case, max(sizes), least=32)
    options = queries.options | keys.options | problems.draw_sinks(case, shape.heads)
    options |= case.some(0.4, causal=True, window=(case.count(shape.keys, 16), None))
    options |= {f"{name}_scale": problems.draw_scale(case, shape) for name in "qkv"}
    out_dtype = case.pick(torch.bfloat16, torch.float16, FP8)
    if out_dtype == FP8:
        options["out_scale"] = problems.draw_scale(case, shape) / 100
    given = problems.draw_tensors(shape, sizes, queries, keys, FP8) | options
    out = unwritten(*given["q"].shape[:-1], sizes[1], dtype=out_dtype)
    results = call(
        case, attentile.attention, given | {"out": out, "return_lse": True}, written=["out"],
        layouts=dict.fromkeys("kv", Layout.ALIGNED_ROWS), workspace_bytes=attentile.workspace_bytes,
    )  # fmt: skip
    assert_right(*results.values, **given)
