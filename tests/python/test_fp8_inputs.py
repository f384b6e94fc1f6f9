"""Attention on inputs that are already FP8, and with an FP8 output."""

import math

import pytest
import torch

import attentile
from fp8_inputs import LARGEST, as_scale, assert_right, check, stored
from harness import (
    DEVICE,
    HALF_TYPES,
    Guarded,
    assert_same,
    batched,
    coin,
    every_dtype,
    gpu_kernels_only,
    lengths,
    packed,
    randn,
    run,
    starts,
)
from layouts import LAYOUTS
from paging import FP8, draft_tree, paged

memcheck = pytest.mark.memcheck

NAN_BYTE = 0x7F
SCALES = {"q_scale": 1.7, "k_scale": 0.9, "v_scale": 1.3}

# On Hopper each reaches another kernel: (queries, whether the keys are paged).
KINDS = {
    "decode": (3, False),
    "long": (70, False),
    "paged decode": (3, True),
    "paged long": (40, True),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
unpaged_kinds = pytest.mark.parametrize("kind", ["decode", "long"])


def problem(kind, heads=(4, 2), sizes=(64, 64), dtype=FP8):
    """q, k, v and their options, for two sequences of up to 150 keys."""
    queries, is_paged = KINDS[kind]
    if is_paged:
        return paged([150, 77], queries, heads=heads, sizes=sizes, dtype=dtype)
    return *batched(2, queries, 150, heads, sizes, dtype), {}


def assert_same_results(actual, expected):
    assert actual[0].dtype == expected[0].dtype
    assert_same((actual[0].float(), actual[1]), (expected[0].float(), expected[1]))


class GuardedBytes(Guarded):
    FILL = NAN_BYTE


@every_kind
def test_output_is_bfloat16_and_scales_are_1_by_default(kind):
    q, k, v, options = problem(kind)
    expected = check(q, k, v, **options)
    assert_same_results(run(q, k, v, **options), expected)
    assert_same_results(run(q, k, v, q_scale=1.0, **options), expected)


@every_kind
@pytest.mark.parametrize("out_dtype", [*HALF_TYPES, FP8], ids=str)
def test_out_dtype_is_like_an_out_of_that_dtype(out_dtype, kind):
    q, k, v, options = problem(kind)
    options |= SCALES | {"causal": True}
    expected = check(q, k, v, out_dtype, **options)
    assert_same_results(run(q, k, v, out_dtype=out_dtype, **options), expected)


SCALE_FORMS = {
    "number": lambda: 1.6,
    "negative number": lambda: -0.7,
    "zero": lambda: 0.0,
    "0-d": lambda: as_scale(0.6),
    "for each head": lambda: as_scale([0.5, 1.9]),
    "for each sequence": lambda: as_scale([[1.8], [0.4]]),
    "transposed, of every sign": lambda: as_scale([[1.5, -0.8], [0, 0.3]]).T,
}


@unpaged_kinds
@pytest.mark.parametrize("form", SCALE_FORMS)
@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale", "out_scale"])
def test_scale(name, form, kind):
    q, k, v, _ = problem(kind)
    out_dtype = FP8 if name == "out_scale" else torch.bfloat16
    check(q, k, v, out_dtype, causal=True, **SCALES | {name: SCALE_FORMS[form]()})


@every_kind
def test_every_scale_differs_by_sequence_and_head(kind):
    q, k, v, options = problem(kind)
    scales = {name: 0.5 + randn(2, 2).abs() for name in (*SCALES, "out_scale")}
    check(q, k, v, FP8, **scales, **options)


@unpaged_kinds
def test_inputs_that_fill_the_range(kind):
    """As a quantiser leaves them, so that the stored dot products are in the millions."""
    real = problem(kind, sizes=(128, 128), dtype=torch.float32)[:3]
    steps = [x.abs().max() / LARGEST for x in real]
    inputs = [stored(x, step).to(FP8) for x, step in zip(real, steps, strict=True)]
    check(*inputs, torch.float16, **dict(zip(SCALES, steps, strict=True)))


@every_kind
@pytest.mark.parametrize(
    "sizes", [(16, 16), (48, 80), (128, 128), (192, 128), (208, 144), (256, 256)], ids=str
)
def test_head_size(sizes, kind):
    q, k, v, options = problem(kind, (2, 1), sizes)
    check(q, k, v, causal=True, **SCALES, **options)


@unpaged_kinds
@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (8, 1)], ids=str)
def test_query_heads_share_the_scale_of_their_key_head(heads, kind):
    q, k, v, _ = problem(kind, heads)
    check(q, k, v, q_scale=torch.linspace(2, -1, heads[1], device=DEVICE))


