"""Time attentile beside cuDNN over grids of shapes, to find cliffs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from attentile._bench.results import OURS, Result, hardware_names, load, save
from attentile._bench.runner import run_workload
from attentile._bench.sweep import CLIFF, GRIDS, Speedups, by_grid
from attentile._cli.arguments import output_path, plot_path, positive
from attentile._library import selected_device


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--grids",
        nargs="+",
        choices=GRIDS,
        default=list(GRIDS),
        metavar="NAME",
        help=f"any of {', '.join(GRIDS)} (default: all)",
    )
    parser.add_argument(
        "--rounds", type=positive, default=1, metavar="N", help="turns each contender takes (1)"
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=plot_path, metavar="FILE", help="draw them as heat maps")
    parser.add_argument(
        "--from-json", type=Path, metavar="FILE", help="show saved results instead of running"
    )


def run(arguments: Namespace, console: Console) -> int:
    if arguments.from_json:
        try:
            results = load(arguments.from_json)
            results = [x for x in results if by_grid([x]).keys() <= set(arguments.grids)]
        except (OSError, ValueError) as error:
            arguments.usage_error(str(error))
    else:
        results = _measure(arguments, console)
    if not (grids := by_grid(results)):
        console.print("None of the selected grids has a result.", style="red")
        return 1

    peers = sorted({name for result in results for name in result.us} - {OURS})
    title = f"Speed-up over {' and '.join(peers) or 'no peer'} on {hardware_names(results)}"
    console.print(title, markup=False)
    for name, speedups in grids.items():
        console.print(_table(name, speedups))
    compared = [speedup for result in results if (speedup := result.speedup(OURS))]
    cliffs = sum(speedup < CLIFF for speedup in compared)
    console.print(f"Compared {len(compared)} of {len(results)} points; {cliffs} under {CLIFF}×.")
    if arguments.json:
        save(results, arguments.json)
    if arguments.plot:
        from attentile._bench.heat_map import draw  # matplotlib is optional, and slow to import.

        draw(grids, title, arguments.plot)
    return int(any(OURS in result.failures for result in results))


def _measure(arguments: Namespace, console: Console) -> list[Result]:
    device = selected_device().type
    grids = [grid for name, grid in GRIDS.items() if name in arguments.grids]
    points = [(point, grid.peers(device)) for grid in grids for point in grid.points(device)]
    results = []
    for point, peers in track(points, "", console=console, transient=True):
        result = run_workload(point, peers, arguments.rounds, variants=False)
        for name, reason in result.failures.items():
            console.print(f"{point.id}: {name} failed. {reason}", style="red", markup=False)
        results.append(result)
        if arguments.json:
            save(results, arguments.json)  # An interrupted run keeps its finished points.
    return results


def _table(name: str, speedups: Speedups) -> Table:
    values, lengths = (sorted(set(axis)) for axis in zip(*speedups, strict=True))
    table = Table(f"{GRIDS[name].axis} \\ tokens", title=name, box=box.SIMPLE_HEAD)
    for length in lengths:
        table.add_column(str(length), justify="right")

    def cell(place: tuple[int, int]) -> str:
        if (speedup := speedups.get(place)) is None:
            return "–" if place in speedups else ""
        return f"[red]{speedup:.2f}" if speedup < CLIFF else f"{speedup:.2f}"

    for value in values:
        table.add_row(str(value), *(cell((value, length)) for length in lengths))
    return table
