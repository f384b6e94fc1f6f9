"""fp8_attention's arguments and layouts, and the life of both FP8 operators inside PyTorch."""

import itertools
import math

import pytest
import torch
from torch.autograd import forward_ad

import attentile
from attentile import _fp8
from attentile._ops import Call
from attentile._variants import FP8_ATTENTION, SCALED_ATTENTION, Method, Scaling
from harness import (
    BACKEND,
    DEVICE,
    HALF_TYPES,
    ON_CPU,
    ON_GPU,
    ON_HOPPER,
    Guarded,
    assert_same,
    batched,
    coin,
    compiled,
    gpu_kernels_only,
    gpu_only,
    lengths,
    packed,
    randn,
    run,
)
from layouts import LAYOUTS
from paging import FP8
from refusals import OPERATOR_REFUSAL

pytestmark = pytest.mark.usefixtures("fresh_compiler")

memcheck = pytest.mark.memcheck
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda function: function, compiled], ids=["eager", "compiled"]
)


def run_fp8(q, k, v, **options):
    return attentile.fp8_attention(q, k, v, return_lse=True, **options)


def sound(dtype=torch.bfloat16, sizes=(16, 16)):
    return dict(zip("qkv", batched(2, 5, 7, (4, 2), sizes, dtype), strict=True))


WRONG_VALUES = {
    r"q has shape \[5, 4, 16\]; it must be": lambda: {"q": sound()["q"][0]},
    r"v has shape \[2, 6, 2, 16\]": lambda: {"v": sound()["v"][:, :6]},
    "q has dtype float8_e4m3fn; it must be bfloat16, float16 or float32": lambda: sound(FP8),
    "k has dtype float8_e4m3fn; it must be q's, bfloat16$": lambda: (
        sound(FP8) | {"q": sound()["q"]}
    ),
    "v has dtype float16; it must be k's": lambda: {"v": sound(torch.float16)["v"]},
    "out has dtype float8_e4m3fn; it must be q's, bfloat16$": lambda: {"out": sound(FP8)["q"]},
    r"out has shape \[2, 7, 2, 16\]": lambda: {"out": sound()["k"]},
    "its elements overlap": lambda: {"out": sound()["q"][:1].expand(2, -1, -1, -1)},
    r"key_mask has shape \[2, 5\]": lambda: {"key_mask": coin(2, 5)},
    "scale is inf": lambda: {"scale": math.inf},
    "align is 'left'": lambda: {"align": "left"},
    "qk_dtype is torch.uint8; it must be torch.int8 or torch.float8_e4m3fn": lambda: {
        "qk_dtype": torch.uint8
    },
    "repair_tau is nan": lambda: {"repair_tau": math.nan},
}

WRONG_TYPES = {
    "k has type list; it must be a torch.Tensor": {"k": []},
    "causal has type int; it must be a bool": {"causal": 1},
    "qk_dtype has type str; it must be a torch.dtype": {"qk_dtype": "int8"},
    "smooth_v has type NoneType; it must be a bool": {"smooth_v": None},
    "bit_exp has type int; it must be a bool": {"bit_exp": 1},
    "lazy_rescale has type int; it must be a bool": {"lazy_rescale": 1},
    "diagonal_first has type int; it must be a bool": {"diagonal_first": 1},
    "repair_tau has type bool; it must be a float": {"repair_tau": True},
    r"fp8_attention\(\) got an unexpected keyword argument 'softcap'": {"softcap": 1.0},
}

# The sizes in these messages are the user's own, before any padding.
UNSUPPORTED = {
    "head_dim is 257 and value_dim 20; fp8_attention takes up to 256": lambda: sound(
        sizes=(257, 20)
    ),
    "head_dim is 20 and value_dim 129; repair_tau takes up to 128": lambda: (
        sound(sizes=(20, 129)) | {"repair_tau": 0.0}
    ),
}


def assert_refused(error, message, changes):
    for function in (attentile.fp8_attention, _fp8.explain):
        with pytest.raises(error, match=message):
            function(**sound() | changes)


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_value(message):
    assert_refused(ValueError, message, WRONG_VALUES[message]())


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_wrong_type(message):
    assert_refused(TypeError, message, WRONG_TYPES[message])


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_unsupported(message):
    assert_refused(NotImplementedError, message, UNSUPPORTED[message]())


@gpu_kernels_only
def test_hopper_refuses_float32():
    assert_refused(NotImplementedError, "fp32", sound(torch.float32))


@memcheck
def test_bad_length_is_reported():
    with pytest.raises(ValueError, match="seqlens_k"):
        attentile.fp8_attention(**sound(), seqlens_k=lengths([7, 8]))
        assert not ON_CPU, "the CPU raises from the call"
        attentile.check_errors()


