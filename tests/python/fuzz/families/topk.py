"""`topk`, on scores full of ties and special values."""

import math

import torch

import attentile
from attentile._reference import indexer as reference
from fuzz.calls import call, unwritten
from fuzz.placement import Layout
from fuzz.ranges import draw_ranges, spoil_range
from harness import assert_same, coin, randn
from indexing import to_slots

_SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -3e38])


def _draw_scores(case, rows, columns):
    scores = case.pick(
        lambda: randn(rows, columns),
        lambda: randn(rows, columns).round(),
        lambda: torch.full((rows, columns), 2.5),
        lambda: 806736 + case.pick(-1.0, 1.0) * torch.arange(columns).repeat(rows, 1),
        lambda: 1 + 2**-23 * torch.randint(300, (rows, columns)),
    )()
    special = _SPECIAL[torch.randint(len(_SPECIAL), scores.shape)]
    scores = special.where(coin(rows, columns, heads=case.pick(0, 0, 0.01, 0.9)), scores)
    return scores.to(case.pick(torch.float32, torch.float32, torch.float32, torch.bfloat16))


def fuzz(case):
    rows = case.pick(1, 1, 2, 3, 6, 6, 17, 140)
    columns = case.count(case.budget(50_000) // rows, 1)
    k = case.pick(1, 512, 2048, 4096, *(case.count(min(columns, 4096), 1) for _ in range(4)))
    k = min(k, 40_000 // rows)
    given, fault = {"scores": _draw_scores(case, rows, columns), "k": k}, None
    ranges = [(0, columns)] * rows
    if case.chance(0.6):
        ranges = draw_ranges(case, rows, columns)
        bounds, fault = spoil_range(case, ranges, columns)
        given |= bounds
    pairs = zip(given["scores"], ranges, strict=True)
    expected = torch.stack([reference.topk(row[a : max(a, b)], k) for row, (a, b) in pairs])
    if case.chance(0.25):
        page_size = case.pick(1, 7, 64)
        table = torch.randint(10**6, (rows, -(-columns // page_size)), dtype=torch.int32)
        given |= {"page_table": case.integers(table), "page_size": page_size}
        starts = torch.tensor([start for start, _ in ranges], dtype=torch.int32)[:, None]
        expected = to_slots(expected.where(expected < 0, expected + starts), table, page_size)
    given |= case.some(0.7, out=unwritten(rows, k, dtype=torch.int32))
    layouts = {"out": Layout.ROWS}
    if results := call(case, attentile.topk, given, layouts=layouts, written=["out"], fault=fault):
        assert_same(results.values[0], expected)
