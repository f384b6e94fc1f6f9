"""Time attentile beside its peers."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from os.path import relpath
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from attentile._bench.catalogue import Row, all_rows, select_rows
from attentile._bench.ceilings import Ceilings, measure_ceilings
from attentile._bench.contenders import PEERS, Contender
from attentile._bench.decode_contenders import DECODE_PEERS
from attentile._bench.fp8_contenders import FP8_PEERS
from attentile._bench.markdown import page
from attentile._bench.operator_runner import run_operator
from attentile._bench.results import Result, is_ours, load, save
from attentile._bench.runner import run_workload, summary
from attentile._bench.standing import standing
from attentile._bench.table import results_tables
from attentile._bench.workloads import FAMILIES, HOST_SUFFIX, AnyWorkload
from attentile._cli.arguments import output_path, plot_path, positive

_PEERS: dict[str, Mapping[str, Contender[Any]]] = {
    "forward": PEERS,
    "backward": PEERS,
    "decode": DECODE_PEERS,
    "fp8": FP8_PEERS,
}
_PEER_NAMES = sorted(
    {name for peers in _PEERS.values() for name in peers}.union(
        *(row.peers() for row in all_rows() if not isinstance(row, AnyWorkload))
    )
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--rows",
        nargs="+",
        metavar="ID",
        help="row ids or globs (default: every GPU row, or the cpu-* rows without a GPU)",
    )
    parser.add_argument("--family", choices=FAMILIES, help="only the rows of this kind")
    parser.add_argument(
        "--peers",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(_PEER_NAMES)}, or none (default: all that can serve a row)",
    )
    parser.add_argument(
        "--rounds", type=positive, default=3, metavar="N", help="turns each contender takes (3)"
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=plot_path, metavar="FILE", help="draw them as a chart")
    parser.add_argument("--markdown", type=output_path, metavar="FILE", help="write them as a page")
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

    if family := arguments.family:
        rows = [row for row in rows if row.family == family]
        results = [result for result in results if result.family == family]
    if not arguments.from_json:
        results = _measure(_runnable(rows, console), peers, arguments, console)
    elif arguments.rows:
        results = [result for result in results if any(row.id == result.id for row in rows)]
    if not results:
        console.print("None of the selected rows has a result.", style="red")
        return 1

    for table in results_tables(results):
        console.print(table)
    for sentence in standing(results):
        console.print(sentence, markup=False)
    if arguments.json:
        save(results, arguments.json)
    if arguments.plot:
        from attentile._bench.plot import draw  # matplotlib is optional, and slow to import.

        draw(results, arguments.plot)
    if path := arguments.markdown:
        chart = arguments.plot and quote(relpath(arguments.plot, path.parent))
        path.write_text(page(results, chart), encoding="utf-8")
    return int(any(is_ours(name) for result in results for name in result.failures))


def _measure(
    workloads: Sequence[Row],
    peers: Sequence[str],
    arguments: Namespace,
    console: Console,
) -> list[Result]:
    results = []
    kinds = {_ceiling_kind(row) for row in workloads if _has_ceilings(row)}
    ceilings = {kind: _ceilings(*kind, arguments.rounds, console) for kind in kinds}
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, "{task.fields[step]}", console=console, transient=True) as progress:
        task = progress.add_task("", total=len(workloads), step="")
        for workload in workloads:
            progress.update(task, description=workload.id)
            result = _run_row(
                workload, peers, arguments.rounds, lambda step: progress.update(task, step=step)
            )
            if _has_ceilings(workload) and (measured := ceilings[_ceiling_kind(workload)]):
                result.read_gb_per_s, result.copy_gb_per_s, result.product_tflop_per_s = measured
            results.append(result)
            _log(result, console)
            if arguments.json:
                save(results, arguments.json)  # An interrupted run keeps its finished rows.
            progress.advance(task)
    return results


def _has_ceilings(row: Row) -> bool:
    """PyTorch's product on a CPU can be slower than a dense row, and so is no ceiling for it."""
    dense_on_cpu = row.device == "cpu" and row.family in ("forward", "backward")
    return not (dense_on_cpu or row.id.endswith(HOST_SUFFIX))


def _ceiling_kind(row: Row) -> tuple[str, bool]:
    """The device, and whether its product is in FP8, which a CPU only imitates."""
    fp8 = row.family == "fp8" if isinstance(row, AnyWorkload) else row.fp8
    return row.device, fp8 and row.device == "cuda"


def _ceilings(device: str, fp8: bool, rounds: int, console: Console) -> Ceilings | None:
    try:
        return measure_ceilings(device, rounds, fp8=fp8)
    except RuntimeError as error:  # They may be all that a busy card has no room for.
        console.print(f"The ceilings failed. {summary(error)}", style="red", markup=False)
        return None


def _run_row(row: Row, names: Sequence[str], rounds: int, on_step: Callable[[str], None]) -> Result:
    if not isinstance(row, AnyWorkload):
        return run_operator(row, names, rounds, on_step)
    peers = {name: _PEERS[row.family][name] for name in names if name in _PEERS[row.family]}
    return run_workload(row, peers, rounds, on_step)


def _log(result: Result, console: Console) -> None:
    if not console.is_terminal:  # A log has no progress bar.
        times = ", ".join(f"{name} {us} µs" for name, us in result.us.items())
        console.print(f"{result.id}: {times}", markup=False)
    for name, reason in result.failures.items():
        console.print(f"{result.id}: {name} failed. {reason}", style="red", markup=False)


def _runnable(rows: Sequence[Row], console: Console) -> list[Row]:
    runnable = [row for row in rows if row.device == "cpu" or torch.cuda.is_available()]
    if left_out := len(rows) - len(runnable):
        console.print(f"Rows not run: {left_out} as there is no GPU.", style="dim")
    return runnable


def _default_rows() -> list[Row]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return [row for row in all_rows() if row.device == device]


def _select_peers(names: Sequence[str]) -> Sequence[str]:
    if list(names) == ["none"]:
        return []
    for name in names:
        if name not in _PEER_NAMES:
            known = ", ".join(_PEER_NAMES)
            raise ValueError(f"--peers got {name!r}; it takes {known}, or none alone")
    return names or _PEER_NAMES


def _words(values: Sequence[str] | None) -> list[str]:
    """Lists may be separated by commas as well as by spaces."""
    return [word for value in values or () for word in value.split(",")]
