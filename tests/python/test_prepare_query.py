"""mla.prepare_query, and vLLM's interface to it."""

import inspect

import pytest
import torch

from attentile import mla
from attentile._bench.prepare_query import PrepareQuery
from attentile._reference import preparation as reference
from attentile.compat import vllm
from harness import (
    DEVICE,
    ON_CPU,
    ON_GPU,
    compiled,
    every_dtype,
    gpu_kernels_only,
    gpu_only,
    randn,
)
from layouts import LAYOUTS
from preparing import (
    FAR_NUMBERS,
    FP8,
    TABLE_ROWS,
    assert_reported,
    assert_same_bits,
    random_bytes,
    random_positions,
    random_table,
)

BF16 = torch.bfloat16
OUTPUTS = ("out", "index_q_out", "index_weights_out")
# The GPU has one kernel for calls that do not fill the card, and one for the rest.
MANY_TOKENS = 1500 if ON_GPU else 60
few_or_many = pytest.mark.parametrize("tokens", [3, MANY_TOKENS], ids=["few", "many"])


def arguments(tokens=3, heads=5, index_heads=6, dtype=BF16, without=(), **options):
    sizes = randn(tokens, index_heads, 1).mul(4).exp2()
    made = {
        "q_rope": randn(tokens, heads, 64, dtype=dtype),
        "positions": random_positions(tokens),
        "rotary_table": random_table(),
        "q_latent": randn(tokens, heads, 512, dtype=dtype),
        "q_scale": torch.tensor([0.007], device=DEVICE),  # some channels saturate
        "index_q": (randn(tokens, index_heads, 128) * sizes.clamp(max=4096)).to(dtype),
        "index_weights": randn(tokens, index_heads, dtype=dtype),
    }
    return {name: x for name, x in made.items() if name not in without} | options


def run(given, function=mla.prepare_query):
    result = function(**given)
    return result if "index_q" in given else (result,)


def guarded_outputs(expected):
    """Outputs inside larger buffers of random bytes, and those buffers."""
    buffers = [
        random_bytes(*(size + 2 for size in x.shape[:-1]), (x.shape[-1] + 32) * x.itemsize)
        for x in expected
    ]
    return inside(buffers, expected), buffers


def inside(buffers, expected):
    return [
        buffer.view(x.dtype)[(*[slice(1, -1)] * (x.dim() - 1), slice(16, -16))]
        for buffer, x in zip(buffers, expected, strict=True)
    ]


def assert_matches(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        reference.assert_same_codes(ours, theirs)
    if len(actual) > 1:
        torch.testing.assert_close(actual[2], expected[2], rtol=0, atol=0, equal_nan=True)


def check(given):
    """Also checks that nothing around the outputs is written."""
    expected = reference.prepare_query(**given)
    outputs, buffers = guarded_outputs(expected)
    wanted = [buffer.clone() for buffer in buffers]
    results = run(given | dict(zip(OUTPUTS, outputs, strict=False)))
    assert all(result is output for result, output in zip(results, outputs, strict=True))
    assert_matches(results, expected)
    for part, result in zip(inside(wanted, expected), results, strict=True):
        part.copy_(result)
    assert all(map(torch.equal, buffers, wanted))
    return results


@pytest.mark.memcheck
@few_or_many
@every_dtype
@pytest.mark.parametrize(
    "without", [(), ("q_scale",), ("q_latent",), ("q_latent", "q_scale")], ids="-".join
)
def test_every_form_of_the_query(without, dtype, tokens):
    check(arguments(tokens, dtype=dtype, without=without, index_interleaved="q_scale" in without))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 128, 64), (17, 16, 32), (40, 7, 3), (3, 0, 9), (3, 9, 0), (0, 4, 4)]
)
def test_any_number_of_tokens_and_heads(shape):
    given = arguments(*shape)
    assert_matches(run(given), check(given))


def test_without_the_indexer():
    check(arguments(without=("index_q", "index_weights")))


