"""Results as a bar chart."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attentile._bench.results import (
    COUNTERPARTS,
    OURS,
    Result,
    by_section,
    contender_names,
    default_name,
    hardware_names,
    is_ours,
    is_variant,
)
from attentile._bench.targets import contested_rows
from attentile._bench.workloads import BACKWARD_SUFFIX

_MOST_PANELS = 3
_OUR_COLOUR = "#d9480f"
_PEER_COLOURS = ("#4c78a8", "#adb5bd", "#495057", "#72b7b2", "#b279a2")

_Colours = Mapping[str, tuple[float, float, float, float]]


def draw(results: Sequence[Result], path: Path) -> None:
    """A panel for each family, with a group of bars a row, where the row's best peer is 1.

    Many families would not fit a page that way, so they get one bar a row, for its speed-up.
    """
    results = [result for result in results if result.us and result.section != "host"]
    if len(by_section(results)) > _MOST_PANELS:
        _draw_speedups(results, path)
        return
    colours = _colours([n for n in contender_names(results) if any(n in r.all_us for r in results)])
    panels = by_section(results) or {"forward": []}
    slots = max(sum(len(result.all_us) + 1 for result in group) for group in panels.values())
    figure = Figure(figsize=(4 + 5 * len(panels), 1.6 + 0.15 * slots), layout="constrained")
    for index, (family, group) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index)
        axes.set_title(f"Attention {family} on {hardware_names(group) or 'an unnamed device'}")
        _draw_panel(axes, group, colours)
    handles = [Patch(facecolor=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4 * len(panels), frameon=False)
    figure.savefig(path, dpi=150)


def _draw_speedups(results: Sequence[Result], path: Path) -> None:
    contested = contested_rows()
    speedups = {
        row.id + ("*" if row.best_peer in row.recorded_us else ""): speedup
        for rows in by_section(results).values()
        for row in rows
        if row.id in contested and (speedup := row.speedup(OURS))
    }
    names, height = list(speedups), max(math.ceil(len(speedups) / 2), 1)
    figure = Figure(figsize=(11, 1.2 + 0.19 * height), layout="constrained")
    figure.suptitle(f"Speed-up over each row's best peer on {hardware_names(results)}")
    figure.supxlabel("* The peer's time is from an earlier run.", fontsize=8)
    for column, axes in enumerate(figure.subplots(1, 2, sharex=True)):
        own = names[column * height :][:height]
        values = [speedups[name] for name in own]
        colours = [_OUR_COLOUR if value >= 1 else _PEER_COLOURS[0] for value in values]
        bars = axes.barh(own, [value - 1 for value in values], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.2f}×" for value in values], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set_xscale("log")
        axes.set_xticks([1, 1.5, 2, 3, 4, 6], ["1×", "1.5×", "2×", "3×", "4×", "6×"])
        axes.minorticks_off()
        axes.set_xlim(0.75 * min([1, *speedups.values()]), 1.3 * max([1, *speedups.values()]))
        axes.set_ylim(height - 0.4, -0.6)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def _colours(names: Sequence[str]) -> _Colours:
    """A contender's variant is a pale form of its default."""
    peer_colours = cycle(_PEER_COLOURS)
    families = {OURS: _OUR_COLOUR}
    colours = {}
    for name in names:
        family = default_name(name)
        if family not in families:
            families[family] = next(peer_colours)
        colours[name] = to_rgba(families[family], 0.55 if is_variant(name) else 1)
    return colours


def _draw_panel(axes: Axes, results: Sequence[Result], colours: _Colours) -> None:
    top, centres = 0, []
    for result in results:
        baseline_us = result.best_peer_us or min(result.us.values())
        timed = [name for name in colours if name in result.all_us]
        bars = axes.barh(
            range(top, top + len(timed)),
            [baseline_us / result.all_us[name] for name in timed],
            height=0.9,
            color=[colours[name] for name in timed],
        )
        axes.bar_label(bars, [_label(result, name) for name in timed], padding=3, fontsize=7)
        centres.append(top + (len(timed) - 1) / 2)
        top += len(timed) + 1

    axes.axvline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    axes.set_yticks(centres, [result.id.removesuffix(BACKWARD_SUFFIX) for result in results])
    axes.set_ylim(max(top - 1, 0), -1)
    axes.margins(x=0.9 if any(result.fp8 for result in results) else 0.35)
    axes.set_xlabel("speed relative to the best peer (longer is faster)")
    axes.spines[["top", "right"]].set_visible(False)


def _label(result: Result, name: str) -> str:
    # An fp8 row has more contenders than there are colours to tell them by.
    prefix = f"{name}: " if result.fp8 else ""
    if name in result.recorded_us:
        return f"{prefix}recorded earlier"
    parts = [result.rate(name) or f"{result.us[name]:.1f} µs"]
    if is_ours(name) and name not in COUNTERPARTS and (speedup := result.speedup(name)):
        parts.insert(0, f"{speedup:.2f}×")
    if memory := result.extra_memory(name):
        parts.append(f"+{memory}")
    return prefix + ", ".join(parts)