OPTIONS = {
    "scale": lambda queries: {"scale": -0.2},
    "top left": lambda queries: {"causal": True, "align": "top_left"},
    "window": lambda queries: {"window": (37, 5)},
    "chunk and offsets": lambda queries: {"chunk": 48, "q_offset": 9, "k_offset": 2},
    "rows without keys": lambda queries: {"causal": True, "seqlens_k": lengths([0, queries - 2])},
    "sinks": lambda queries: {"sinks": 5 + randn(4), "causal": True},
    "key_mask": lambda queries: {"key_mask": coin(2, 150)},
    "key_bias": lambda queries: {"key_bias": randn(2, 150)},
    "softcap": lambda queries: {"softcap": 2.0},
    "alibi": lambda queries: {"alibi_slopes": randn(4).abs() / 10},
    "boolean mask": lambda queries: {"mask": coin(queries, 150)},
    "16-bit mask": lambda queries: {"mask": randn(4, queries, 150, dtype=torch.bfloat16)},
    "batch_invariant": lambda queries: {"batch_invariant": True},
}


@unpaged_kinds
@pytest.mark.parametrize("option", OPTIONS)
def test_option(option, kind):
    q, k, v, _ = problem(kind)
    check(q, k, v, **SCALES, **OPTIONS[option](q.shape[1]))


def test_tree_mask():
    q, k, v, options = problem("paged decode")
    check(q, k, v, tree_mask=draft_tree(3), **SCALES, **options)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("is_paged", [False, True], ids=["packed", "paged"])
def test_packed_queries_of_mixed_lengths(is_paged, out_dtype):
    q_lengths, k_lengths, shape = [140, 0, 2, 33], [150, 9, 260, 0], {"heads": (4, 2), "dtype": FP8}
    q, k, v, options = (
        paged(k_lengths, q_lengths, padding=5, **shape)
        if is_paged
        else packed(q_lengths, k_lengths, **shape)
    )
    names = (*SCALES, "out_scale") if out_dtype == FP8 else SCALES
    options |= {name: 0.5 + randn(4, 2).abs() for name in names}
    check(q, k, v, out_dtype, causal=True, **options)


@pytest.mark.parametrize("out_dtype", [torch.float16, FP8], ids=str)
@pytest.mark.parametrize("num_splits", [0, 3, 20])
def test_split_keys(num_splits, out_dtype):
    q, k, v = batched(1, 2, 1500, dtype=FP8)
    options = SCALES | ({"out_scale": 0.01} if out_dtype == FP8 else {})
    check(q, k, v, out_dtype, num_splits=num_splits, **options)


@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 40, 0)], ids=str)
def test_empty(shape):
    q, k, v = batched(*shape, dtype=FP8)
    out, lse = run(q, k, v, out_dtype=FP8, out_scale=0.5, **SCALES)
    assert (out.shape, out.dtype) == (q.shape, FP8)
    assert not out.float().any()
    assert lse.isneginf().all()


@unpaged_kinds
@memcheck
def test_dead_memory_may_hold_nan(kind):
    q, k, v, _ = problem(kind)
    used_queries = q.shape[1] - 2
    options = SCALES | {
        "key_mask": coin(2, 150, heads=0.8),
        "seqlens_k": lengths([131, 37]),
        "seqlens_q": lengths([used_queries] * 2),
    }
    dead = ~options["key_mask"] | (torch.arange(150, device=DEVICE) >= lengths([[131], [37]]))

    def fill(byte):
        q.view(torch.uint8)[:, used_queries:] = byte
        k.view(torch.uint8)[dead] = v.view(torch.uint8)[dead] = byte

    fill(0)
    expected = check(q, k, v, **options)
    fill(NAN_BYTE)
    assert_same(run(q, k, v, **options), expected)


@gpu_kernels_only
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "rearranges"),
    [
        (256, 1, 8192, False),
        (64, 64, 131072, False),
        (1, 512, 131072, True),
        (64, 8192, 8192, True),
    ],
)
def test_a_big_cache_is_not_copied_for_few_queries(batch, queries, keys, rearranges):
    one = torch.zeros(128, device=DEVICE).to(FP8)
    q, cache = one.expand(batch * queries, 32, 128), one.expand(batch, keys, 8, 128)
    plan = attentile.explain(q, cache, cache, cu_seqlens_q=starts([queries] * batch))
    assert ("kernel=fp8" in plan) == rearranges


