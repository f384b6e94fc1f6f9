"""Results as a bar chart."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attentile._bench.results import OURS, Result, contender_names, hardware_names

_OUR_COLOUR = "#d9480f"
_PEER_COLOURS = ("#4c78a8", "#adb5bd", "#495057", "#72b7b2", "#b279a2")


def draw(results: Sequence[Result], path: Path) -> None:
    """One group of bars a row: each contender's speed, where the row's best peer is 1."""
    results = [result for result in results if result.us]
    names = [name for name in contender_names(results) if any(name in r.us for r in results)]
    peer_colours = cycle(_PEER_COLOURS)
    colours = {name: _OUR_COLOUR if name == OURS else next(peer_colours) for name in names}

    slots = sum(len(result.us) + 1 for result in results)
    figure = Figure(figsize=(9, 1.4 + 0.16 * slots), layout="constrained")
    axes = figure.subplots()
    top, centres = 0, []
    for result in results:
        baseline_us = result.best_peer_us or result.us[OURS]
        timed = [name for name in names if name in result.us]
        bars = axes.barh(
            range(top, top + len(timed)),
            [baseline_us / result.us[name] for name in timed],
            height=0.9,
            color=[colours[name] for name in timed],
        )
        axes.bar_label(bars, [_label(result, name) for name in timed], padding=3, fontsize=7)
        centres.append(top + (len(timed) - 1) / 2)
        top += len(timed) + 1

    axes.axvline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    axes.set_yticks(centres, [result.id for result in results])
    axes.set_ylim(top - 1, -1)
    axes.margins(x=0.2)
    axes.set_xlabel("speed relative to the best peer (longer is faster)")
    axes.set_title(f"Attention on {hardware_names(results) or 'an unnamed device'}")
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(names) or 1, frameon=False)
    figure.savefig(path, dpi=150)


def _label(result: Result, name: str) -> str:
    figure = result.rate(name) or f"{result.us[name]:.1f} µs"
    return f"{result.speedup:.2f}×, {figure}" if name == OURS and result.speedup else figure