@pytest.mark.memcheck
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("weights_dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_types_of_tables_positions_and_weights(weights_dtype, interleaved):
    tables = [random_table(dtype=BF16), random_table(TABLE_ROWS + 9)]
    given = arguments(
        positions=random_positions(3, torch.int32),
        rotary_table=tables[interleaved],
        index_rotary_table=tables[not interleaved],
        index_weights=randn(3, 6, dtype=weights_dtype),
        index_interleaved=interleaved,
        index_weight_scale=-0.3,
        q_scale=0.3,
    )
    check(given)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_quarter_turn_by_hand(interleaved):
    table = torch.tensor([[0.0] * 32 + [1.0] * 32], device=DEVICE)
    x = torch.zeros(1, 1, 128, dtype=BF16, device=DEVICE)
    x[0, 0, [2, 100]] = torch.tensor([3, 56], dtype=BF16, device=DEVICE)
    q, codes, weights = mla.prepare_query(
        x[..., :64],
        positions=torch.zeros(1, dtype=torch.int64, device=DEVICE),
        rotary_table=table,
        index_q=x,
        index_weights=x[:, :, 2],
        index_interleaved=interleaved,
        index_weight_scale=10.0,
    )

    def entries(row):
        return {at: value for at, value in enumerate(row.flatten().float().tolist()) if value}

    assert entries(q) == {3: 3}
    assert entries(codes) == {3 if interleaved else 34: 24, 100: 448}
    assert weights.item() == 3 * 10 / 8


def test_edges_of_quantisation():
    given = arguments(1, 2, 8, index_weights=torch.ones(1, 8, device=DEVICE), index_weight_scale=1)
    given["q_latent"][0, 0, :3] = torch.tensor([torch.inf, -1e30, torch.nan])
    given["index_q"].zero_()
    given["index_q"][0, 1:, 70] = torch.tensor([1e-30, 448, 450, -224, 3e38, torch.inf, torch.nan])
    q, codes, scales = check(given)
    assert q[0, 0, :2].tolist() == [448, -448] and q[0, 0, 2].float().isnan()
    assert scales[0].log2().tolist() == [-22, -22, 0, 1, -1, 120, 120, -22]
    assert codes[0, 6, 70].item() == 448 and codes.float().isnan().sum() == 1


@pytest.mark.parametrize("scale", [0.0, torch.finfo().tiny / 448])
def test_a_scale_with_no_inverse_stores_zeros(scale):
    given = arguments(q_scale=scale)
    given["q_latent"][0] = 0
    assert not run(given)[0].float().any()


def test_an_fp8_out_needs_no_scale():
    given = arguments(without=["q_scale"])
    out = torch.empty(3, 5, 576, dtype=FP8, device=DEVICE)
    assert_same_bits(run(given | {"out": out})[0], run(given | {"q_scale": 1.0})[0])


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_inputs_and_outputs(layout):
    given = arguments()
    expected = run(given)
    given |= {name: torch.zeros_like(x) for name, x in zip(OUTPUTS, expected, strict=True)}
    results = run({name: LAYOUTS[layout](x) for name, x in given.items()})
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)


def test_expanded_inputs():
    given = arguments()
    check(given | {name: given[name][:1].expand_as(given[name]) for name in given})
    check(given | {name: given[name][:, :1].expand_as(given[name]) for name in ("index_weights",)})


@few_or_many
@pytest.mark.parametrize("with_latent", [False, True])
def test_in_place(with_latent, tokens):
    given = arguments(tokens, without=["q_scale"], index_weights=randn(tokens, 6))
    expected = run(given)
    q = torch.cat([given.pop("q_latent"), given["q_rope"]], -1)
    given |= {"q_rope": q[..., 512:], "index_weights_out": given["index_weights"]}
    run(given | ({"q_latent": q[..., :512], "out": q} if with_latent else {"out": q[..., 512:]}))
    assert_same_bits(q, expected[0])
    assert_same_bits(given["index_weights"], expected[2])


def test_out_that_overlaps_another_token():
    given = arguments(40, without=("q_latent", "q_scale"))
    expected = run(given)[0]
    both = torch.cat([given["q_rope"], given["q_rope"][:1]])
    assert_same_bits(run(given | {"q_rope": both[:-1], "out": both[1:]})[0], expected)


def check_bad_position(given, position):
    expected = run(given)
    outputs = [
        random_bytes(*x.shape[:-1], x.shape[-1] * x.itemsize).view(x.dtype) for x in expected
    ]
    outputs[0] = LAYOUTS["offset by 8" if position < 0 else "contiguous"](outputs[0])
    before = [x.clone() for x in outputs]
    given["positions"][1] = position
    given |= dict(zip(OUTPUTS, outputs, strict=True))
    assert_reported("rotary position", lambda: run(given))
    for actual, wanted, old in zip(outputs, expected, before, strict=True):
        wanted[1] = old[1]
        assert_same_bits(actual, old if ON_CPU else wanted)