@pytest.mark.parametrize("scale", [1e5, 1e-9])
def test_fp8_output_beyond_the_range_of_fp16_queries(scale):
    q, k, v, _ = problem("decode")
    q = q.to(torch.float16)
    out = attentile.attention(q, k, v, v_scale=scale, out_scale=scale, out_dtype=FP8)
    expected = attentile.attention(q, k, v, out_dtype=FP8)
    assert (out.float() != expected.float()).float().mean() < 0.01  # a few ties fall otherwise


@pytest.mark.parametrize("queries", [1, 40, 130])
def test_values_of_one_give_one(queries):
    """A sum that is truncated as it grows, or that differs from the denominator's, would not."""
    q, k, v = batched(1, queries, 8192, heads=(1, 1), dtype=FP8)
    out = attentile.attention(q, k, torch.ones_like(v), q_scale=2.0)
    assert_same(out, torch.ones_like(out))


@every_kind
@every_dtype
def test_fp8_output_of_wider_inputs(dtype, kind):
    q, k, v, options = problem(kind, dtype=dtype)
    options |= {"causal": True, "out_scale": as_scale([[0.02, -1], [0.5, 0.004]])}
    expected = check(3 * q, k, v, FP8, **options)
    assert_same_results(run(3 * q, k, v, out_dtype=FP8, **options), expected)


@every_kind
def test_fp8_output_of_wider_queries_and_an_fp8_cache(kind):
    q, k, v, options = problem(kind)
    check(q.half(), k, v, FP8, k_scale=3.0, v_scale=0.3, out_scale=0.1, **options)


@every_kind
@pytest.mark.parametrize("sizes", [(24, 24), (64, 72), (512, 512)], ids=str)
def test_fp8_output_of_other_head_sizes(sizes, kind):
    q, k, v, options = problem(kind, (2, 1), sizes, torch.bfloat16)
    check(3 * q, k, v, FP8, out_scale=0.25, **options)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [1.0, 1.5, 1.3125, 0.1875, -40.0])
def test_fp8_output_rounds_to_nearest_even_and_saturates(factor, dtype, queries):
    """With one key the output is its value, here each FP8 number times a factor of few bits."""
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    v = codes.masked_fill(codes % 128 == NAN_BYTE, 0).view(FP8).view(2, 1, 1, 128)
    q, k, _ = (x.zero_() for x in batched(2, queries, 1, (1, 1), (128, 128), dtype))
    real = v.float() * factor / 4
    options = {"v": v, "v_scale": factor / 4} if dtype == FP8 else {"v": real.to(dtype)}
    out = attentile.attention(q, k, out_dtype=FP8, out_scale=0.25, **options)
    expected = stored(real if dtype == FP8 else options["v"].float(), 0.25)
    assert_same(out.float(), expected.expand(out.shape))


@every_kind
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16], ids=str)
@memcheck
def test_fp8_output_is_written_whole_and_nothing_else(dtype, kind):
    q, k, v, options = problem(kind, sizes=(64, 48), dtype=dtype)
    options |= {"seqlens_q": lengths([q.shape[1], 1]), "out_scale": 0.01}
    guarded = GuardedBytes((*q.shape[:-1], 48), torch.uint8, row_margin=16)
    out, lse = run(q, k, v, out=guarded.tensor.view(FP8), **options)
    guarded.assert_margins_untouched()
    assert_right(out, lse, q, k, v, **options)
    assert not out[1, 1:].float().any()


@memcheck
def test_fp8_output_of_tokens_outside_every_sequence_is_zero():
    q, k, v = (x[0] for x in batched(1, 90, 90, dtype=FP8))
    bounds = starts([40, 0, 30], first=7)
    out, _ = check(q, k, v, FP8, cu_seqlens_q=bounds, cu_seqlens_k=bounds, out_scale=0.01)
    assert not out[:7].float().any()
    assert not out[77:].float().any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_of_q_and_out(layout):
    q, k, v = batched(2, 20, 50, dtype=FP8)
    expected = run(q, k, v, out_dtype=FP8, **SCALES)
    out = LAYOUTS[layout](torch.zeros_like(q))
    assert_same_results(run(LAYOUTS[layout](q), k, v, out=out, **SCALES), expected)


@unpaged_kinds
def test_out_may_be_q(kind):
    q, k, v, _ = problem(kind)
    expected = run(q, k, v, out_dtype=FP8, **SCALES)
    assert_same_results(run(q, k, v, out=q, **SCALES), expected)


