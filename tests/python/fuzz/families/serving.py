"""`attention` and `mla.decode` over caches: pages, FP8, drafts, splits and schedules."""

import torch

import attentile
from attentile import mla
from fp8_inputs import assert_right
from fuzz import problems
from fuzz.calls import Fault, call, unwritten
from fuzz.placement import Layout
from fuzz.sequences import draw_lengths, draw_side, paged_side, side_of, spoil_lengths, spoil_page
from paging import FP8, draft_tree, schedule_for

_CACHES = dict.fromkeys(("k", "v", "cache"), Layout.ALIGNED_ROWS)
# With one of these, a kernel may never look at a given page.
_HIDING = {"window", "chunk", "align", "q_offset", "k_offset", "mask", "key_mask", "key_bias"}


def attention(scheduled, **arguments):
    if scheduled:
        arguments["schedule"] = schedule_for(*(arguments[name] for name in "qkv"), arguments)
    return attentile.attention(**arguments)


def mla_decode(scheduled, **arguments):
    if scheduled:
        q, cache, value_dim = (arguments[name] for name in ("q", "cache", "value_dim"))
        k = cache if cache.dim() == 4 else cache[:, :, None]
        arguments["schedule"] = schedule_for(q, k, k[..., :value_dim], arguments)
    return mla.decode(**arguments)


def _draw_batch(case, width, heads=None):
    """Returns the Shape, both Sides, and the function that pages the cache, if it is paged."""
    # On Hopper, a batch of over 32 sequences is scheduled by a launch of its own.
    batch = case.randint(33, 40) if case.chance(0.06) else None
    most_queries = case.pick(1, 4, 16, 16, 200)
    shape = problems.draw_shape(
        case, width, most_queries=most_queries, batch=batch, least=1, heads=heads
    )
    queries = draw_side(case, "q", shape.batch, shape.queries, packed=case.chance(0.35))
    used = draw_lengths(case, shape.batch, shape.keys)
    if case.chance(0.8):
        keys, move_to_pages = paged_side(case, used)
    else:
        keys, move_to_pages = side_of(case, "k", used, packed=False, room=shape.keys + 3), None
    return shape, queries, keys, move_to_pages


def _draw_serving_options(case, shape, queries):
    options = case.some(0.25, num_splits=case.pick(1, 2, 5, 256), batch_invariant=True)
    if shape.queries <= 40 and case.chance(0.2):
        tokens = max(queries.owned) + case.pick(0, 3)
        options["tree_mask"] = draft_tree(tokens, *case.pick((), (shape.batch,)))
    return options | queries.options


def _spoil(case, given, queries, keys, pool):
    if min(queries.used) == 0 or not case.chance(0.25):
        return {}, {}, None
    sequence = case.randrange(len(keys.used))
    if "page_table" not in given or keys.used[sequence] == 0 or case.chance(0.5):
        return spoil_lengths(case, case.pick(queries, keys))
    table, lost = spoil_page(case, given["page_table"], sequence, keys.used[sequence], pool)
    is_present = ~keys.dead
    is_present[sequence, lost] = False
    fault = Fault("page_table names", must_be_reported=not _HIDING & given.keys())
    return {"page_table": table}, {"key_mask": is_present}, fault


def _check(case, function, workspace_bytes, given, sound, fault, out_dtype):
    q, v = sound["q"], sound["v"]
    given = given | {"scheduled": case.chance(0.3), "return_lse": case.chance(0.6)}
    if case.chance(0.6):
        given["out"] = unwritten(*q.shape[:-1], v.shape[-1], dtype=out_dtype)
    elif out_dtype != q.dtype or out_dtype == FP8:
        given["out_dtype"] = out_dtype
    # Only assert_accurate can do without the LSE.
    given["return_lse"] |= FP8 in (q.dtype, out_dtype)
    results = call(
        case, function, given, layouts=_CACHES, written=["out"], fault=fault,
        workspace_bytes=lambda scheduled, **arguments: workspace_bytes(**arguments),
    )  # fmt: skip
    if results:
        out, lse = [*results.values, None][:2]
        assert out.dtype == out_dtype, f"out is {out.dtype}"
        assert_right(out, lse, **sound)


def fuzz_attention(case):
    dtype, is_fp8 = case.dtype(), case.chance(0.3)
    sizes = problems.draw_head_sizes(case, multiple=16 if is_fp8 else 8)
    sizes = case.pick((512, 512), (576, 512)) if case.chance(0.05) else sizes
    shape, queries, keys, move_to_pages = _draw_batch(case, max(sizes))
    options = case.some(0.7, causal=True)
    if case.chance(0.5):
        options = problems.draw_band(case, shape.keys) | keys.options
        options |= problems.draw_scores(case, shape, queries, keys, dtype)
    options |= _draw_serving_options(case, shape, queries) | {"seqlens_k": case.integers(keys.used)}
    given = problems.draw_tensors(shape, sizes, queries, keys, dtype, FP8 if is_fp8 else None)
    if move_to_pages:
        given["k"], given["v"], pages = move_to_pages(given["k"], given["v"])
        options |= pages
    if is_fp8:
        options |= {name: problems.draw_scale(case, shape) for name in ("k_scale", "v_scale")}
    if is_fp8 and move_to_pages and dtype != torch.float32 and case.chance(0.3):
        given |= {"q": given["q"].to(FP8), "q_scale": problems.draw_scale(case, shape)}
    if case.chance(0.08):
        dtype, options["out_scale"] = FP8, problems.draw_scale(case, shape) / 100
    given |= options
    bad, sound, fault = _spoil(case, given, queries, keys, given["k"])
    _check(case, attention, attentile.workspace_bytes, given | bad, given | sound, fault, dtype)


def fuzz_mla(case):
    dtype, is_fp8 = case.dtype(), case.chance(0.3)
    width, value_dim = case.pick((576, 512), (576, 512), (576, 512), (512, 512), (288, 256))
    heads = case.pick((1, 1), (8, 1), (16, 1), (16, 1), (24, 1), (64, 1), (128, 1), (12, 2))
    shape, queries, keys, move_to_pages = _draw_batch(case, width // 2, heads)
    q = queries.random(shape.heads, width, dtype=dtype)
    k = keys.random(shape.k_heads, width, dtype=FP8 if is_fp8 else dtype)
    options = {"q": q, "causal": case.chance(0.8), "seqlens_k": case.integers(keys.used)}
    options |= _draw_serving_options(case, shape, queries) | problems.draw_sinks(case, shape.heads)
    options |= case.some(0.3, scale=0.07, sm_margin=case.sm_margin())
    if move_to_pages:
        k, pages = move_to_pages(k)
        options |= pages
    bad, sound, fault = _spoil(case, options, queries, keys, k)
    if "max_seqlen_k" in bad:
        bad, sound, fault = {}, {}, None
    scale = problems.draw_scale(case, shape) if is_fp8 else None
    cache = k[:, :, 0] if shape.k_heads == 1 and case.chance(0.5) else k
    given = options | bad | {"cache": cache, "cache_scale": scale, "value_dim": value_dim}
    sound = options | sound | {"k": k, "v": k[..., :value_dim], "k_scale": scale, "v_scale": scale}
    _check(case, mla_decode, mla.workspace_bytes, given, sound, fault, dtype)
