"""A decode block guesses its first work while the previous kernel runs, and drops a wrong guess."""

import pytest
import torch

import attentile
from harness import DEVICE, assert_same, check, gpu_only, hopper_only, lengths, run
from paging import paged, schedule_for

pytestmark = gpu_only

SHAPES = {
    "team": {"heads": (32, 8), "sizes": (128, 128)},
    "pair": {"heads": (128, 1), "sizes": (576, 512)},
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


class SlowWriter:
    """Writes four int32, each 0 or from 1024 to 30000, and lets the next kernel start early.

    PyTorch's kernels let no other start early. So this is a slow attention in one block, whose
    FP16 output has the integers' bits.
    """

    def __init__(self, target):
        self._out = target.view(torch.float16).view(1, 1, 1, 8)
        self._zeros = torch.zeros(1, 2**16, 1, 8, dtype=torch.float16, device=DEVICE)
        self._values = self._zeros.clone()

    def prepare(self, integers):
        self._values[:] = integers.view(torch.float16)
        torch.cuda._sleep(20_000_000)  # so that two calls are queued before the first starts

    def write(self):
        zeros = self._zeros
        attentile.attention(zeros[:, :1], zeros, self._values, num_splits=1, out=self._out)


def assert_sees(fresh, target, q, k, v, options):
    """`target`, a part of one of the options, becomes `fresh` just before the call."""
    stale, writer = target.clone(), SlowWriter(target)
    target.copy_(fresh)
    expected = check(q, k, v, **options)
    target.copy_(stale)
    writer.prepare(fresh)
    writer.write()
    assert_same(run(q, k, v, **options), expected)
    assert_same(target, fresh)


@every_shape
@pytest.mark.parametrize("split", [{}, {"batch_invariant": True}, {"num_splits": 3}], ids=str)
@pytest.mark.parametrize("is_captured", [False, True], ids=["stream", "graph"])
def test_lengths_of_a_small_batch(shape, is_captured, split, monkeypatch):
    monkeypatch.setenv("ATTENTILE_NO_SHORT_DECODE", "1")
    q, k, v, options = paged([8192] * 4, **shape)
    used = options["seqlens_k"]
    writer = SlowWriter(used)

    def step():
        writer.write()
        return run(q, k, v, **options, **split)

    graph = torch.cuda.CUDAGraph()
    if is_captured:
        with torch.cuda.graph(graph):
            result = step()
    rounds = [[1024, 0, 8191, 3000], [1024, 0, 8191, 3001], [0] * 4, [8192] * 4, [8192] * 4]
    for wanted in map(lengths, rounds):
        writer.prepare(wanted)
        if is_captured:
            graph.replay()
        else:
            result = step()
        assert_same(used, wanted)
        assert_same(result, check(q, k, v, **options, **split))


@every_shape
@pytest.mark.parametrize("written", ["seqlens_k", "schedule"])
def test_tables_of_a_large_batch(shape, written, monkeypatch):
    monkeypatch.setenv("ATTENTILE_NO_SHORT_DECODE", "1")
    q, k, v, options = paged([2100] * 64, **shape)
    options["schedule"] = schedule_for(q, k, v, options)
    target = options[written][-4:]
    fresh = lengths([1024, 0, 2099, 1500] if written == "seqlens_k" else [9000, 9001, 9500, 20000])
    assert_sees(fresh, target, q, k, v, options)


def test_a_half_written_schedule(monkeypatch):
    """One missing entry leads the blocks before it to the second sequence of their share."""
    monkeypatch.setenv("ATTENTILE_NO_SHORT_DECODE", "1")
    q, k, v, options = paged([300] * 64, **SHAPES["team"])
    schedule = options["schedule"] = lengths(range(400, 26000, 400))
    target = schedule[32:36]
    fresh = target.clone()
    target[0] = 0
    assert_sees(fresh, target, q, k, v, options)


@hopper_only
@pytest.mark.parametrize("written", ["seqlens_k", "page_table"])
def test_tables_of_the_short_kernel(written, monkeypatch):
    monkeypatch.delenv("ATTENTILE_NO_SHORT_DECODE", raising=False)
    q, k, v, options = paged([1400] * 4, page_size=1)
    table = options["page_table"] = options["page_table"][:, :1400].contiguous()
    assert " kernel=short_decode_" in attentile.explain(q, k, v, **options)
    fresh = (
        lengths([1024, 1399, 1100, 1300]) if written == "seqlens_k" else table[table > 1024][-4:]
    )
    assert_sees(fresh, options[written].flatten()[:4], q, k, v, options)