@every_kind
@pytest.mark.parametrize("out_dtype", [None, FP8], ids=str)
@memcheck
def test_workspace_may_hold_anything(out_dtype, kind):
    q, k, v, options = problem(kind)
    options |= SCALES | {"out_dtype": out_dtype}
    assert attentile.is_supported(q, k, v, **options)
    size = attentile.workspace_bytes(q, k, v, **options)
    memory = torch.full((256 + size + 256,), 0xFF, dtype=torch.uint8, device=DEVICE)
    result = run(q, k, v, workspace=memory[256 : 256 + size], **options)
    assert_same_results(result, run(q, k, v, **options))
    assert (memory[:256] == 0xFF).all()
    assert (memory[-256:] == 0xFF).all()


def test_a_decoding_step_heeds_every_new_argument():
    """Without the LSE, such a call could take the short path, which knows none of them."""
    q, k, v, options = problem("paged decode")
    out = torch.zeros_like(q)
    for queries, extra in [
        (q, {}),
        (q, {"q_scale": 3.0}),
        (q, {"out_dtype": torch.float16}),
        (q.bfloat16(), {"out_dtype": FP8}),
        (q.bfloat16(), {"out": out}),
        (q.bfloat16(), {"out": out, "out_scale": 0.1}),
    ]:
        result = attentile.attention(queries, k, v, **options, **extra).clone()
        expected, _ = run(queries, k, v, **options, **extra)
        assert result.dtype == expected.dtype
        assert_same(result.float(), expected.float())


def sound(dtype=FP8):
    return dict(zip("qkv", batched(2, 5, 7, (4, 2), (16, 16), dtype), strict=True))


WRONG_VALUES = {
    "k has dtype float16; it must be q's, float8_e4m3fn": lambda: (
        sound(torch.float16) | {"q": sound()["q"]}
    ),
    "q has dtype float8_e5m2; it must be": lambda: sound(torch.float8_e5m2),
    "q_scale was given, but q is not float8_e4m3fn": lambda: {
        "q": sound(torch.bfloat16)["q"],
        "q_scale": 1.0,
    },
    "out_scale was given, but the output is not float8_e4m3fn": lambda: {"out_scale": 1.0},
    "q_scale is nan; it must be finite": lambda: {"q_scale": math.nan},
    r"out_scale is 1e\+39; it must be finite": lambda: {"out_scale": 1e39, "out_dtype": FP8},
    "q_scale has dtype float64; it must be float32": lambda: {"q_scale": randn(2).double()},
    r"q_scale has shape \[4\]; .* key heads\] = \[2, 2\]": lambda: {"q_scale": randn(4)},
    r"out_scale has shape \[2, 2, 1\]": lambda: {"out_scale": randn(2, 2, 1), "out_dtype": FP8},
    "q_scale is on meta": lambda: {"q_scale": torch.ones(2, device="meta")},
    "out_dtype is float32; it must be bfloat16, float16 or float8_e4m3fn": lambda: {
        "out_dtype": torch.float32
    },
    "out_dtype is float16; it must be q's, bfloat16, or float8_e4m3fn": lambda: (
        sound(torch.bfloat16) | {"out_dtype": torch.float16}
    ),
    "out_dtype is torch.qint8; it must be torch.bfloat16, ": lambda: {"out_dtype": torch.qint8},
    "out has dtype float32; it must be bfloat16, float16 or float8_e4m3fn": lambda: {
        "out": sound(torch.float32)["q"]
    },
    "out has dtype float16; it must be out_dtype, bfloat16": lambda: {
        "out": sound(torch.float16)["q"],
        "out_dtype": torch.bfloat16,
    },
    "dropout was given with fp8 queries": lambda: {"dropout": 0.1},
}


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_value(message):
    arguments = sound() | WRONG_VALUES[message]()
    for function in (attentile.attention, attentile.explain, attentile.workspace_bytes):
        with pytest.raises(ValueError, match=message):
            function(**arguments)
    assert attentile.is_supported(**arguments) is False


@pytest.mark.parametrize("name", ["q_scale", "out_scale", "out_dtype"])
@pytest.mark.parametrize("value", ["float16", True])
def test_wrong_type(name, value):
    for function in (attentile.attention, attentile.is_supported):
        with pytest.raises(TypeError, match=f"{name} has type {type(value).__name__}; it must be"):
            function(**sound(), **{name: value})


def test_mla_takes_neither_fp8_queries_nor_an_fp8_output():
    q, cache, _ = batched(2, 1, 30, dtype=FP8)
    with pytest.raises(ValueError, match="q has dtype float8_e4m3fn; it must be bfloat16"):
        attentile.mla.decode(q, cache, value_dim=64)
    with pytest.raises(ValueError, match=r"out has dtype float8_e4m3fn; it must be q's, float16$"):
        attentile.mla.decode(q.half(), cache, value_dim=64, out=q)
