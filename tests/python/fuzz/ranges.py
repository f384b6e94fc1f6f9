"""The indexer's ranges of keys, sound and hostile."""

from fuzz.calls import Fault
from fuzz.draws import INT32_MAX, INT32_MIN


def draw_ranges(case, tokens, keys):
    """(start, end) for each token. Those that end at or before their start are empty."""
    if case.chance(0.3):
        return [(0, max(keys - tokens + token + 1, 0)) for token in range(tokens)]
    ranges = []
    for _ in range(tokens):
        start = case.pick(0, case.count(keys))
        ranges.append((start, case.pick(keys, keys, -1, *(case.count(keys) for _ in range(5)))))
    return ranges


def spoil_range(case, ranges, keys):
    """Returns `starts` and `ends`, and the Fault if one leaves the keys. Empties that in place."""
    given, fault = list(ranges), None
    if ranges and case.chance(0.25):
        token, fault = case.randrange(len(ranges)), Fault("range")
        given[token] = case.pick(
            (-1, keys), (INT32_MIN, 1), (0, keys + 1), (1, INT32_MAX), (INT32_MIN, INT32_MAX),
            (0, 2**32 + 1),
        )  # fmt: skip
        ranges[token] = (0, 0)
    starts, ends = (case.integers([bounds[side] for bounds in given]) for side in (0, 1))
    return {"starts": starts, "ends": ends}, fault
