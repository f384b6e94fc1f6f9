"""A sweep's speed-ups as heat maps."""

import math
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attentile._bench.sweep import CLIFF, GRIDS, Speedups

# The colours are full at this speed-up, and at its inverse.
_STRONGEST = 2


def draw(grids: Mapping[str, Speedups], title: str, path: Path) -> None:
    columns = min(len(grids), 2)
    rows = math.ceil(len(grids) / columns)
    figure = Figure(figsize=(7 * columns, 0.5 + 2.6 * rows), layout="constrained")
    figure.suptitle(title)
    for index, (name, speedups) in enumerate(grids.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set(title=GRIDS[name].family, xlabel="tokens", ylabel=GRIDS[name].axis)
        _draw_panel(axes, speedups)
    figure.savefig(path, dpi=150)


def _draw_panel(axes: Axes, speedups: Speedups) -> None:
    values, lengths = (sorted(set(axis)) for axis in zip(*speedups, strict=True))
    shades = [[math.nan] * len(lengths) for _ in values]
    for (value, length), speedup in speedups.items():
        row, column = values.index(value), lengths.index(length)
        if speedup is None:
            axes.text(column, row, "–", ha="center", va="center")
            continue
        shades[row][column] = math.log(speedup, _STRONGEST)
        weight = "bold" if speedup < CLIFF else "normal"
        axes.text(column, row, f"{speedup:.2f}", ha="center", va="center", weight=weight)
    axes.imshow(shades, cmap="RdBu", vmin=-1, vmax=1, alpha=0.55, aspect="auto")
    axes.set_xticks(range(len(lengths)), [str(length) for length in lengths])
    axes.set_yticks(range(len(values)), [str(value) for value in values])
