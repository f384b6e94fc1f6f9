"""Serving inside PyTorch: the eager shortcut, torch.compile, autocast, streams and CUDA graphs."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import attentile
from attentile import _ops, mla
from attentile._attention import attend_latent
from attentile._reference import assert_accurate
from harness import (
    DEVICE,
    ON_GPU,
    assert_same,
    batched,
    check,
    coin,
    compiled,
    gpu_only,
    lengths,
    randn,
    run,
    starts,
)
from paging import FP8, IDLE, draft_tree, paged, schedule_for

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def workspace_for(q, k, v, **options):
    size = attentile.workspace_bytes(q, k, v, **options)
    return torch.zeros(size, dtype=torch.uint8, device=DEVICE)


@contextlib.contextmanager
def operators():
    """Lists the outermost ones. Unlike a dispatch mode, the profiler does not change the path."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [x.name for x in profile.function_events if x.cpu_parent is None and "::" in x.name]


class BaseDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return operator(*arguments, **keywords or {})


class FunctionSubclass(torch.Tensor):
    pass


class DispatchSubclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        with torch._C._DisableTorchDispatch():
            return operator(*arguments, **keywords or {})


def assert_general(names):
    ours = {name for name in names if name.startswith("attentile::")}
    assert ours
    assert all(name.startswith("attentile::attention") for name in ours)


def test_a_decoding_step_is_one_lean_operator_with_the_same_bits():
    q, k, v, options = paged([300, 40], 2, kv_dtype=FP8)
    options |= {"causal": True, "scale": 0.1, "schedule": schedule_for(q, k, v, options)}
    options |= {"k_scale": 1 + randn(2).abs(), "v_scale": 1 + randn(2, 2).abs()}
    extras = [
        {"k_scale": 0.5},
        {"v_scale": 0.5},
        {"batch_invariant": True},
        {"window": (20, 0), "softcap": 3.0, "sinks": torch.nn.Parameter(3 + randn(4), False)},
        {"window": (None, 0), "causal": False},
        {"out": torch.zeros_like(q), "workspace": workspace_for(q, k, v, **options)},
        {"q": q.flatten(0, 1), "cu_seqlens_q": starts([1, 3]), "max_seqlen_q": 3},
    ]
    for extra in ({}, *extras):
        arguments = {"q": q, "k": k, "v": v, **options, **extra}
        with operators() as names:
            out = attentile.attention(**arguments)
        assert names == ["attentile::decode" + ("_with_extras" if extra else "_with_format")]
        assert out is extra.get("out", out)
        arguments.pop("out", None)
        assert_same(out, check(**arguments)[0])


def test_a_plain_cache_takes_the_operator_with_the_fewest_arguments():
    q, k, v, options = paged([300, 40], 2)
    options |= {"causal": True, "scale": 0.1, "schedule": schedule_for(q, k, v, options)}
    with operators() as names:
        out = attentile.attention(q, k, v, **options)
    assert names == ["attentile::decode"]
    assert_same(out, check(q, k, v, **options)[0])


TRACERS = {
    "jit": lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False),
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "make_fx-fake": lambda function, inputs: make_fx(function, tracing_mode="fake")(*inputs),
    "pre_dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")
