"""`append_kv`, held to every byte of its caches."""

import torch

import attentile
from fuzz.calls import Fault, call
from fuzz.placement import Layout
from fuzz.problems import Shape, draw_scale
from fuzz.sequences import draw_lengths
from paging import FP8
from test_append import Append


def _spoil(case, append, room):
    """Returns the bad options, the Fault, and which (sequence, key) are left out for it."""
    options, kind = append.options, case.pick("length", "page", "position")
    bad = case.choice([b for b, rows in enumerate(append.rows) if rows])
    added, cached = len(append.rows[bad]), append.cached[bad]
    if kind == "page" and append.page_size:
        entry = (cached + case.randrange(added)) // append.page_size
        page = case.outside(len(append.caches[0].tensor), int(options["page_table"][bad, entry]))
        return (
            {"page_table": case.spoiled(options["page_table"], (bad, entry), page)},
            Fault("page_table names"),
            lambda b, key: (b, key // append.page_size) == (bad, entry),
        )
    name, end, message = "seqlens_k", room, "seqlens_k|room"
    if kind == "position" and "rotary_positions" in options:
        name, end, message = "rotary_positions", len(options["rotary_cos"]), "rotary"
    spoiled = case.spoiled(options[name], bad, case.outside(end - added + 1, cached))
    return {name: spoiled}, Fault(message), lambda b, key: b == bad


def fuzz(case):
    batch, heads, is_fp8 = case.randint(1, 4), case.pick(1, 2, 3), case.chance(0.4)
    sizes = case.pick((64, 64), (128, 128), (192, 128), (576,), (16 * case.randint(1, 9), 32))
    page_size, most = case.pick(None, 1, 3, 16), case.count(12, 1)
    room = -(-(most + case.count(20)) // (page_size or 1)) * (page_size or 1)
    cached = [case.pick(room - most, case.randint(0, room - most)) for _ in range(batch)]
    added = draw_lengths(case, batch, most) if case.chance(0.5) else most
    append = Append(
        cached, added, room, heads, sizes, page_size, case.dtype(), FP8 if is_fp8 else None
    )
    for name in ("k_scale", "v_scale")[: len(sizes) * is_fp8]:
        append.options[name] = draw_scale(case, Shape(batch, heads, heads, most, room)) / 100
    if case.chance(0.5):
        pairs = case.pick(sizes[0] // 2, 8, case.randint(1, sizes[0] // 2))
        append.add_rotary(pairs, room + 5, case.pick(torch.float32, append.new[0].dtype))
        positions = case.integers([case.randint(0, room + 5 - most) for _ in range(batch)])
        append.options |= case.some(0.5, rotary_interleaved=True, rotary_positions=positions)
    bad, fault, left_out = {}, None, lambda b, key: False
    if case.chance(0.3):
        bad, fault, left_out = _spoil(case, append, room)
    caches = dict(zip(("k_cache", "v_cache"), [c.tensor for c in append.caches], strict=False))
    given = {"v_cache": None, "v": None} | caches | dict(zip("kv", append.new, strict=False))
    layouts = dict.fromkeys(caches, Layout.ALIGNED_ROWS)
    given |= append.options | bad
    if call(case, attentile.append_kv, given, layouts=layouts, written=caches, fault=fault):
        append.expect(left_out)
    for cache in append.caches:
        assert torch.equal(cache.buffer, cache.expected), "a cache holds other bytes than it should"
