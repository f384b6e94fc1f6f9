"""Results as a table for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from attentile._bench.results import OURS, Result, contender_names, hardware_names


def results_table(results: Sequence[Result]) -> Table:
    names = contender_names(results)
    table = Table(title=f"µs a call on {hardware_names(results)}", box=box.SIMPLE_HEAD)
    table.add_column("row", overflow="fold")
    for heading in (*names, "our rate", "vs best peer"):
        table.add_column(heading, justify="right", overflow="fold")
    for result in results:
        times = (_time(result, name) for name in names)
        table.add_row(result.id, *times, result.rate(OURS), _speedup(result))
    return table


def _time(result: Result, name: str) -> str:
    if name in result.failures:
        return "[red]failed"
    if name not in result.us:
        return "[dim]–"
    style = "[bold]" if result.us[name] == min(result.us.values()) else ""
    return f"{style}{result.us[name]:.1f}"


def _speedup(result: Result) -> str:
    if result.speedup is None:
        return "[dim]–"
    return f"[{'green' if result.speedup >= 1 else 'yellow'}]{result.speedup:.2f}×"
