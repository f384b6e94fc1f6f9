"""Runs one row: every contender is checked, and those that pass are timed."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attentile
from attentile import _fp8
from attentile._bench.checks import check_decode, check_fp8_output, check_gradients, check_output
from attentile._bench.contenders import OUR_CONTENDERS, Call, Contender, attentile_options
from attentile._bench.decode_contenders import (
    HOST_CONTENDERS,
    OUR_DECODE_CONTENDERS,
    UNPAGED_SUFFIX,
    decode_options,
)
from attentile._bench.fp8_contenders import EIGHT_BIT_CONTENDERS, OUR_FP8_CONTENDERS, SAGE
from attentile._bench.inputs import Inputs, make_input_sets, page_table, prequantised
from attentile._bench.results import OURS, PREQUANTISED_SUFFIX, Result, is_variant
from attentile._bench.targets import add_target
from attentile._bench.timing import (
    Calls,
    CpuTimer,
    EventTimer,
    GraphTimer,
    HostTimer,
    Timer,
    median_seconds,
)
from attentile._bench.workloads import AnyWorkload, DecodeWorkload, Workload
from attentile._library import selected_backend


def run_workload(
    workload: AnyWorkload,
    peers: Mapping[str, Contender[Any]],
    rounds: int,
    on_step: Callable[[str], None] = lambda _: None,
    *,
    variants: bool = True,
) -> Result:
    result = Result(
        workload.id,
        us={},
        hardware=hardware_name(workload.device),
        flops=workload.flops,
        bytes=workload.traffic_bytes,
        decode=isinstance(workload, DecodeWorkload),
        fp8=workload.family == "fp8",
    )
    every = _contenders(workload, peers)
    contenders = {name: every[name] for name in every if variants or not is_variant(name)}
    make_timers = partial(_checked_timers, workload, contenders, result, on_step)
    add_times(result, make_timers, rounds, on_step)
    return result


def add_times(
    result: Result,
    make_timers: Callable[[], Mapping[str, Timer]],
    rounds: int,
    on_step: Callable[[str], None],
) -> None:
    """Gives `result` its times, and the target that they are set against."""
    torch.compiler.reset()  # Past eight shapes, a compiled peer would silently run uncompiled.
    try:
        timers = make_timers()
        on_step("timing")
        seconds = median_seconds(timers, rounds)
        result.us = {name: round(value * 1e6, 2) for name, value in seconds.items()}
    except Exception as error:  # Whatever one row raises, the others still run.
        result.failures.setdefault(OURS, f"The whole row stopped on {summary(error)}")
    if selected_backend() != "portable":  # The targets are for Hopper's own kernels.
        add_target(result)


def hardware_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    threads = torch.get_num_threads()
    return f"CPU ({threads} thread{'s' if threads > 1 else ''})"


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _contenders(
    workload: AnyWorkload, peers: Mapping[str, Contender[Any]]
) -> Mapping[str, Contender[Any]]:
    if isinstance(workload, DecodeWorkload):
        return HOST_CONTENDERS if workload.host else {**OUR_DECODE_CONTENDERS, **peers}
    return {**(OUR_FP8_CONTENDERS if workload.fp8 else OUR_CONTENDERS), **peers}


def _checked_timers(
    workload: AnyWorkload,
    contenders: Mapping[str, Contender[Any]],
    result: Result,
    on_step: Callable[[str], None],
) -> dict[str, Timer]:
    """A timer for each contender that passes its check. What else is learnt goes into `result`."""
    if workload.device == "cuda":
        torch.cuda.empty_cache()  # Frees the pools of the last row's graphs.
    input_sets = make_input_sets(workload)
    timers = {}
    for name, contender in contenders.items():
        on_step(f"checking {name}")
        try:
            if (call := contender(workload)) is None:
                continue
            if isinstance(workload, DecodeWorkload):
                timers[name] = _decode_timer(workload, name, call, input_sets, result)
            elif workload.fp8 and name in EIGHT_BIT_CONTENDERS:
                timers[name] = _eight_bit_timer(workload, name, call, input_sets, result)
            else:
                timers[name] = _dense_timer(workload, name, call, input_sets, result)
        except Exception as error:  # Whatever one contender raises, the others still run.
            result.failures[name] = summary(error)
    return timers


def _dense_timer(
    workload: Workload, name: str, call: Call, input_sets: Sequence[Inputs], result: Result
) -> Timer:
    if name == OURS and not workload.backward:
        result.kernel = attentile.explain(*input_sets[0], **attentile_options(workload))
    calls = (_backward_calls if workload.backward else _forward_calls)(workload, call, input_sets)
    if workload.device != "cuda":
        return CpuTimer(calls)
    if not workload.backward:
        return GraphTimer(calls)
    result.extra_bytes[name] = _peak_bytes(calls[0]) - workload.input_bytes
    return EventTimer(calls)


def _eight_bit_timer(
    workload: Workload, name: str, call: Call, input_sets: Sequence[Inputs], result: Result
) -> Timer:
    if name == OURS:
        result.kernel = _fp8.explain(*input_sets[0], **attentile_options(workload))
    given = prequantised(input_sets) if name.endswith(PREQUANTISED_SUFFIX) else input_sets
    calls = [partial(call, *inputs) for inputs in given]
    check_fp8_output(workload, input_sets[0], calls[0]())
    if workload.device != "cuda":
        return CpuTimer(calls)
    # SageAttention's recorded times are of eager calls too.
    return EventTimer(calls) if name == SAGE else GraphTimer(calls)


def _decode_timer(
    workload: DecodeWorkload, name: str, call: Call, input_sets: Sequence[Inputs], result: Result
) -> Timer:
    if name == OURS and not workload.latent:
        result.kernel = attentile.explain(*input_sets[0], **decode_options(workload))
    table = page_table(workload, shuffled=not name.endswith(UNPAGED_SUFFIX))
    check_decode(workload, input_sets[0], table, call)
    calls = [partial(call, *inputs) for inputs in input_sets]
    on_gpu = workload.device == "cuda"
    if workload.host:
        return HostTimer(calls, on_gpu=on_gpu)
    return GraphTimer(calls) if on_gpu else CpuTimer(calls)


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
