"""Results as tables for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from attentile._bench.results import (
    OURS,
    Result,
    by_direction,
    contender_names,
    hardware_names,
    is_ours,
)
from attentile._bench.workloads import BACKWARD_SUFFIX


def results_tables(results: Sequence[Result]) -> list[Table]:
    makers = {"forward": _forward_table, "backward": _backward_table}
    return [makers[direction](group) for direction, group in by_direction(results).items()]


def _forward_table(results: Sequence[Result]) -> Table:
    names = contender_names(results)
    table = Table(title=f"µs a call on {hardware_names(results)}", box=box.SIMPLE_HEAD)
    table.add_column("row", overflow="fold")
    for heading in (*names, "our rate", "vs best peer"):
        table.add_column(heading, justify="right", overflow="fold")
    for result in results:
        times = (_time(result, name) for name in names)
        table.add_row(result.id, *times, result.rate(OURS), _speedup(result, OURS))
    return table


def _backward_table(results: Sequence[Result]) -> Table:
    """Each contender has a line, as they are too many to stand side by side with their memory."""
    title = f"Backward on {hardware_names(results)}"
    table = Table(title=title, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    table.add_column("row and contender", overflow="fold")
    for heading in ("µs", "extra memory", "rate", "vs best peer"):
        table.add_column(heading, justify="right", overflow="fold")
    for result in results:
        table.add_row(f"[bold]{result.id.removesuffix(BACKWARD_SUFFIX)}")
        for name in contender_names([result]):
            table.add_row(
                f"  {name}",
                _time(result, name),
                result.extra_memory(name) or "[dim]–",
                result.rate(name),
                _speedup(result, name) if is_ours(name) else "",
            )
    return table


def _time(result: Result, name: str) -> str:
    if name in result.failures:
        return "[red]failed"
    if name not in result.us:
        return "[dim]–"
    style = "[bold]" if result.us[name] == min(result.us.values()) else ""
    return f"{style}{result.us[name]:.1f}"


def _speedup(result: Result, name: str) -> str:
    if (speedup := result.speedup(name)) is None:
        return "[dim]–"
    return f"[{'green' if speedup >= 1 else 'yellow'}]{speedup:.2f}×"