def test_explain_names_the_back_end_and_kernel():
    fields = dict(pair.split("=") for pair in _fp8.explain(**sound()).split())
    assert fields["backend"] == BACKEND.name
    assert fields["kernel"]


def test_each_method_has_a_plan_of_its_own():
    """The problem is the same throughout, so only the method tells the kept plans apart."""
    q, k, v = batched(1, 256, 400, heads=(1, 1))
    v[..., :8] += 5
    methods = [
        {}, {"qk_dtype": FP8}, {"smooth_v": False}, {"bit_exp": True}, {"lazy_rescale": True},
        {"diagonal_first": True}, {"repair_tau": 0.0},
    ]  # fmt: skip
    outs = [attentile.fp8_attention(q, k, v, **method) for method in methods]
    outs.append(attentile.attention(q, k, v))
    assert not any(torch.equal(*pair) for pair in itertools.combinations(outs, 2))
    assert_same(attentile.fp8_attention(q, k, v), outs[0])


@every_layout
@memcheck
def test_layout_of_inputs(layout):
    inputs = dict(zip("qkv", batched(2, 20, 50, heads=(4, 2)), strict=True))
    inputs |= {"sinks": randn(4), "key_mask": coin(2, 50), "key_bias": randn(2, 50)}
    inputs["seqlens_k"] = lengths([50, 31])
    moved = {name: LAYOUTS[layout](x) for name, x in inputs.items()}
    moved["seqlens_k"] = moved["seqlens_k"].long()
    assert_same(run_fp8(**moved), run_fp8(**inputs))


@every_layout
def test_layout_of_packed_inputs(layout):
    q, k, v, options = packed([20, 9], [14, 50])
    assert_same(run_fp8(*map(LAYOUTS[layout], (q, k, v)), **options), run_fp8(q, k, v, **options))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_expanded_inputs(name, axis):
    inputs = sound()
    expanded = inputs[name].narrow(axis, 0, 1).expand_as(inputs[name])
    expected = run_fp8(**inputs | {name: expanded.contiguous()})
    assert_same(run_fp8(**inputs | {name: expanded}), expected)


def test_any_head_size_is_like_one_padded_with_zeros():
    q, k, v = batched(2, 20, 50, sizes=(20, 13))
    padded = (torch.nn.functional.pad(x, (0, -x.shape[-1] % 8)) for x in (q, k, v))
    out, lse = run_fp8(*padded, scale=20**-0.5)
    torch.testing.assert_close(run_fp8(q, k, v), (out[..., :13], lse))


@every_layout
def test_layout_of_out(layout):
    inputs = sound()
    expected = attentile.fp8_attention(**inputs)
    out = LAYOUTS[layout](torch.full_like(expected, torch.nan))
    assert attentile.fp8_attention(**inputs, out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("sizes", [(64, 64), (20, 13)], ids=str)
@memcheck
def test_out_is_written_whole_and_nothing_else(sizes):
    q, k, v = batched(2, 70, 50, sizes=sizes)
    used = lengths([70, 9])
    guarded = Guarded((2, 70, 2, sizes[1]))
    result = run_fp8(q, k, v, seqlens_q=used, out=guarded.tensor)
    guarded.assert_margins_untouched()
    assert_same(result, run_fp8(q, k, v, seqlens_q=used))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_may_be_an_input(name):
    inputs = dict(zip("qkv", batched(1, 150, 150, heads=(1, 1)), strict=True))
    expected = run_fp8(**inputs)
    assert_same(run_fp8(**inputs, out=inputs[name]), expected)


def scaled(q, k, v, **options):
    """The other forward-only operator, with an output that can be compared."""
    out, lse = run(q, k, v, out_dtype=FP8, out_scale=0.01, **options)
    return out.float(), lse


both_operators = pytest.mark.parametrize("attend", [run_fp8, scaled])


@both_operators
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "key_bias"])
def test_a_call_that_needs_a_gradient_raises(name, attend):
    inputs = sound() | {"sinks": randn(4), "key_bias": randn(2, 7)}
    expected = attend(**inputs)
    inputs[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=r"requires grad, but .* is forward only"):
        attend(**inputs)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(attend(**inputs), expected)


@both_operators
def test_other_ways_to_a_derivative_raise(attend):
    q, k, v = sound().values()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="is forward only"):
        attend(forward_ad.make_dual(q, q), k, v)
    with pytest.raises(NotImplementedError, match="is forward only"):
        torch.func.grad(lambda x: attend(x, k, v)[1].sum())(q)
    with pytest.raises(RuntimeError, match="is forward only"):
        compiled(attend)(q.requires_grad_(), k, v)


