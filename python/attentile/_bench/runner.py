"""Runs one row: every contender is checked, and those that pass are timed."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

import attentile
from attentile._bench.checks import check_gradients, check_output
from attentile._bench.contenders import OUR_CONTENDERS, Call, Contender, attentile_options
from attentile._bench.inputs import Inputs, make_input_sets
from attentile._bench.results import OURS, Result
from attentile._bench.timing import Calls, CpuTimer, EventTimer, GraphTimer, Timer, median_seconds
from attentile._bench.workloads import Workload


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
    checked_calls = _backward_calls if workload.backward else _forward_calls
    gpu_timer = EventTimer if workload.backward else GraphTimer

    timers: dict[str, Timer] = {}
    for name, contender in {**OUR_CONTENDERS, **peers}.items():
        on_step(f"checking {name}")
        try:
            if (call := contender(workload)) is None:
                continue
            if name == OURS and not workload.backward:
                result.kernel = attentile.explain(*input_sets[0], **attentile_options(workload))
            calls = checked_calls(workload, call, input_sets)
            if on_gpu and workload.backward:
                result.extra_bytes[name] = _peak_bytes(calls[0]) - workload.input_bytes
            timers[name] = gpu_timer(calls) if on_gpu else CpuTimer(calls)
        except Exception as error:  # Whatever one contender raises, the others still run.
            result.failures[name] = _summary(error)

    on_step("timing")
    seconds = median_seconds(timers, rounds)
    result.us = {name: round(value * 1e6, 1) for name, value in seconds.items()}
    return result


def _forward_calls(workload: Workload, call: Call, input_sets: Sequence[Inputs]) -> Calls:
    check_output(workload, input_sets[0], call(*input_sets[0]))
    return [partial(call, *inputs) for inputs in input_sets]


@torch.enable_grad()
def _backward_calls(workload: Workload, call: Call, input_sets: Sequence[Inputs]) -> Calls:
    """The forward passes run here, once, and their graphs are kept."""
    generator = torch.Generator(workload.device).manual_seed(1)
    calls = []
    for inputs in input_sets:
        out = call(*inputs)
        d_out = out.new_empty(out.shape).normal_(generator=generator)
        backward = partial(_gradients, out, inputs)
        if inputs is input_sets[0]:
            check_gradients(workload, inputs, d_out, backward)
        calls.append(partial(backward, d_out))
    return calls


def _gradients(out: Tensor, inputs: Inputs, d_out: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(out, tuple(inputs), d_out, retain_graph=True)


def _peak_bytes(call: Callable[[], object]) -> int:
    """The most GPU memory that the call holds at once, its results included."""
    gc.collect()  # Garbage freed during the call would hide as much of its peak.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def _cpu_name() -> str:
    threads = torch.get_num_threads()
    return f"CPU ({threads} thread{'s' if threads > 1 else ''})"


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
