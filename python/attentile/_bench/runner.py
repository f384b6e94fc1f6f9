"""Runs one row: every contender is checked, and those that pass are timed."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

import attentile
from attentile._bench.contenders import Contender, attentile_options, ours
from attentile._bench.inputs import check_output, make_input_sets
from attentile._bench.results import OURS, Result
from attentile._bench.timing import CpuTimer, GraphTimer, Timer, median_seconds
from attentile._bench.workloads import Workload


@torch.no_grad()
def run_workload(
    workload: Workload,
    peers: Mapping[str, Contender],
    rounds: int,
    on_step: Callable[[str], None] = lambda _: None,
) -> Result:
    on_gpu = workload.device == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # Frees the pools of the last row's graphs.
    result = Result(
        workload.id,
        us={},
        hardware=torch.cuda.get_device_name() if on_gpu else _cpu_name(),
        flops=workload.flops,
        bytes=workload.traffic_bytes,
    )
    input_sets = make_input_sets(workload)
    sample = input_sets[0]

    timers: dict[str, Timer] = {}
    for name, contender in {OURS: ours, **peers}.items():
        on_step(f"checking {name}")
        try:
            if (call := contender(workload)) is None:
                continue
            if name == OURS:
                result.kernel = attentile.explain(*sample, **attentile_options(workload))
            check_output(workload, sample, call(*sample))
            calls = [partial(call, *inputs) for inputs in input_sets]
            timers[name] = GraphTimer(calls) if on_gpu else CpuTimer(calls)
        except Exception as error:  # Whatever one contender raises, the others still run.
            result.failures[name] = _summary(error)

    on_step("timing")
    seconds = median_seconds(timers, rounds)
    result.us = {name: round(value * 1e6, 1) for name, value in seconds.items()}
    return result


def _cpu_name() -> str:
    threads = torch.get_num_threads()
    return f"CPU ({threads} thread{'s' if threads > 1 else ''})"


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