@pytest.mark.memcheck
@pytest.mark.parametrize("position", [-1, TABLE_ROWS, -(2**32), -(2**63), *FAR_NUMBERS])
def test_bad_position_touches_nothing(position):
    check_bad_position(arguments(), position)


@pytest.mark.memcheck
@few_or_many
@pytest.mark.parametrize("longer", ["rotary_table", "index_rotary_table"])
def test_a_position_must_be_in_both_tables(longer, tokens):
    tables = {"index_rotary_table": random_table(), longer: random_table(2 * TABLE_ROWS)}
    positions = random_positions(tokens, torch.int32)
    check_bad_position(arguments(tokens, positions=positions, **tables), TABLE_ROWS)


@pytest.mark.memcheck
def test_an_empty_table_holds_no_position():
    assert_reported("rotary position", lambda: run(arguments(rotary_table=random_table(0))))


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


MISTAKES = {
    r"q_rope has shape \[3, 64\]": lambda: {"q_rope": zeros(3, 64)},
    r"q_rope has shape \[3, 5, 32\]": lambda: {"q_rope": zeros(3, 5, 32)},
    "q_rope has dtype float64": lambda: {"q_rope": zeros(3, 5, 64, dtype=torch.float64)},
    "q_rope requires grad": lambda: {"q_rope": zeros(3, 5, 64).requires_grad_()},
    "q_latent has shape": lambda: {"q_latent": zeros(3, 4, 512)},
    "q_latent has dtype float16": lambda: {"q_latent": zeros(3, 5, 512).half()},
    "positions has shape": lambda: {"positions": random_positions(2)},
    "positions has dtype": lambda: {"positions": zeros(3)},
    "positions is on meta": lambda: {"positions": random_positions(3).to("meta")},
    "rotary_table has shape": lambda: {"rotary_table": zeros(9, 32)},
    "rotary_table has dtype": lambda: {"rotary_table": zeros(9, 64).half()},
    "q_scale has shape": lambda: {"q_scale": zeros(2).float()},
    "q_scale has dtype": lambda: {"q_scale": zeros(1)},
    "q_scale is inf": lambda: {"q_scale": torch.inf},
    "q_scale was given, but out": lambda: {"out": zeros(3, 5, 576)},
    "out has shape": lambda: {"out": zeros(3, 5, 64, dtype=FP8)},
    "out has strides": lambda: {"out": zeros(1, 5, 576, dtype=FP8).expand(3, -1, -1)},
    "index_q has shape": lambda: {"index_q": zeros(3, 128)},
    "index_weights has shape": lambda: {"index_weights": zeros(3, 6, 1)},
    "index_weights was given without": lambda: {"index_q": None},
    "index_q was given without": lambda: {"index_weights": None},
    "index_q_out has dtype": lambda: {"index_q_out": zeros(3, 6, 128)},
    "index_weights_out has dtype": lambda: {"index_weights_out": zeros(3, 6)},
    "index_weight_scale is 1e": lambda: {"index_weight_scale": 1e60},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        run(arguments() | MISTAKES[message]())


@pytest.mark.parametrize("name", ["q_rope", "q_scale", "index_q", "index_interleaved", "out"])
def test_wrong_types_are_named(name):
    with pytest.raises(TypeError, match=f"{name} has type str"):
        run(arguments() | {name: "text"})


@gpu_kernels_only
def test_the_gpu_refuses_fp32():
    with pytest.raises(NotImplementedError, match="takes bf16 or fp16"):
        run(arguments(dtype=torch.float32))


def test_autograd_sees_the_write():
    given = arguments(without=("q_latent", "q_scale"))
    product = randn(1).requires_grad_() * given["q_rope"]
    run(given | {"out": given["q_rope"]})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_equals_eager(dynamic, fresh_compiler):
    given = arguments()
    results = run(given, compiled(mla.prepare_query, dynamic=dynamic))
    for actual, expected in zip(results, run(given), strict=True):
        assert_same_bits(actual, expected)


@gpu_only
def test_graph_replays_with_positions_that_the_kernel_before_writes():
    """That kernel lets the next one start early, which then guesses the old positions."""
    given = arguments(16, 16, 64)
    positions = torch.zeros(4096, 1, 64, dtype=BF16, device=DEVICE)
    source = torch.zeros_like(positions)
    no_turn = torch.tensor([[1.0] * 32 + [0.0] * 32], device=DEVICE)
    first_row = torch.zeros(len(source), dtype=torch.int32, device=DEVICE)
    # Numbers this small have the bits of subnormal BF16, which turning by 0 keeps.
    given["positions"] = positions.view(torch.int64).flatten()[-16:]
    run(given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mla.prepare_query(source, positions=first_row, rotary_table=no_turn, out=positions)
        results = run(given)
    for _ in range(20):
        new_positions = random_positions(16)
        source.view(torch.int64).flatten()[-16:] = new_positions
        graph.replay()
        assert_matches(results, reference.prepare_query(**given | {"positions": new_positions}))


@gpu_only
def test_offsets_past_32_bits():
    given = arguments(2, 128, 64)
    for name in ("q_rope", "q_latent", "index_q", "index_weights", "positions"):
        given[name] = given[name][:1].expand(60_000, *given[name].shape[1:])
    for result in run(given):
        assert_same_bits(result[-1], result[0])


def test_the_benchmark_checks_its_results():
    row = PrepareQuery("small", tokens=4, hq=2, indexer_heads=4, device=DEVICE.type)
    inputs = row.make_inputs(torch.Generator(DEVICE))
    results = row.contenders()["attentile"](inputs)
    row.check("attentile", inputs, results)
    moved = [
        *results,
        *(inputs[name] for name in ("q_rope", "q_latent", "index_q", "index_weights")),
    ]
    assert row.traffic_bytes == sum(x.nbytes for x in moved)
    results[1].view(torch.uint8)[-1, -1, -1] ^= 0x20
    with pytest.raises(AssertionError, match="codes differ"):
        row.check("attentile", inputs, results)


def test_vllm_signatures():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return ", ".join(str(p.replace(annotation=p.empty)) for p in found)

    assert parameters(vllm.fused_q_cutedsl) == (
        "positions, q_pe, rope_cache, ql_nope, q_scale, mqa_output, idx_q, idx_rope_cache, "
        "idx_weights, idx_weights_softmax_scale, idx_weights_head_scale, idx_q_fp8, "
        "idx_weights_out, has_indexer=True, index_rope_interleave=True, quantize_mqa=True"
    )
    assert parameters(vllm.is_fused_q_cutedsl_supported) == (
        "q_pe, index_q, ql_nope, has_indexer, quantize_mqa"
    )


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(
    ("has_indexer", "interleave"), [(False, True), (True, False), (True, True)]
)
def test_vllm_flags(has_indexer, interleave, quantize):
    given = arguments(index_rotary_table=random_table(dtype=BF16), index_interleaved=interleave)
    used = given if quantize else given | {"q_latent": None, "q_scale": None}
    expected = reference.prepare_query(**used)
    outputs = [torch.zeros_like(x) for x in expected]
    assert vllm.is_fused_q_cutedsl_supported(
        given["q_rope"], given["index_q"] if has_indexer else None, given["q_latent"],
        has_indexer=has_indexer, quantize_mqa=quantize,
    )  # fmt: skip
    result = vllm.fused_q_cutedsl(
        given["positions"], given["q_rope"], given["rotary_table"], given["q_latent"],
        given["q_scale"], outputs[0], given["index_q"], given["index_rotary_table"],
        given["index_weights"], 128**-0.5, 6**-0.5, *outputs[1:], has_indexer, interleave, quantize,
    )  # fmt: skip
    assert result is None
    untouched = [torch.zeros_like(x) for x in expected[1:]]
    assert_matches(outputs, expected if has_indexer else [expected[0], *untouched])


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"q_pe": zeros(3, 5, 32)},
        lambda: {"q_pe": zeros(3, 5, 64).to("meta")},
        lambda: {"ql_nope": zeros(3, 5, 512).half()},
        lambda: {"index_q": None},
        lambda: {"index_q": zeros(3, 6, 64)},
    ],
)
def test_vllm_support_check_refuses(change):
    given = {"q_pe": zeros(3, 5, 64), "index_q": zeros(3, 6, 128), "ql_nope": zeros(3, 5, 512)}
    flags = {"has_indexer": True, "quantize_mqa": True}
    assert vllm.is_fused_q_cutedsl_supported(**given, **flags) is True
    assert vllm.is_fused_q_cutedsl_supported(**given | change(), **flags) is False
