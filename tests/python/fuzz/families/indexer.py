"""`indexer.logits` and `indexer.select`, on whole numbers, so that results are exact."""

from dataclasses import dataclass

import torch

import indexing
from attentile import indexer
from fuzz.calls import Fault, call, unwritten
from fuzz.placement import Layout
from fuzz.ranges import draw_ranges, spoil_range
from fuzz.sequences import draw_lengths, spoil_page
from harness import assert_same


@dataclass
class _Problem(indexing.Case):
    lost: tuple[int, slice] | None = None  # a sequence, and its keys on a bad page

    def rows(self):
        for token, (start, row) in enumerate(super().rows()):
            if self.lost and token // len(self.ranges[0]) == self.lost[0]:
                row[self.lost[1]] = -torch.inf
            yield start, row


def _draw_unpaged(case, heads):
    tokens = case.count(20, 1)
    keys = case.count(case.budget(150_000) // (tokens * heads + 200), 1)
    ranges = draw_ranges(case, tokens, keys)
    problem = _Problem(**vars(indexing.unpaged(ranges, keys, heads)))
    bounds, fault = spoil_range(case, problem.ranges[0], keys)
    return problem, bounds, fault


def _draw_paged(case, heads):
    batch, tokens = case.randint(1, 4), case.pick(1, 1, 2, 3, 5, 9)
    longest = case.count(case.budget(150_000) // (batch * (tokens * heads + 200)), 1)
    used = draw_lengths(case, batch, longest)
    problem = _Problem(**vars(indexing.paged(used, tokens, heads, case.pick(8, 16, 24, 64, 64))))
    table, sequence = problem.options["page_table"], case.randrange(batch)
    if used[sequence] == 0 or case.chance(0.7):
        return problem, {}, None
    if case.chance(0.5):
        table, lost = spoil_page(case, table, sequence, used[sequence], problem.k)
        problem.lost = (sequence, lost)
        return problem, {"page_table": table}, Fault("page_table names")
    room = table.shape[1] * problem.k.shape[1]
    length = case.pick(-1, room + tokens, 2**31 - 1, 2**32 + used[sequence])
    problem.ranges[sequence] = [(0, 0)] * tokens
    bad = {"seqlens_k": case.spoiled(problem.options["seqlens_k"], sequence, length)}
    return problem, bad, Fault("range") if length > 0 else None


def fuzz(case):
    heads, is_paged = case.pick(1, 5, 16, 32, 32, 33, 64, 64), case.chance(0.5)
    problem, bad, fault = (_draw_paged if is_paged else _draw_unpaged)(case, heads)
    given = {"q": problem.q, "k": problem.k, "weights": problem.weights} | problem.options | bad
    layouts = {"out": Layout.ROWS, "k": Layout.PAGES if is_paged else Layout.ANY}
    columns = given["page_table"].shape[1] * problem.k.shape[1] if is_paged else len(problem.k)
    longest = max(end - start for ranges in problem.ranges for start, end in ranges)
    if case.chance(0.3):
        columns = given["max_seqlen_k"] = max(longest, 1) + case.pick(0, 9)
    if case.chance(0.4):
        function, workspace_bytes, given["fill"] = indexer.logits, None, case.chance(0.7)
        outside = -torch.inf if given["fill"] else 0.3
        from_start = "max_seqlen_k" in given
        expected = problem.expected_logits(columns, from_start=from_start, outside=outside)
        given["out"] = (
            None if given["fill"] and case.chance(0.3) else torch.full_like(expected, 0.3)
        )
    else:
        function, workspace_bytes = indexer.select, indexer.workspace_bytes
        topk = case.pick(1, 2048, 4096, *(case.count(min(longest, 4096), 1) for _ in range(6)))
        given |= {"topk": topk, "slots": case.chance(0.5)}
        expected = problem.expected_indices(topk, slots=given["slots"])
        if problem.lost:
            # A range of at most `topk` keys is listed without a look at them.
            fault = fault._replace(must_be_reported=given["slots"])
        if problem.lost and given["slots"]:
            sequence, lost = problem.lost
            keys = problem.expected_indices(topk)[sequence]
            expected[sequence].masked_fill_((keys >= lost.start) & (keys < lost.stop), -1)
        given |= case.some(0.7, out=unwritten(*expected.shape, dtype=torch.int32))
    if results := call(
        case, function, given, layouts=layouts, written=["out"], workspace_bytes=workspace_bytes,
        fault=fault,
    ):  # fmt: skip
        assert_same(results.values[0], expected)
