"""The figures of `fp8_parts` as Markdown and as JSON."""

import json
import re
import statistics
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from attentile._bench import markdown
from attentile._bench.fp8_inputs import HEAD_DIM, HEADS, KINDS
from attentile._bench.fp8_parts import DEFAULT, Figures

# Recorded on an H200, with as many queries as keys. FlashAttention-3 had one scale for each head.
_RECORDED_ERRORS = {
    "SageAttention2": {
        "normal": {4096: 0.038, 65536: 0.038},
        "outliers": {4096: 0.035, 65536: 0.035},
        "shifted_k": {4096: 0.038, 65536: 0.040},
        "shifted_v": {4096: 0.003, 65536: 0.003},
    },
    "FlashAttention-3 FP8": {
        "normal": {4096: 0.053, 65536: 0.053},
        "outliers": {4096: 0.090, 65536: 0.164},
        "shifted_k": {4096: 0.257, 65536: 0.251},
        "shifted_v": {4096: 0.051, 65536: 0.439},
    },
}


@dataclass
class Report:
    backend: str
    hardware: str
    # How many queries went with each number of keys.
    queries: dict[int, int]
    layers: int
    causal_layers: bool
    # The benchmark's row that was timed at each head size.
    timed_rows: dict[int, str]
    variants: dict[str, Figures]


def as_json(report: Report) -> str:
    return json.dumps({**asdict(report), "recorded_errors": _RECORDED_ERRORS}, indent=1) + "\n"


def as_markdown(report: Report) -> str:
    lines = [
        [_code_spans(name), *_cells(report, figures, ".4f")]
        for name, figures in report.variants.items()
    ]
    if _shows_recorded(report):
        for name, errors in _RECORDED_ERRORS.items():
            lines.append([f"{name} \\*", *_cells(report, Figures(errors), ".3f")])
    table = markdown.table(_headings(report), lines)
    notes = textwrap.fill(" ".join(_notes(report)), 100, break_on_hyphens=False)
    failures = "\n".join(
        f"- {_code_spans(name)} failed ({place}). {reason}"
        for name, figures in report.variants.items()
        for reason, place in figures.failures.items()
    )
    return "\n\n".join(filter(None, (table, notes, failures))) + "\n"


def _code_spans(name: str) -> str:
    return re.sub(r"\S+=\S+", r"`\g<0>`", name)


def _shows_recorded(report: Report) -> bool:
    return any(
        keys in peer["normal"] for peer in _RECORDED_ERRORS.values() for keys in report.queries
    )


def _headings(report: Report) -> list[str]:
    return [
        "Method",
        *(KINDS.values() if report.queries else ()),
        *(["Captured: mean / worst layer"] if report.layers else ()),
        *(f"Time at head size {size}" for size in report.timed_rows),
    ]


def _cells(report: Report, figures: Figures, error_format: str) -> Iterator[str]:
    for kind in KINDS if report.queries else ():
        errors = figures.errors.get(kind, {})
        yield " / ".join(
            format(errors[keys], error_format) if keys in errors else "–" for keys in report.queries
        )
    if report.layers:
        layers = figures.layer_errors.values()
        # A mean that left out a layer which failed would flatter the variant.
        is_whole = len(layers) == report.layers
        yield f"{statistics.mean(layers):.4f} / {max(layers):.4f}" if is_whole else "–"
    default_us = report.variants[DEFAULT].us
    for size in report.timed_rows:
        is_timed = size in figures.us and size in default_us
        yield f"{figures.us[size] / default_us[size]:.2f}" if is_timed else "–"


def _notes(report: Report) -> Iterator[str]:
    yield (
        f"Errors are relative L2 against FP32 attention, on the {report.backend} back end and "
        f"{report.hardware}."
    )
    if report.queries:
        yield (
            f"Random inputs have {_counts(report.queries)} keys, "
            f"{_counts(dict.fromkeys(report.queries.values()))} queries, {HEADS} heads of size "
            f"{HEAD_DIM} and no mask."
        )
    if report.layers:
        mask = "a causal mask" if report.causal_layers else "no mask"
        yield f"The captured layers, {report.layers} in all, have {mask}."
    if report.timed_rows:
        rows = " and ".join(report.timed_rows.values())
        yield f"Times are over the default's, on {rows}, and include the quantisation."
    if _shows_recorded(report):
        yield "Rows marked \\* were recorded on an H200, on other draws of such inputs."


def _counts(counts: Iterable[int]) -> str:
    return " / ".join(f"{count:,}" for count in counts)
