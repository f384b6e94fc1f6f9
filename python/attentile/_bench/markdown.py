"""Results as a Markdown page."""

import re
from collections.abc import Iterable, Sequence

from attentile._bench.catalogue import shapes
from attentile._bench.results import (
    COUNTERPARTS,
    OURS,
    Result,
    by_section,
    contender_names,
    hardware_names,
)
from attentile._bench.standing import notes, standing

_TITLES = {
    "forward": "Forward",
    "backward": "Backward",
    "decode": "Decode",
    "fp8": "FP8",
    "masks": "Custom masks",
    "v32": "DeepSeek-V3.2",
    "v4": "DeepSeek-V4",
    "nsa": "Native Sparse Attention",
    "host": "Host time",
}
_NONE = "–"


def page(results: Sequence[Result], chart: str | None = None) -> str:
    """`chart` is the address of a picture of the same results."""
    blocks = [
        "# Benchmark results",
        f"`python -m attentile bench` wrote this page. Times are µs a call on "
        f"{_escaped(hardware_names(results)) or 'an unnamed device'}.",
        "In a shape, b is the batch, s and sq are the keys and the queries, hq and hk their heads, "
        "and d and dv the head sizes.",
        _paragraph(standing(results)),
        f"![The same results as a chart]({chart})" if chart else "",
    ]
    for section, rows in by_section(results).items():
        blocks += [f"## {_TITLES[section]}", _section_table(rows), _paragraph(notes(rows))]
    return "\n\n".join(block for block in blocks if block) + "\n"


def table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """The first column is of names, and the others are of figures."""
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *lines))


def _section_table(rows: Sequence[Result]) -> str:
    columns = {"Row": [_escaped(row.id) for row in rows]}
    for name in contender_names(rows):
        columns[_escaped(name)] = [_time(row, name) for row in rows]
    columns["Speed-up"] = [_speedup(row) for row in rows]
    columns["Rate"] = [_rate(row) for row in rows]
    known = shapes()
    columns["Shape"] = [_escaped(known.get(row.id, _NONE)) for row in rows]
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {_NONE}}
    return table(list(columns), zip(*columns.values(), strict=True))


def _time(row: Result, name: str) -> str:
    if name not in row.all_us:
        return "failed" if name in row.failures else _NONE
    us = row.all_us[name]
    parts = [f"{us:.{0 if us >= 1000 else 1}f}" + ("\\*" if name in row.recorded_us else "")]
    if name in COUNTERPARTS and (speedup := row.speedup(name)):
        parts.append(f"({speedup:.2f}×)")
    if memory := row.extra_memory(name):
        parts.append(f"(+{memory})")
    return " ".join(parts)


def _speedup(row: Result) -> str:
    speedup = row.speedup(OURS)
    return f"**{speedup:.2f}×**" if speedup else _NONE


def _rate(row: Result) -> str:
    if row.section == "host" or not (rate := row.rate(OURS)):
        return _NONE
    share = row.ceiling_share(OURS)
    ceiling = "read" if row.memory_bound else "product"
    return f"{rate}, {share:.0%} of {ceiling}" if share else rate


def _paragraph(sentences: Iterable[str]) -> str:
    return "\n".join(map(_escaped, sentences))


def _escaped(text: str) -> str:
    return re.sub(r"[\\*|_<\[`]", r"\\\g<0>", text)
