"""Results as tables for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from attentile._bench.results import (
    FA3_PREQUANTISED,
    INVARIANT_SUFFIX,
    LOGITS_ONLY_SUFFIX,
    OURS,
    OURS_PREQUANTISED,
    PREALLOCATED_SUFFIX,
    Result,
    by_section,
    contender_names,
    hardware_names,
    is_ours,
    is_variant,
)
from attentile._bench.standing import notes, rounded
from attentile._bench.workloads import BACKWARD_SUFFIX, HOST_SUFFIX, OPERATOR_FAMILIES


def results_tables(results: Sequence[Result]) -> list[Table]:
    makers = {
        "forward": _forward_table,
        "backward": _backward_table,
        "decode": _decode_table,
        "fp8": _fp8_table,
        "host": _host_table,
        **dict.fromkeys(OPERATOR_FAMILIES, _operator_table),
    }
    return [makers[section](group) for section, group in by_section(results).items()]


def _forward_table(results: Sequence[Result]) -> Table:
    names = contender_names(results)
    headings = ("row", *names, "our rate", "vs best peer")
    table = _empty_table(f"µs a call on {hardware_names(results)}", headings, notes(results))
    for result in results:
        times = (_time(result, name) for name in names)
        table.add_row(result.id, *times, result.rate(OURS), _speedup(result, OURS))
    return table


def _backward_table(results: Sequence[Result]) -> Table:
    """Each contender has a line, as they are too many to stand side by side with their memory."""
    headings = ("row and contender", "µs", "extra memory", "rate", "vs best peer")
    title = f"Backward on {hardware_names(results)}"
    table = _empty_table(title, headings, notes(results), gap=1)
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


def _decode_table(results: Sequence[Result]) -> Table:
    peers = [name for name in contender_names(results) if not is_ours(name)]
    headings = (
        *("row", OURS, "invariant\n(÷ default)"),
        *(name.replace("-", "-\n") for name in peers),
        *("vs best\npeer", "target", "GB/s\n(of read)", "TFLOP/s\n(of product)"),
    )
    title = f"Decode, µs a call on {hardware_names(results)}"
    table = _empty_table(title, headings, notes(results), gap=0)
    for result in results:
        table.add_row(
            *(result.id, _time(result, OURS), _invariant_time(result)),
            *(_time(result, name) for name in peers),
            *(_speedup(result, OURS), _target(result, OURS), *_rates(result, OURS)),
        )
    return table


def _fp8_table(results: Sequence[Result]) -> Table:
    """Each contender has a line, and the two on FP8 inputs come last, as a pair."""
    pair = (OURS_PREQUANTISED, FA3_PREQUANTISED)
    headings = ("row and contender", "µs", "TFLOP/s (of product)", "speed-up", "target")
    pairing = f"Speed-ups are over the best peer, but {pair[0]}'s is over {pair[1]}."
    title = f"FP8 on {hardware_names(results)}"
    table = _empty_table(title, headings, [pairing, *notes(results)], gap=1)
    for result in results:
        table.add_row(f"[bold]{result.id}")
        for name in sorted(contender_names([result]), key=lambda name: name in pair):
            ours = (_speedup(result, name), _target(result, name)) if is_ours(name) else ()
            table.add_row(f"  {name}", _time(result, name), _rates(result, name)[1], *ours)
    return table


def _operator_table(results: Sequence[Result]) -> Table:
    """Each contender has a line, and those that do part of the job come last."""
    caption = notes(results)
    if any(name.endswith(LOGITS_ONLY_SUFFIX) for name in contender_names(results)):
        caption.insert(0, f"The *{LOGITS_ONLY_SUFFIX} are set against each other alone.")
    rates = ("GB/s\n(of read)", "TFLOP/s\n(of product)")
    headings = ("row and contender", "µs", *rates, "speed-up", "target")
    title = f"The {results[0].family} operators on {hardware_names(results)}"
    table = _empty_table(title, headings, caption, gap=0)
    for result in results:
        table.add_row(f"[bold]{result.id}")
        for name in sorted(contender_names([result]), key=is_variant):
            ours = (_speedup(result, name), _target(result, name)) if is_ours(name) else ()
            table.add_row(f"  {name}", _time(result, name), *_rates(result, name), *ours)
    return table


def _host_table(results: Sequence[Result]) -> Table:
    headings = ("row", "allocating", "with out= and workspace=")
    table = _empty_table("Host time of an eager call, µs", headings)
    for result in results:
        times = (_time(result, name) for name in (OURS, OURS + PREALLOCATED_SUFFIX))
        table.add_row(result.id.removesuffix(HOST_SUFFIX), *times)
    return table


def _empty_table(
    title: str, headings: Sequence[str], caption: Sequence[str] = (), *, gap: int | None = None
) -> Table:
    """A `gap` narrows the table: it has no edge, and that much padding after each cell."""
    table = Table(
        title=title,
        caption="\n".join(caption),
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=gap is None,
        padding=(0, 1) if gap is None else (0, gap, 0, 0),
    )
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _invariant_time(result: Result) -> str:
    name = OURS + INVARIANT_SUFFIX
    if name not in result.us or OURS not in result.us:
        return _time(result, name)
    return f"{_time(result, name)} ({result.us[name] / result.us[OURS]:.2f})"


def _target(result: Result, name: str) -> str:
    for measure, least in result.rate_target.items():
        if name == OURS and (rate := result.rate_as(measure)) is not None:
            wanted = f"{least:.0f} {measure}" if least > 1 else f"{least:.0%} of {measure}"
            return f"{wanted} {_verdict(rate >= least)}"
    if (target := result.target_of(name)) is None:
        return "[dim]–"
    return f"{target:.2f} {_verdict(result.meets_target(name))}"


def _verdict(met: bool) -> str:
    return "[green]met" if met else "[red]missed"


def _rates(result: Result, name: str) -> tuple[str, str]:
    """The bandwidth, and the arithmetic where that bounds the row, with their ceilings' shares."""
    if name not in result.us:
        return "", ""

    def with_share(rate: float, ceiling: float | None) -> str:
        return f"{rounded(rate)} ({rate / ceiling:.0%})" if ceiling else rounded(rate)

    bandwidth = with_share(result.gb_per_s(name), result.read_gb_per_s)
    arithmetic = with_share(result.tflop_per_s(name), result.product_tflop_per_s)
    return bandwidth, "" if result.memory_bound else arithmetic


def _time(result: Result, name: str) -> str:
    if name in result.recorded_us:
        return f"{result.recorded_us[name]:.1f}*"
    if name in result.failures:
        return "[red]failed"
    if name not in result.us:
        return "[dim]–"
    style = "[bold]" if result.us[name] == min(result.all_us.values()) else ""
    return f"{style}{result.us[name]:.1f}"


def _speedup(result: Result, name: str) -> str:
    if (speedup := result.speedup(name)) is None:
        return "[dim]–"
    return f"[{'green' if speedup >= 1 else 'yellow'}]{speedup:.2f}×"
