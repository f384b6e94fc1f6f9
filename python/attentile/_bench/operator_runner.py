"""Runs one operator row: every contender is checked, and those that pass are timed."""

from collections.abc import Callable, Collection
from functools import partial

import torch

from attentile._bench.inputs import input_set_count
from attentile._bench.operator_rows import OperatorRow
from attentile._bench.results import Result
from attentile._bench.runner import add_times, hardware_name, summary
from attentile._bench.timing import Calls, CpuTimer, EventTimer, GraphTimer, Timer
from attentile._bench.workloads import BACKWARD_SUFFIX


def run_operator(
    row: OperatorRow,
    peers: Collection[str],
    rounds: int,
    on_step: Callable[[str], None] = lambda _: None,
) -> Result:
    result = Result(
        row.id,
        us={},
        hardware=hardware_name(row.device),
        flops=row.flops,
        bytes=row.traffic_bytes,
        operator_family=row.family,
    )
    add_times(result, partial(_checked_timers, row, peers, result, on_step), rounds, on_step)
    return result


def _checked_timers(
    row: OperatorRow, peers: Collection[str], result: Result, on_step: Callable[[str], None]
) -> dict[str, Timer]:
    """A timer for each contender that passes its check. The failures go into `result`."""
    on_gpu = row.device == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # Frees the pools of the last row's graphs.
    generator = torch.Generator(row.device).manual_seed(0)
    count = input_set_count(row.device, row.input_bytes)
    input_sets = [row.make_inputs(generator) for _ in range(count)]
    ours, theirs = row.contenders(), row.peers()
    # Autograd runs a backward pass on its forward's stream, where no capture would see it.
    gpu_timer: Callable[[Calls], Timer] = (
        EventTimer if row.id.endswith(BACKWARD_SUFFIX) else GraphTimer
    )
    timer = gpu_timer if on_gpu else CpuTimer

    timers: dict[str, Timer] = {}
    for name in (*ours, *(name for name in theirs if name in peers)):
        on_step(f"checking {name}")
        try:
            if (call := ours.get(name) or theirs[name]()) is None:
                continue
            row.check(name, input_sets[0], call(input_sets[0]))
            calls = [partial(call, inputs) for inputs in input_sets]
            timers[name] = timer(calls)
        except Exception as error:  # Whatever one contender raises, the others still run.
            result.failures[name] = summary(error)
    return timers
