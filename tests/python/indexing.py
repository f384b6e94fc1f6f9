"""Inputs for the indexer, and what it should make of them."""

import contextlib
from dataclasses import dataclass
from typing import Any

import pytest
import torch

import attentile
from attentile._reference import cache_formats
from attentile._reference import indexer as reference
from harness import DEVICE, ON_CPU, assert_same, lengths, randn
from paging import FP8, paginate


def numbers(*shape, whole):
    """Small whole numbers leave nothing to round, so every back end must give the same logits."""
    return torch.randint(-3, 4, shape, device=DEVICE).float() if whole else randn(*shape)


def random_scales(*shape, whole):
    return 2.0 ** numbers(*shape, whole=whole)


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    weights: torch.Tensor
    options: dict[str, Any]
    # For each sequence, its codes and scales in order.
    sequences: list[tuple[torch.Tensor, torch.Tensor]]
    # For each token of each sequence, (start, end).
    ranges: list[list[tuple[int, int]]]

    def logits(self, function=attentile.indexer.logits, **options):
        return function(self.q, self.k, self.weights, **self.options | options)

    def select(self, topk, function=attentile.indexer.select, **options):
        return function(self.q, self.k, self.weights, topk, **self.options | options)

    def rows(self):
        """Each token's start, and the exact logits of its range."""
        q = self.q.view(len(self.sequences), -1, *self.q.shape[-2:])
        weights = self.weights.view(q.shape[:-1])
        for b, (codes, scales) in enumerate(self.sequences):
            exact = reference.logits(q[b], codes, scales, weights[b]).float()
            for row, (start, end) in zip(exact, self.ranges[b], strict=True):
                yield start, row[start:end] if start < end else row[:0]

    def expected_logits(self, columns, *, from_start=False, outside=-torch.inf):
        expected = torch.full((*self.q.shape[:-2], columns), outside, device=DEVICE)
        for target, (start, row) in zip(expected.flatten(0, -2), self.rows(), strict=True):
            first = 0 if from_start else start
            target[first : first + len(row)] = row
        return expected

    def expected_indices(self, topk, *, slots=False):
        chosen = torch.stack([reference.topk(row, topk) for _, row in self.rows()])
        chosen = chosen.view(*self.q.shape[:-2], topk)
        if not slots:
            return chosen
        if "page_table" in self.options:
            return to_slots(chosen, self.options["page_table"], self.k.shape[1])
        return torch.where(chosen < 0, -1, chosen + self.options["starts"][:, None])

    def check_logits(self, **options):
        actual = self.logits(**options)
        from_start = "max_seqlen_k" in options
        assert_same(actual, self.expected_logits(actual.shape[-1], from_start=from_start))

    def check_selection(self, topk, **options):
        expected = self.expected_indices(topk, slots=options.get("slots", False))
        assert_same(self.select(topk, out=torch.full_like(expected, -7), **options), expected)


def to_slots(keys, page_table, page_size):
    pages = page_table.gather(1, (keys.clamp(min=0) // page_size).flatten(1).long()).view_as(keys)
    return torch.where(keys < 0, -1, pages * page_size + keys % page_size)


def unpaged(ranges, keys, heads=64, *, whole=True):
    """Keys in no token's range are NaN."""
    q = numbers(len(ranges), heads, 128, whole=whole).to(FP8)
    codes, scales = numbers(keys, 128, whole=whole), random_scales(keys, whole=whole)
    dead = torch.ones(keys, dtype=torch.bool)
    for start, end in ranges:
        dead[max(start, 0) : max(end, 0)] = False
    codes[dead] = scales[dead] = torch.nan
    codes = codes.to(FP8)
    starts, ends = (lengths([bounds[side] for bounds in ranges]) for side in (0, 1))
    options = {"k_scale": scales, "starts": starts, "ends": ends}
    weights = numbers(len(ranges), heads, whole=whole)
    return Case(q, codes, weights, options, [(codes, scales)], [list(ranges)])


def causal(tokens, keys, first=0):
    """The ranges of the last `tokens` of a sequence whose keys start at `first`."""
    return [(first, first + keys - tokens + token + 1) for token in range(tokens)]


def paged(k_lengths, tokens=1, heads=64, page_size=64, *, whole=True):
    """Spare slots are NaN, and spare table entries garbage."""
    batch, longest = len(k_lengths), max(k_lengths)
    q = numbers(batch, tokens, heads, 128, whole=whole).to(FP8)
    codes = numbers(batch, longest, 128, whole=whole).to(FP8)
    scales = random_scales(batch, longest, whole=whole)
    *pools, options = paginate([codes, scales], k_lengths, page_size)
    weights = numbers(batch, tokens, heads, whole=whole)
    sequences = list(zip(codes, scales, strict=True))
    ranges = [causal(tokens, length) for length in k_lengths]
    return Case(q, cache_formats.pack_index(*pools), weights, options, sequences, ranges)


@contextlib.contextmanager
def reported(message):
    """The CPU raises from the call inside, and so skips what follows it. A GPU raises later."""
    with pytest.raises(ValueError, match=message):
        yield
        assert not ON_CPU, "the CPU must raise at once"
        attentile.check_errors()