@pytest.mark.parametrize("extra", [{}, {"softcap": 3.0}], ids=["usual", "extras"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_of_a_decoding_step_has_gradients(tracer, extra):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")

    def step(q, k, v, used):
        return attentile.attention(q, k, v, seqlens_k=used, **extra)

    inputs = (*batched(2, 1, 30), lengths([30, 4]))
    traced = TRACERS[tracer](step, inputs)
    leaves = [x.requires_grad_() for x in inputs[:3]]
    got, expected = (torch.autograd.grad(f(*inputs).sum(), leaves) for f in (traced, step))
    assert_same(got, expected)


@pytest.mark.parametrize("mode", [BaseDispatchMode, BaseTorchFunctionMode])
def test_modes_see_the_general_operator(mode):
    q, k, v, options = paged([70, 40])
    with operators() as names, mode():
        attentile.attention(q, k, v, **options)
        mla.decode(q, k, value_dim=32, batch_invariant=True, **options)
    assert_general(names)


def test_transforms_see_the_general_operator():
    q, k, v, options = paged([70, 40])
    with operators() as names:
        torch.func.functionalize(lambda x: attentile.attention(x, k, v, **options))(q)
    assert_general(names)


@pytest.mark.parametrize("subclass", [FunctionSubclass, DispatchSubclass])
def test_a_subclass_in_any_place_sees_the_general_operator(subclass):
    q, k, v, options = paged([70, 40], [1, 2], kv_dtype=FP8)
    options |= {"schedule": schedule_for(q, k, v, options), "sinks": randn(4)}
    options |= {"k_scale": 1 + randn(2).abs(), "v_scale": 1 + randn(2).abs()}
    options |= {"out": torch.zeros_like(q), "workspace": workspace_for(q, k, v, **options)}
    arguments = {"q": q, "k": k, "v": v, **options}
    with operators() as names:
        attentile.attention(**arguments)
    assert names == ["attentile::decode_with_extras"]
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor):
            wrapped = torch.Tensor._make_subclass(subclass, x)
            with operators() as names:
                attentile.attention(**arguments | {name: wrapped})
            assert_general(names)


def test_sinks_get_their_gradient_in_a_decoding_step():
    sinks = randn(2).requires_grad_()
    out = attentile.attention(*batched(2, 1, 30), seqlens_k=lengths([30, 4]), sinks=sinks)
    assert torch.autograd.grad(out.sum(), sinks)[0].all()


def test_mla_makes_no_views():
    q, cache, _, options = paged([70, 40], heads=(8, 1), sizes=(576, 0))
    with operators() as names:
        out = mla.decode(q, cache, **options)
        general, _ = mla.decode(q, cache, return_lse=True, **options)
    assert names == ["attentile::decode_with_format", "attentile::attention"]
    assert_same(out, general)


@pytest.mark.parametrize("function", [attentile.attention, mla.decode], ids=["attention", "mla"])
def test_shortcut_passes_over_no_option(function):
    """Whichever option gets a value of the wrong type must be noticed."""
    q, k, v, options = paged([70, 40], heads=(8, 1), sizes=(576, 512))
    inputs = (q, k) if function is mla.decode else (q, k, v)
    for name in function.__kwdefaults__:
        with pytest.raises((TypeError, ValueError), match=name):
            function(*inputs, **options | {name: "wrong"})


def test_autograd_notices_that_the_shortcut_overwrote_out():
    q, k, v, options = paged([70, 40])
    out = torch.ones_like(q)
    product = torch.ones_like(q, requires_grad=True) * out
    attentile.attention(q, k, v, out=out, **options)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_kept_plans_follow_the_problem():
    """More problems than a thread keeps plans for, twice over."""
    q, k, v, options = paged([40, 9], heads=(2, 1))
    for scale in [*range(1, 11), 10, 9, 1]:
        check(q, k, v, scale=scale / 20, **options)


def test_kept_plans_follow_the_environment(monkeypatch):
    q, k, v, options = paged([40, 9])
    attentile.attention(q, k, v, **options)
    monkeypatch.setenv("ATTENTILE_BACKEND", "abacus")
    with pytest.raises(ValueError, match="ATTENTILE_BACKEND is 'abacus'"):
        attentile.attention(q, k, v, **options)


def test_forward_only_calls_raise_if_they_need_a_gradient():
    q, k, v, options = paged([70, 40])
    _, dense, _ = batched(2, 1, 30, heads=(4, 2))
    fp8 = dense.to(FP8)
    tree = coin(1, 1)
    calls = {
        "page_table": lambda x: attentile.attention(x, k, v, **options),
        "tree_mask": lambda x: attentile.attention(x, dense, dense, tree_mask=tree),
        "an FP8 cache": lambda x: attentile.attention(x, fp8, fp8, seqlens_k=lengths([30, 4])),
        "MLA": lambda x: mla.decode(x, k, value_dim=32, **options),
        "latent": lambda x: attend_latent(q, dense, dense, x),
    }
    leaf = q.clone().requires_grad_()
    for option, call in calls.items():
        with pytest.raises(NotImplementedError, match=f"{option}.* is forward only"):
            call(leaf)
        with torch.no_grad():
            assert_same(call(leaf), call(q))
    assert not attentile.is_supported(leaf, k, v, **options)
    scale = torch.ones((), device=DEVICE, requires_grad=True)
    with pytest.raises(NotImplementedError, match="is forward only"):
        attentile.attention(q, fp8, fp8, seqlens_k=lengths([30, 4]), v_scale=scale)
    with pytest.raises(ValueError, match="a call with workspace has no backward pass"):
        attentile.attention(leaf, dense, dense, workspace=workspace_for(q, dense, dense))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        attentile.attention(forward_ad.make_dual(q, q), k, v, **options)


def test_opcheck():
    """It cannot compare FP8 tensors, nor NaN."""
    q, k, v, options = paged([70, 40], 2)
    k, v = k.nan_to_num(), v.nan_to_num()
    schedule = schedule_for(q, k, v, options)
    options |= {"tree_mask": draft_tree(2), "schedule": schedule, "return_lse": True}
    destinations = (torch.zeros_like(q), workspace_for(q, k, v, **options))
    torch.library.opcheck(_ops.attention, (q, k, k), options | {"latent_dim": 32})
    torch.library.opcheck(_ops.attention_in_workspace, (*destinations, q, k, v), options)
    shapes, band = (4, 2, 64, 64, 2, None), (True, None, None, False, None)
    used = options["seqlens_k"]
    torch.library.opcheck(_ops.schedule, (schedule, used, None, None, *shapes, *band, True))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_step(backend):
    def step(q, k, v, table, used, tree, scale, workspace):
        schedule = attentile.schedule(used, q_heads=4, k_heads=2, head_dim=64, q_tokens=2)
        options = {"page_table": table, "seqlens_k": used, "schedule": schedule}
        x = attentile.attention(q, k, v, k_scale=scale, v_scale=0.5, **options)
        x = attentile.attention(x, k, v, tree_mask=tree, workspace=workspace, **options)
        return mla.decode(x, k, value_dim=32, cache_scale=0.5, return_lse=True, **options)

    q, k, v, options = paged([170, 40], 2, kv_dtype=FP8)
    tree, scale = draft_tree(2), randn(2).abs()
    workspace = workspace_for(q, k, v, tree_mask=tree, **options)
    mode = {"mode": "reduce-overhead"} if ON_GPU and backend == "inductor" else {}
    compiled_step = compiled(step, backend=backend, **mode)
    for length in (3, 170, 64):
        inputs = (q, k, v, options["page_table"], lengths([length, 40]), tree, scale, workspace)
        assert_same(compiled_step(*inputs), step(*inputs))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compilation_serves_every_batch():
    def step(q, k, v, options):
        return attentile.attention(q, k, v, schedule=schedule_for(q, k, v, options), **options)

    dynamic = compiled(step, dynamic=True)
    for k_lengths, q_lengths in [([470, 40, 9, 0, 3], [3, 1, 7, 1, 1]), ([300] * 2, [1, 30])]:
        inputs = paged(k_lengths, q_lengths, page_size=32)
        assert_same(dynamic(*inputs), step(*inputs))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("kv_dtype", "dtype"), [(torch.float16, torch.float16), (FP8, torch.bfloat16)], ids=str
)
def test_autocast_converts_the_queries_and_never_a_cache(kv_dtype, dtype, wrap):
    def both(q, k, v, options):
        return attentile.attention(q, k, v, **options), mla.decode(q, k, value_dim=32, **options)

    q, k, v, options = paged([70, 40], dtype=torch.float32, kv_dtype=kv_dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert attentile.is_supported(q, k, v, **options)
        results = wrap(both)(q, k, v, options)
    assert_same(results, both(q.to(dtype), k, v, options))


def test_meta_tensors_give_shapes():
    q, cache, _, options = paged([70, 40], heads=(8, 1), sizes=(576, 0))
    options = {name: x.to("meta") for name, x in options.items()}
    assert mla.decode(q.to("meta"), cache.to("meta"), **options).shape == (2, 1, 8, 512)
    assert attentile.schedule(options["seqlens_k"], q_heads=8, k_heads=1, head_dim=64).shape == (2,)


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=["16-bit", "fp8"])
def test_cache_is_never_copied(kv_dtype):
    """The pages overlap, so that a copy of this pool would need a terabyte or more."""
    size = 2**17
    rows = randn(2 * size, 64, dtype=kv_dtype)
    pool = rows.as_strided((size, size, 1, 64), (64, 64, 64, 1))
    q = randn(1, 1, 4, 64, dtype=torch.bfloat16)
    options = {"page_table": lengths([[70_000]]), "seqlens_k": lengths([90])}
    cache = rows[None, 70_000:70_090, None]
    assert_accurate(attentile.attention(q, pool, pool, **options), q, cache, cache)
    assert_accurate(mla.decode(q, pool, value_dim=32, **options), q, cache, cache[..., :32])


