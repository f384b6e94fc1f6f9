"""Results as a bar chart."""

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
from attentile._bench.workloads import BACKWARD_SUFFIX

_OUR_COLOUR = "#d9480f"
_PEER_COLOURS = ("#4c78a8", "#adb5bd", "#495057", "#72b7b2", "#b279a2")

_Colours = Mapping[str, tuple[float, float, float, float]]


def draw(results: Sequence[Result], path: Path) -> None:
    """A panel for each family, with a group of bars a row, where the row's best peer is 1."""
    results = [result for result in results if result.us and result.section != "host"]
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