def test_questions_know_that_a_call_is_forward_only():
    leaf = {"q": sound()["q"].requires_grad_()}
    assert_refused(NotImplementedError, "fp8_attention is forward only", leaf)
    assert_refused(NotImplementedError, "fp8_attention is forward only", {"out": leaf["q"]})
    assert not attentile.is_supported(**sound() | leaf, out_dtype=FP8)
    assert not attentile.is_supported(**sound(FP8), q_scale=randn(2).requires_grad_())


def test_the_default_out_dtype_keeps_gradients():
    q, k, v = sound().values()
    q.requires_grad_()
    assert attentile.is_supported(q, k, v, out_dtype=q.dtype)
    outs = [attentile.attention(q, k, v, out_dtype=dtype) for dtype in (q.dtype, None)]
    assert_same(*(torch.autograd.grad(out.sum(), q) for out in outs))


def test_autograd_notices_that_out_was_overwritten():
    inputs = sound()
    out = torch.ones_like(inputs["q"])
    product = torch.ones_like(out, requires_grad=True) * out
    attentile.fp8_attention(**inputs, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize(
    ("variant", "own"),
    [
        (FP8_ATTENTION, Method(True, True, False, False, False, -1.0)),
        (SCALED_ATTENTION, Scaling(out_dtype=torch.bfloat16)),  # opcheck cannot compare FP8
    ],
    ids=["fp8_attention", "scaled_attention"],
)
def test_opcheck(variant, own, return_lse):
    schema = variant.allocating._schema.arguments
    assert tuple(argument.name for argument in schema) == own._fields + Call._fields
    arguments = (*own, *sound(sizes=(20, 12)).values(), return_lse)
    torch.library.opcheck(variant.allocating, arguments)
    out = torch.zeros_like(variant.allocating(*arguments)[0])
    torch.library.opcheck(variant.into, (out, None, *arguments))


def test_compile_with_every_option():
    q, k, v = batched(2, 20, 40, heads=(4, 2), sizes=(20, 12))
    options = {
        "scale": 0.2, "causal": True, "window": (25, None), "align": "top_left", "chunk": 32,
        "sinks": randn(4), "key_mask": coin(2, 40), "key_bias": randn(2, 40), "q_offset": 3,
        "k_offset": 1, "seqlens_q": lengths([20, 7]), "seqlens_k": lengths([40, 33]),
        "max_seqlen_q": 20, "max_seqlen_k": 40, "sm_margin": 1, "qk_dtype": FP8, "smooth_v": False,
        "bit_exp": True, "lazy_rescale": True, "diagonal_first": True, "repair_tau": 0.5,
    }  # fmt: skip
    assert_same(compiled(run_fp8)(q, k, v, **options), run_fp8(q, k, v, **options))


@both_operators
@torch._dynamo.config.patch(error_on_recompile=True)
def test_dynamic_shapes_compile_once(attend):
    def step(q, k, v, layout):
        return attend(q, k, v, causal=True, max_seqlen_q=q.shape[0], **layout)

    dynamic = compiled(step, dynamic=True)
    for sequences in ([20, 30], [70, 1, 40, 8]):
        inputs = packed(sequences, [n + 11 for n in sequences], heads=(4, 2))
        assert_same(dynamic(*inputs), step(*inputs))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_layers(backend):
    """Nothing but attention is in the graph, since generating other kernels takes long."""

    def layers(q, k, v, k8, v8, used, scale, workspace):
        x, lse = run_fp8(q, k, v, seqlens_k=used)
        x = attentile.attention(x, k8, v8, out_dtype=FP8, out_scale=scale)
        x = attentile.attention(x, k8, v8, q_scale=scale, out_dtype=FP8, workspace=workspace)
        return attentile.attention(x, k8, v8), lse

    mode = {"mode": "reduce-overhead"} if ON_GPU and backend == "inductor" else {}
    step = compiled(layers, backend=backend, **mode)
    q, k, v = batched(2, 20, 50)
    q8, k8, v8 = batched(2, 20, 50, dtype=FP8)
    size = attentile.workspace_bytes(q8, k8, v8, q_scale=1.0, out_dtype=FP8)
    workspace = torch.zeros(size, dtype=torch.uint8, device=DEVICE)
    for length in (10, 50, 49):
        inputs = (q, k, v, k8, v8, lengths([50, length]), randn(1), workspace)
        assert_same(step(*inputs), layers(*inputs))


def test_compile_with_out():
    q, k, v = batched(2, 20, 40)
    buffer = q.new_zeros(2, 30, 2, 64)
    result = compiled(lambda buffer: run_fp8(q, k, v, out=buffer[:, 10:]))(buffer)
    assert_same(result, run_fp8(q, k, v))
    assert_same(buffer[:, 10:], result[0])
    assert not buffer[:, :10].any()


def test_compiled_call_raises_the_eager_error():
    q, k, v = sound().values()
    with pytest.raises(OPERATOR_REFUSAL, match=r"v has shape \[2, 6, 2, 16\]"):
        compiled(run_fp8)(q, k, v[:, :6])


def test_meta_tensors_give_shapes_and_dtypes():
    q, k, v = (x.to("meta") for x in sound(torch.float16, (32, 16)).values())
    fp8 = [x.to(FP8) for x in (q, k, v)]
    for (out, lse), dtype in [
        (run_fp8(q, k, v), torch.float16),
        (run(q, k, v, out_dtype=FP8), FP8),
        (run(*fp8), torch.bfloat16),
        (run(*fp8, q_scale=2.0), torch.bfloat16),
    ]:
        assert (out.shape, out.dtype, lse.shape) == ((2, 5, 4, 16), dtype, (2, 4, 5))


@eager_and_compiled
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_autocast(dtype, wrap):
    q, k, v = sound(torch.float32).values()
    v = v.bfloat16()
    with torch.autocast(DEVICE.type, dtype):
        plan = _fp8.explain(q, k, v)
        result = wrap(run_fp8)(q, k, v)
    cast = [x.to(dtype) for x in (q, k, v)]
    assert plan == _fp8.explain(*cast)
    assert_same(result, run_fp8(*cast))


def test_autocast_leaves_calls_with_out_alone():
    inputs = sound(torch.float16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        result = run_fp8(**inputs, out=torch.empty_like(inputs["q"]))
    assert_same(result, run_fp8(**inputs))


@eager_and_compiled
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_autocast_leaves_fp8_queries_alone_and_sets_the_default_output(dtype, wrap):
    def three(q, k, v, **default):
        return run(q, k, v, **default), run(q, k, v, q_scale=2.0, **default), scaled(q, k, v)

    inputs = sound(FP8)
    with torch.autocast(DEVICE.type, dtype):
        assert attentile.is_supported(**inputs, q_scale=2.0)
        results = wrap(three)(**inputs)
    assert_same(results, three(**inputs, out_dtype=dtype))


@gpu_only
@pytest.mark.parametrize(
    ("attend", "dtype"), [(run_fp8, torch.bfloat16), (scaled, FP8)], ids=["16-bit", "fp8"]
)
def test_one_graph_serves_every_length(attend, dtype):
    """A capture fails on any wait for the device, so this also shows that nothing is read back."""
    q, k, v = batched(3, 1000, 3000, heads=(4, 2), sizes=(128, 128), dtype=dtype)
    options = {"causal": True, "seqlens_q": lengths([1, 2, 3]), "seqlens_k": lengths([4, 5, 6])}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = attend(q, k, v, **options)
    for queries, keys in [
        ([1000] * 3, [3000] * 3),
        ([0, 999, 129], [70, 0, 2049]),
        ([1, 2, 3], [4, 5, 6]),
    ]:
        options["seqlens_q"].copy_(lengths(queries))
        options["seqlens_k"].copy_(lengths(keys))
        graph.replay()
        assert_same(result, attend(q, k, v, **options))


@gpu_only
@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("in_graph", [False, True])
def test_calls_that_overlap_see_none_of_each_others_data(in_graph, return_lse):
    """Each kernel starts before the last has ended, and the allocator reuses one workspace."""
    heads = torch.cuda.get_device_properties(0).multi_processor_count + 8
    sets = [
        [x * size + size for x in batched(1, 64, 2300, heads=(heads, heads))] for size in (1, 2)
    ]
    k, v = (torch.empty_like(x) for x in sets[0][1:])
    none_yet = lengths([0])
    assert ("relays" in _fp8.explain(*sets[0])) == ON_HOPPER

    def attend(q, new_k, new_v):
        attentile.append_kv(k, v, new_k, new_v, seqlens_k=none_yet)
        return attentile.fp8_attention(q, k, v, return_lse=return_lse)

    def alternate():
        return [attend(*inputs) for inputs in 4 * sets]

    expected = []
    for inputs in sets:
        torch.cuda.synchronize()
        expected.append(attentile.fp8_attention(*inputs, return_lse=return_lse))
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = alternate()
        graph.replay()
    else:
        results = alternate()
    for result, alone in zip(results, 4 * expected, strict=True):
        assert_same(result, alone)
