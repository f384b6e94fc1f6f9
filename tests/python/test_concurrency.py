"""Threads, streams and CUDA graphs all give the bits of a plain call."""

import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import attentile
from harness import (
    ON_GPU,
    assert_same,
    batched,
    check,
    coin,
    cpu_only,
    gpu_only,
    lengths,
    packed,
    run,
    starts,
)


def keep_stream_busy():
    torch.cuda._sleep(20_000_000)


def test_two_threads_at_once():
    tokens, repeats = (1500, 20) if ON_GPU else (150, 3)
    problems = [packed([tokens, 9 + i], [tokens, 70], heads=(4, 2)) for i in range(2)]
    expected = [check(q, k, v, causal=True, **layout) for q, k, v, layout in problems]
    barrier = threading.Barrier(2, timeout=60)

    def work(problem):
        q, k, v, layout = problem
        with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else contextlib.nullcontext():
            barrier.wait()
            results = [run(q, k, v, causal=True, **layout) for _ in range(repeats)]
            attentile.check_errors()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results, one in zip(pool.map(work, problems), expected, strict=True):
            assert_same(results, [one] * repeats)


@cpu_only
def test_pytorchs_thread_pool():
    q, k, v = batched(3, 300, 300, heads=(4, 2))
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert f"threads={threads}" in attentile.explain(q, k, v)
            check(q, k, v, causal=True)
    finally:
        torch.set_num_threads(before)


@gpu_only
def test_two_streams_each_keep_their_order():
    q, k, v = batched(2, 1500, 1500, heads=(8, 2))
    options = {"causal": True, "seqlens_k": lengths([1500, 700])}
    expected = [check(q * factor, k, v, **options) for factor in (1, 2)]
    late_queries = [torch.zeros_like(q) for _ in expected]
    torch.cuda.synchronize()
    results = []
    for factor, late in enumerate(late_queries, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_stream_busy()  # a kernel on any other stream would read the zeros
            results.append(run(late.copy_(q * factor), k, v, **options))
    torch.cuda.synchronize()
    assert_same(results, expected)


@gpu_only
@pytest.mark.parametrize("with_lengths", [False, True])
def test_each_call_waits_for_the_one_that_feeds_it(with_lengths):
    q, k, _ = batched(2, 700, 700, heads=(8, 8))
    options = {"causal": True, "seqlens_k": lengths([700, 650]) if with_lengths else None}

    def chain(between):
        x = q
        for _ in range(8):
            x = attentile.attention(x, k, x, **options)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    keep_stream_busy()
    assert_same(chain(lambda: None), expected)


@gpu_only
def test_graph_captured_short_replays_long():
    """A capture fails on any wait for the device, so this also shows that nothing is read back."""
    q, k, v, _ = packed([3000], [3000], heads=(8, 2), sizes=(100, 100))
    offsets = starts([1, 2, 3], dtype=torch.int64)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": lengths(3000)}
    run(q, k, v, causal=True, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(q, k, v, causal=True, **options)
    for sequences in ([1000, 1500, 500], [0, 2999, 1], [5, 5, 5]):
        offsets.copy_(starts(sequences))
        graph.replay()
        assert_same(result, check(q, k, v, causal=True, **options))


@gpu_only
def test_graph_follows_a_changing_mask():
    q, k, v = batched(2, 900, 900, heads=(16, 2))
    mask = coin(900, 900, heads=0)
    run(q, k, v, mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(q, k, v, mask=mask)
    for density in (0.5, 0.0001, 1):
        mask.copy_(coin(900, 900, heads=density))
        graph.replay()
        assert_same(result, check(q, k, v, mask=mask))


FIRST_CALL_IN_A_CAPTURE = """
import torch, attentile
q = torch.randn(1, 200, 2, 64).bfloat16().cuda()
good, bad, used = (torch.tensor([n], dtype=torch.int32).cuda() for n in (150, -1, 0))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph), torch.inference_mode():
    out = attentile.attention(q, q, q, seqlens_k=used)
attentile.check_errors()
for length in (bad, good):
    used.copy_(length)
    graph.replay()
assert torch.equal(out, attentile.attention(q, q, q, seqlens_k=good))
del graph, out
torch.cuda.empty_cache()
try:
    attentile.check_errors()
except ValueError as error:
    print(error)
attentile.check_errors()
"""


@gpu_only
def test_error_flag_made_during_a_capture_outlives_replays_and_the_graph():
    paths = [str(Path(attentile.__file__).parents[1]), *sys.path]
    process = subprocess.run(
        [sys.executable, "-c", FIRST_CALL_IN_A_CAPTURE],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    assert "seqlens_k is negative" in process.stdout