@gpu_only
@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_long_context(batch_invariant, kv_dtype):
    shape = {"heads": (8, 2), "sizes": (128, 128), "kv_dtype": kv_dtype}
    q, k, v, options = paged([300_001, 7, 131_072], 2, **shape)
    check(4 * q, k, v, causal=True, batch_invariant=batch_invariant, **options)


@gpu_only
@pytest.mark.parametrize("heads", [16, 128])
def test_long_context_of_mla_size(heads):
    q, cache, _, options = paged([100_001, 7], heads=(heads, 1), sizes=(576, 0), page_size=64)
    out, lse = mla.decode(4 * q, cache, return_lse=True, **options)
    assert_accurate(out, 4 * q, cache, cache[..., :512], lse=lse, **options)


@gpu_only
@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(
    "shape",
    [{}, {"kv_dtype": FP8}, {"sizes": (512, 512)}, {"q_lengths": [1, 200, 4, 1]}],
    ids=["16-bit", "fp8", "wide", "mixed"],
)
def test_one_graph_serves_every_length(shape, scheduled):
    """A capture fails on any wait for the device, so this also shows that nothing is read back."""
    repeats = 10 if scheduled else 1
    q_lengths = shape.get("q_lengths", 1)
    q_lengths = q_lengths * repeats if isinstance(q_lengths, list) else q_lengths
    q, k, v, options = paged([8192] * 4 * repeats, **shape | {"q_lengths": q_lengths})
    if k.dtype == FP8:  # numbers that no call has used, so the capture is the first to meet them
        options |= {"k_scale": 0.731 + scheduled, "v_scale": 1.377 + scheduled}
    options |= {"causal": True, "seqlens_k": lengths([1, 2, 3, 4] * repeats)}

    def step():
        schedule = schedule_for(q, k, v, options) if scheduled else None
        out = attentile.attention(q, k, v, schedule=schedule, **options)
        return out, run(q, k, v, schedule=schedule, **options)[1]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for used in ([8192] * 4, [0] * 4, [1, 8191, 0, 257], [5000, 3, 64, 4097], [1, 2, 3, 4]):
        options["seqlens_k"].copy_(lengths(used * repeats))
        graph.replay()
        assert_accurate(result[0], q, k, v, lse=result[1], **options)
        assert_same(result, step())


@gpu_only
def test_two_streams_share_a_schedule():
    q, k, v, options = paged([20_000, 700, *IDLE, 3000], heads=(16, 2), sizes=(128, 128))
    options["schedule"] = schedule_for(q, k, v, options)
    queries = [q, 2 * q]
    expected = [check(x, k, v, **options)[0] for x in queries]
    streams = [torch.cuda.Stream() for _ in queries]
    torch.cuda.synchronize()
    results = []
    for stream, x in zip(streams, queries, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # so that both streams' calls are waiting together
            results.append([attentile.attention(x, k, v, **options) for _ in range(30)])
    torch.cuda.synchronize()
    assert_same(results, [[one] * 30 for one in expected])


@gpu_only
def test_each_layer_waits_for_the_one_before():
    q, k, v, options = paged([9000, 700], heads=(8, 2))
    options["workspace"] = workspace_for(q, k, v, **options)

    def layers(between):
        x = q
        for _ in range(16):
            x = attentile.attention(x, k, v, scale=8.0, **options)
            between()
        return x

    expected = layers(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert_same(layers(lambda: None), expected)
