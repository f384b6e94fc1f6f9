"""How mla.sparse_attention takes its arguments, and how it lives with the rest of PyTorch."""

import math

import pytest
import torch

from attentile import _sparse, merge_states, mla
from attentile._bench.sparse_rows import SparseDecode, SparsePrefill
from attentile._reference.sparse import assert_sparse_accurate, sparse_attention
from harness import (
    DEVICE,
    ON_CPU,
    assert_same,
    compiled,
    cpu_only,
    gpu_kernels_only,
    gpu_only,
    lengths,
    pin_hopper_kernel,
    randn,
)
from sparse_inputs import check, problem, run


def small(**changes):
    return problem(**{"tokens": (2, 2), "entries": 20, "heads": 4} | changes)


def inside_a_buffer(x, offset, gap):
    """The same numbers, `offset` elements into rows that are `gap` wider."""
    buffer = x.new_zeros(*x.shape[:-1], x.shape[-1] + gap)
    return buffer[..., offset : offset + x.shape[-1]].copy_(x)


def transposed(x, first=0, second=1):
    return x.transpose(first, second).contiguous().transpose(first, second)


def test_the_reference_by_hand():
    q = torch.zeros(1, 1, 576)
    q[..., -1] = 1
    cache = torch.tensor([[math.log(3)], [math.nan], [0.0]]).expand(3, 576)
    options = {"scale": 1.0, "sinks": torch.zeros(1), "lengths": torch.tensor([5])}
    out, lse = sparse_attention(q, cache, torch.tensor([[0, -1, 2, 3, 0, 1]]), **options)
    torch.testing.assert_close(out, torch.full_like(out, 6 / 8 * math.log(3)), atol=1e-7, rtol=0)
    assert lse.item() == pytest.approx(math.log(8))


LAYOUTS = {
    "q with a gap": ("q", lambda x: inside_a_buffer(x, 8, 16)),
    "q off alignment": ("q", lambda x: inside_a_buffer(x, 1, 3)),
    "q with heads first": ("q", lambda x: transposed(x, 0, 2)),
    "q with strided channels": ("q", lambda x: transposed(x, 2, 3)),
    "cache of slots": ("cache", lambda x: x.flatten(0, 1)),
    "cache with a head axis": ("cache", lambda x: x[:, :, None]),
    "cache with other pages": ("cache", lambda x: x.view(64, 3, -1)),
    "cache with a gap": ("cache", lambda x: inside_a_buffer(x, 16, 32)),
    "cache with interleaved pages": ("cache", transposed),
    "int64 indices": ("indices", torch.Tensor.long),
    "indices with a gap": ("indices", lambda x: inside_a_buffer(x, 1, 3)),
    "strided indices": ("indices", lambda x: transposed(x, 0, 2)),
    "int64 lengths": ("lengths", torch.Tensor.long),
    "strided lengths": ("lengths", transposed),
    "16-bit sinks": ("sinks", torch.Tensor.bfloat16),
    "out with a gap": ("out", lambda x: inside_a_buffer(x, 8, 16)),
    "out off alignment": ("out", lambda x: inside_a_buffer(x, 1, 3)),
}


@pytest.mark.parametrize("form", ["bf16", "fp8"])
def test_layouts(form):
    arguments = dict(zip(("q", "cache", "indices"), small(form=form), strict=True))
    arguments |= {"lengths": lengths([[20, 5], [7, 1]]), "sinks": randn(4).bfloat16().float()}
    expected = check(**arguments)
    for layout, (name, change) in LAYOUTS.items():
        given = arguments | {"out": torch.zeros_like(expected[0])}
        given[name] = change(given[name])
        out, lse = run(**given)
        assert out is given["out"] and out.equal(expected[0]) and lse.equal(expected[1]), layout


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_types_of_a_quantised_cache(dtype):
    q, cache, indices = small(form="fp8")
    assert_same(run(q, cache.view(dtype), indices), run(q, cache, indices))


def test_one_list_and_one_length_for_all_tokens():
    q, cache, indices = small()
    check(q, cache, indices[:1, :1].expand_as(indices), lengths=lengths([9]).expand(2, 2))


def test_int64_values_do_not_wrap():
    q, cache, indices = small(tokens=(2,))
    indices = indices.long()
    indices[:, :2] += lengths([2**32, -(2**32)], torch.int64)
    check(q, cache, indices, lengths=lengths([2**32 + 3, -(2**32) + 3], torch.int64))


