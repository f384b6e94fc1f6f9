"""Time attentile beside its peers."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from attentile._bench.contenders import PEERS, Contender
from attentile._bench.results import Result, is_ours, load, save
from attentile._bench.runner import run_workload
from attentile._bench.table import results_tables
from attentile._bench.workloads import Row, Workload, all_rows, select_rows

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--rows",
        nargs="+",
        metavar="ID",
        help="row ids or globs (default: every GPU row, or the cpu-* rows without a GPU)",
    )
    parser.add_argument(
        "--peers",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(PEERS)}, or none (default: all that can serve a row)",
    )
    parser.add_argument(
        "--rounds", type=_positive, default=3, metavar="N", help="turns each contender takes (3)"
    )
    parser.add_argument("--json", type=_output_path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=_plot_path, metavar="FILE", help="draw them as a chart")
    parser.add_argument(
        "--from-json", type=Path, metavar="FILE", help="show saved results instead of running"
    )


def run(arguments: Namespace, console: Console) -> int:
    try:
        peers = _select_peers(_words(arguments.peers))
        rows = select_rows(_words(arguments.rows)) if arguments.rows else _default_rows()
        results = load(arguments.from_json) if arguments.from_json else []
    except (OSError, ValueError) as error:
        arguments.usage_error(str(error))

    if not arguments.from_json:
        results = _measure(_runnable(rows, console), peers, arguments, console)
    elif arguments.rows:
        results = [result for result in results if any(row.id == result.id for row in rows)]
    if not results:
        console.print("None of the selected rows has a result.", style="red")
        return 1

    for table in results_tables(results):
        console.print(table)
    if arguments.json:
        save(results, arguments.json)
    if arguments.plot:
        from attentile._bench.plot import draw  # matplotlib is optional, and slow to import.

        draw(results, arguments.plot)
    return int(any(is_ours(name) for result in results for name in result.failures))


def _measure(
    workloads: Sequence[Workload],
    peers: dict[str, Contender],
    arguments: Namespace,
    console: Console,
) -> list[Result]:
    results = []
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, "{task.fields[step]}", console=console, transient=True) as progress:
        task = progress.add_task("", total=len(workloads), step="")
        for workload in workloads:
            progress.update(task, description=workload.id)
            result = run_workload(
                workload, peers, arguments.rounds, lambda step: progress.update(task, step=step)
            )
            results.append(result)
            _log(result, console)
            if arguments.json:
                save(results, arguments.json)  # An interrupted run keeps its finished rows.
            progress.advance(task)
    return results


def _log(result: Result, console: Console) -> None:
    if not console.is_terminal:  # A log has no progress bar.
        times = ", ".join(f"{name} {us} µs" for name, us in result.us.items())
        console.print(f"{result.id}: {times}", markup=False)
    for name, reason in result.failures.items():
        console.print(f"{result.id}: {name} failed. {reason}", style="red", markup=False)


def _runnable(rows: Sequence[Row], console: Console) -> list[Workload]:
    """The rows that can run here. The others are counted, with the reason."""
    workloads = [row for row in rows if isinstance(row, Workload)]
    runnable = [row for row in workloads if row.device == "cpu" or torch.cuda.is_available()]
    left_out = {
        "attentile lacks the operator": len(rows) - len(workloads),
        "there is no GPU": len(workloads) - len(runnable),
    }
    if counts := [f"{count} as {reason}" for reason, count in left_out.items() if count]:
        console.print(f"Rows not run: {', '.join(counts)}.", style="dim")
    return runnable


def _default_rows() -> list[Row]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return [row for row in all_rows() if row.device == device]


def _select_peers(names: Sequence[str]) -> dict[str, Contender]:
    if list(names) == ["none"]:
        return {}
    for name in names:
        if name not in PEERS:
            raise ValueError(f"--peers got {name!r}; it takes {', '.join(PEERS)}, or none alone")
    return {name: PEERS[name] for name in names or PEERS}


def _words(values: Sequence[str] | None) -> list[str]:
    """Lists may be separated by commas as well as by spaces."""
    return [word for value in values or () for word in value.split(",")]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"got {text!r}; it takes a positive integer")
    return int(text)


def _output_path(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"got {text!r}; it takes a file in a folder that exists")
    return path


def _plot_path(text: str) -> Path:
    if Path(text).suffix not in _PLOT_SUFFIXES:
        raise ArgumentTypeError(f"got {text!r}; it takes a {', '.join(_PLOT_SUFFIXES)} file")
    if not find_spec("matplotlib"):
        raise ArgumentTypeError("needs matplotlib: pip install 'attentile[plot]'")
    return _output_path(text)