@pytest.mark.parametrize("heads", [2, 64])
def test_offsets_beyond_32_bits(heads, monkeypatch):
    """Only the touched pages of the buffer ever get host memory."""
    pin_hopper_kernel(monkeypatch, f"h{max(heads, 16)}_same")
    try:
        buffer = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device=DEVICE)
    except RuntimeError as error:
        pytest.skip(f"the address space was refused: {error}")
    arguments = dict(zip(("q", "cache", "indices"), small(entries=70, heads=heads), strict=True))
    for num_splits in (1, 2):
        expected = run(**arguments, num_splits=num_splits)
        given = arguments | {"out": torch.zeros_like(expected[0])}
        for name, axis in [("q", 0), ("q", 2), ("cache", 0), ("cache", 1), ("out", 1), ("out", 2)]:
            x = given[name]
            strides = list(x.select(axis, 0).contiguous().stride())
            strides.insert(axis, (2**32 // (x.shape[axis] - 1) // 8 + 1) * 8)
            far = {name: buffer.as_strided(x.shape, strides).copy_(x)}
            assert_same(run(**given | far, num_splits=num_splits), expected)


def test_out_may_be_the_memory_of_q():
    q, cache, indices = small()
    expected = run(q, cache, indices)
    assert_same(run(q, cache, indices, out=q[..., 64:]), expected)


def test_parts_of_a_list_merge():
    q, cache, indices = small()
    sinks = randn(4)
    outs, lses = zip(
        run(q, cache, indices[..., :8], sinks=sinks), run(q, cache, indices[..., 8:]), strict=True
    )
    out, lse = merge_states(outs, [lse.mT for lse in lses])
    assert_sparse_accurate(out, q, cache, indices, lse=lse.mT, sinks=sinks)


@cpu_only
@pytest.mark.parametrize("instruction_set", ["baseline", "avx2"])
@pytest.mark.parametrize("form", ["fp16", "fp8"])
def test_older_processors(instruction_set, form, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CPU_ISA", instruction_set)
    check(*problem(heads=35, form=form))


@gpu_kernels_only
def test_sm_margin():
    inputs = problem((500,), 10, 1)
    blocks = [int(_sparse.plan(*inputs, sm_margin=n)[0].split("blocks=")[1]) for n in (0, 1)]
    assert blocks[1] == blocks[0] - 1
    check(*problem((2,), 130), sm_margin=1, num_splits=2)


def test_a_workspace_must_be_large_enough_and_its_own():
    q, cache, indices = small(entries=70, form="fp8", pool=(400, 4))
    size = mla.sparse_workspace_bytes(q, cache, indices, num_splits=2)
    workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    expected = run(q, cache, indices, num_splits=2)
    assert_same(run(q, cache, indices, num_splits=2, workspace=workspace), expected)
    with pytest.raises(ValueError, match=f"needs {size} bytes"):
        run(q, cache, indices, num_splits=2, workspace=workspace[:-1])
    with pytest.raises(ValueError, match="workspace overlaps"):
        run(q, cache, indices, num_splits=2, workspace=cache.flatten())


BAD_ARGUMENTS = {
    "q has dtype": lambda q, cache, indices: {"q": q.double()},
    "q has shape": lambda q, cache, indices: {"q": q[0, 0]},
    "head_dim is 64": lambda q, cache, indices: {"q": q[..., :64], "cache": cache[..., :64]},
    "cache has dtype": lambda q, cache, indices: {"cache": cache.half()},
    "last axis must be 576": lambda q, cache, indices: {"cache": cache[..., :512]},
    "last axis must be 656": lambda q, cache, indices: {"cache": cache.to(torch.uint8)},
    "cache has shape": lambda q, cache, indices: {"cache": cache.view(12, 8, 2, -1)},
    "a cache is never copied": lambda q, cache, indices: {"cache": transposed(cache, 1, 2)},
    "dtype is fp16": lambda q, cache, indices: {"q": q.half(), "cache": small(form="fp8")[1]},
    "indices has dtype": lambda q, cache, indices: {"indices": indices.float()},
    "indices has shape": lambda q, cache, indices: {"indices": indices[:1]},
    "indices is on meta": lambda q, cache, indices: {"indices": indices.to("meta")},
    "lengths has dtype": lambda q, cache, indices: {"lengths": randn(2)},
    "lengths has shape": lambda q, cache, indices: {"lengths": lengths([1, 2, 3, 4])},
    "sinks has shape": lambda q, cache, indices: {"sinks": randn(5)},
    "scale is 0": lambda q, cache, indices: {"scale": 0.0},
    "scale is -1": lambda q, cache, indices: {"scale": -1.0},
    "scale is nan": lambda q, cache, indices: {"scale": math.nan},
    "scale is inf": lambda q, cache, indices: {"scale": math.inf},
    "num_splits is 257": lambda q, cache, indices: {"num_splits": 257},
    "num_splits is 4294967296": lambda q, cache, indices: {"num_splits": 2**32},
    "sm_margin is -1": lambda q, cache, indices: {"sm_margin": -1},
    "out has shape": lambda q, cache, indices: {"out": torch.empty_like(q)},
    "out has dtype": lambda q, cache, indices: {"out": q[..., :512].float()},
    "out has strides": lambda q, cache, indices: {"out": q[:1, ..., :512].expand(2, -1, -1, -1)},
    "workspace has dtype": lambda q, cache, indices: {"workspace": randn(9)},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments(message):
    arguments = dict(zip(("q", "cache", "indices"), small(), strict=True))
    with pytest.raises(ValueError, match=message):
        run(**arguments | BAD_ARGUMENTS[message](**arguments))


@pytest.mark.parametrize("name", ["indices", "lengths", "scale", "num_splits", "return_lse", "out"])
def test_wrong_python_types(name):
    arguments = dict(zip(("q", "cache", "indices"), small(), strict=True))
    with pytest.raises(TypeError, match=f"^{name} has type list"):
        mla.sparse_attention(**arguments | {name: [1]})


@gpu_kernels_only
def test_what_hopper_cannot_serve():
    q, cache, indices = small()
    with pytest.raises(NotImplementedError, match="dtype is fp32"):
        run(q.float(), cache.float(), indices)
    with pytest.raises(NotImplementedError, match=r"cache is at .* multiples of 16 bytes"):
        run(q, inside_a_buffer(cache, 1, 8), indices)


@pytest.mark.skipif(not ON_CPU and DEVICE.type == "cpu", reason="the same as on the CPU")
@pytest.mark.usefixtures("fresh_compiler")
def test_compile():
    def layer(q, cache, indices, out):
        _, packed_lse = run(q[0], cache, indices[0], out=out, scale=0.1)
        return *run(2 * q, cache, indices), packed_lse + 1

    q, cache, indices = small(tokens=(2, 3))
    outs = [q.new_zeros(3, 4, 512) for _ in range(2)]
    assert_same(compiled(layer)(q, cache, indices, outs[0]), layer(q, cache, indices, outs[1]))
    assert_same(*outs)
    for packed in (False, True):
        call = _sparse.make_call(q[0] if packed else q, cache, indices[0] if packed else indices)
        call = call._replace(return_lse=True, as_flash_mla=packed)
        torch.library.opcheck(
            torch.ops.attentile.sparse_attention, call, test_utils="test_faketensor"
        )


@gpu_only
@pytest.mark.parametrize("tokens", [(1, 1), (40, 2)])
def test_graph_replay_with_longer_lists(tokens):
    q, cache, indices = problem(tokens, 2048, 128, "fp8")
    used = lengths([3] * tokens[0])
    run(q, cache, indices, lengths=used)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Each call reads what the kernel before it has only just written.
        first, _ = run(q, cache, indices + 0, lengths=used + 0)
        results = run(torch.cat([first, q[..., 512:]], -1), cache, indices, lengths=used)
    used.fill_(2000)
    indices.random_(-1, 192)
    graph.replay()
    assert_same(first, check(q, cache, indices, lengths=used)[0])
    assert_same(results, run(torch.cat([first, q[..., 512:]], -1), cache, indices, lengths=used))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [(SparsePrefill, {}), (SparsePrefill, {"overlap": 0.8}), (SparseDecode, {"b": 2})],
)
def test_benchmark_rows(kind, sizes):
    row = kind(id="", sq=2, s=1000, hq=4, d=576, topk=100, device=DEVICE.type, **sizes)
    inputs = row.make_inputs(torch.Generator(DEVICE).manual_seed(0))
    lists = inputs.indices.flatten(0, -2)
    assert len(lists[0].unique()) == 100 and row.flops == len(lists) * 2 * 4 * 100 * 1088
    shared = torch.isin(lists[0], lists[1]).float().mean().item()
    assert shared == pytest.approx(sizes.get("overlap", 0.1), abs=0.15)
    out = row.contenders()["attentile"](inputs)
    row.check("attentile", inputs, out)
    with pytest.raises(AssertionError):
        row.check("attentile", inputs, out.flip(-1))
