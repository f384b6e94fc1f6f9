"""fp8_attention's default method, against its model and against exact attention."""

import math

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

from attentile._reference.fp8_accuracy import relative_error
from fp8_harness import METHODS, both_dtypes, check, check_model, every_size, run
from harness import (
    DEVICE,
    HALF_TYPES,
    assert_same,
    batched,
    coin,
    lengths,
    not_emulated,
    packed,
    randn,
    seed_everything,
)
from layouts import LAYOUTS
from test_properties import band_options, draw_side, draw_tensor, every_packing, token_counts


@both_dtypes
@pytest.mark.parametrize(
    "sizes", [(64, 64), (128, 128), (256, 256), (40, 40), (80, 80), (192, 128), (64, 136)], ids=str
)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_head_sizes(causal, sizes, dtype):
    check(*batched(2, 150, 301, sizes=sizes, dtype=dtype), causal=causal)


@pytest.mark.parametrize("heads", [(3, 3), (4, 2), (6, 2), (5, 1), (7, 1), (16, 1)], ids=str)
@pytest.mark.parametrize("size", [64, 256])
def test_groups_of_heads(size, heads):
    q, k, v = batched(1, 70, 200, heads=heads, sizes=(size, size))
    # A step or a mean taken from another head would show.
    for x in (q, k, v):
        x *= torch.linspace(0.5, 1.5, x.shape[2]).to(x)[:, None]
    check(q, k + randn(heads[1], size).to(k), v, causal=True, sinks=randn(heads[0]))


def test_a_group_larger_than_a_tile():
    check(*batched(1, 3, 150, heads=(200, 1)), causal=True)


BANDS = [
    {"causal": True},
    {"causal": True, "align": "top_left"},
    {"window": (70, 0)},
    {"window": (0, 0)},
    {"window": (130, 97), "align": "top_left"},
    {"window": (None, 5)},
    {"chunk": 100},
    {"chunk": 64, "causal": True},
    {"causal": True, "q_offset": 37, "k_offset": 100},
    {"chunk": 90, "window": (50, 50), "q_offset": -20, "k_offset": 13},
]


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize(("queries", "keys", "size"), [(200, 430, 128), (330, 210, 64)])
def test_bands(queries, keys, size, band):
    check(*batched(1, queries, keys, sizes=(size, size)), **band)


@every_size
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_keys_around_the_edges_of_blocks(causal, sizes):
    counts = [1, 2, 31, 33, *(edge + step for edge in (64, 96, 128, 192) for step in (-1, 0, 1))]
    q, k, v, layout = packed([9] * len(counts), counts, sizes=sizes)
    # Each key in turn carries much of some row, so that a single lost key shows.
    last_keys = k[layout["cu_seqlens_k"][1:] - 1]
    q[8::9] = last_keys * (5 / sizes[0] ** 0.5)
    check(q, k, v, causal=causal, **layout)


@every_size
@pytest.mark.parametrize("queries", [1, 63, 65, 127, 128, 129, 191, 192, 193, 385])
def test_queries_around_the_edges_of_tiles(queries, sizes):
    check(*batched(1, queries, 140, heads=(1, 1), sizes=sizes), causal=True, align="top_left")


@both_dtypes
@every_size
def test_packed(sizes, dtype):
    q, k, v, layout = packed([70, 0, 1, 150, 9], [200, 30, 129, 150, 0], sizes=sizes, dtype=dtype)
    check(q, k, v, causal=True, **layout)


@pytest.mark.memcheck
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_used_lengths(align):
    used = {"seqlens_q": lengths([200, 0, 1, 130]), "seqlens_k": lengths([77, 300, 300, 0])}
    check(*batched(4, 200, 300), causal=True, align=align, sinks=randn(2), **used)


def test_used_lengths_keep_the_packed_starts():
    q, k, v, layout = packed([150, 40, 90], [150, 260, 31])
    used = {"seqlens_q": lengths([10, 40, 0]), "seqlens_k": lengths([149, 100, 31])}
    check(q, k, v, causal=True, max_seqlen_q=40, max_seqlen_k=149, **used, **layout)


def test_queries_and_keys_are_packed_independently():
    q, k, v = batched(3, 50, 160)
    packed_q, packed_k, packed_v, layout = packed([1, 140, 20], [200, 0, 45])
    check(packed_q, k, v, cu_seqlens_q=layout["cu_seqlens_q"], seqlens_k=lengths([160, 9, 77]))
    check(q, packed_k, packed_v, causal=True, cu_seqlens_k=layout["cu_seqlens_k"])


def test_many_short_sequences():
    q_lengths, k_lengths = torch.randint(0, 6, (2, 150)).tolist()
    q, k, v, layout = packed(q_lengths, k_lengths)
    check(q, k, v, max_seqlen_q=5, max_seqlen_k=5, **layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_no_bit(layout):
    inputs = batched(2, 70, 150, heads=(4, 2))
    assert_same(run(*map(LAYOUTS[layout], inputs)), run(*inputs))


KEY = torch.arange(2300.0)
PROFILES = {
    "level": KEY * 0,
    "creeping up": KEY / 600,
    "a step after the first total": 1.5 * (KEY >= 1300),
    "a step after the second total": 3.0 * (KEY >= 2190),
    "a spike at the end": 7.0 * (KEY == 2299),
    # As in most language models. A tensor core drops terms under 2^-13 of the sum that they join.
    "a spike at the start": 9.0 * (KEY == 0),
}


@every_size
@pytest.mark.parametrize("profile", PROFILES)
def test_long_rows(profile, sizes):
    """Sums move to FP32 totals about every 1152 keys, and a later maximum must rescale those."""
    q, k, v = batched(1, 20, len(KEY), sizes=sizes)
    # Rows of one tile rise and fall apart.
    q[..., 0] = torch.where(coin(1, 20, 2, heads=0.7), 1, -1) * sizes[0] ** 0.25
    k[0, :, 0, 0] = PROFILES[profile].to(DEVICE) * sizes[0] ** 0.25
    check_model(q, k, v)


@every_size
@pytest.mark.parametrize("padding", [20, 130, 384])
def test_attention_sink_after_left_padding(padding, sizes):
    q, k, v = batched(1, 20, padding + 1000, sizes=sizes)
    q[..., 0] = sizes[0] ** 0.25
    k[0, :, 0, 0] = 0
    k[0, padding, 0, 0] = 9 * sizes[0] ** 0.25
    check_model(q, k, v, key_mask=(KEY[None, : padding + 1000] >= padding).to(DEVICE))


@every_size
@pytest.mark.parametrize("band", [{"causal": True}, {"window": (1200, 0)}], ids=str)
def test_long_rows_with_a_rising_bias(band, sizes):
    q, k, v = batched(1, 70, len(KEY), heads=(1, 1), sizes=sizes)
    check(q, k, v, key_bias=KEY[None].to(DEVICE) / 600, **band)


@every_size
@pytest.mark.parametrize("given", [["key_mask"], ["key_bias"], ["key_mask", "key_bias"]], ids=str)
def test_key_mask_and_bias(given, sizes):
    options = {"key_mask": coin(2, 400, heads=0.7), "key_bias": 2 * randn(2, 400)}
    options["key_mask"][1, :270] = False
    check(*batched(2, 150, 400, sizes=sizes), causal=True, **{x: options[x] for x in given})


@pytest.mark.memcheck
def test_key_mask_and_bias_of_packed_sequences():
    q, k, v, layout = packed([140, 3, 77], [141, 260, 31], heads=(4, 2))
    check(q, k, v, key_mask=coin(432), key_bias=randn(432), **layout)


@every_size
def test_sinks_see_the_means_of_k_and_v(sizes):
    q, k, v = batched(1, 70, 200, heads=(4, 2), sizes=sizes)
    sinks = torch.tensor([-math.inf, 3, 6, 9], device=DEVICE)
    check(q, k + 2 * randn(2, sizes[0]).to(k), v + 3, sinks=sinks)


@both_dtypes
@every_size
def test_lse_restores_a_large_mean_of_k(sizes, dtype):
    q, k, v = batched(2, 70, 200, heads=(4, 2), sizes=sizes, dtype=dtype)
    _, lse = check(q, k + 30 * randn(2, 1, 2, sizes[0]).to(k), v)
    assert lse.std() > 20


@pytest.mark.parametrize("scale", [-0.2, 0.0, 1e-6, 0.25])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_scales(causal, scale):
    q, k, v = batched(1, 150, 200)
    check(q, k + 1, v, scale=scale, causal=causal)


@every_packing
@settings(max_examples=20)
@given(data=st.data())
def test_random_problems(packing, data):
    draw = data.draw
    seed_everything((packing, draw(st.integers(0, 2**16))))
    options = dict(METHODS[draw(st.sampled_from(["default", *METHODS]))])
    widths = [64, 128, 24, 72] + ([] if "repair_tau" in options else [256, 136])
    head_dim, value_dim = draw(st.sampled_from(widths)), draw(st.sampled_from(widths))
    batch, k_heads = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    group, dtype = draw(st.sampled_from([1, 2, 3, 7, 8])), draw(st.sampled_from(HALF_TYPES))

    query_counts = token_counts.map(lambda count: -(-count // group))
    dead_queries, q_options = draw_side(draw, "q", batch, query_counts, "q" in packing)
    dead_keys, k_options = draw_side(draw, "k", batch, token_counts, "k" in packing)
    options |= draw(band_options) | q_options | k_options
    if draw(st.booleans()):
        options["sinks"] = 3 * randn(k_heads * group)
    if draw(st.booleans()):
        options["key_mask"] = coin(*dead_keys.shape, heads=draw(st.sampled_from([0.05, 0.9])))
        dead_keys = dead_keys | ~options["key_mask"]
    if draw(st.booleans()):
        options["key_bias"] = randn(*dead_keys.shape).masked_fill(dead_keys, math.nan)

    q = draw_tensor(draw, dead_queries, k_heads * group, head_dim, dtype)
    k, v = (draw_tensor(draw, dead_keys, k_heads, size, dtype) for size in (head_dim, value_dim))
    note(f"q {q.shape}, k {k.shape}, v {v.shape}, {dtype}, {options}")
    check_model(q, k, v, **options)


def with_outliers(x):
    return x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 0.001)


# How each input is made from Gaussian ones, and SageAttention2's error on it by number of keys, as
# measured on an H200.
INPUTS = {
    "Gaussian": (lambda q, k, v: (q, k, v), {4096: 0.038, 65536: 0.038}),
    "outliers": (lambda *qkv: map(with_outliers, qkv), {4096: 0.035, 65536: 0.035}),
    "sharp, K shifted": (
        lambda q, k, v: (3 * q, k + 4 * torch.randn_like(k[:, :1]), v),
        {4096: 0.038, 65536: 0.040},
    ),
    "V shifted": (lambda q, k, v: (q, k, v + 1), {4096: 0.003, 65536: 0.003}),
}


@pytest.mark.parametrize("keys", [4096, pytest.param(65536, marks=not_emulated)])
@pytest.mark.parametrize("name", INPUTS)
def test_error_is_near_that_of_sage_attention(name, keys):
    make, sage_errors = INPUTS[name]
    # Where a few keys carry a row, rows' errors differ widely: 128 give their mean only to 4%.
    queries = 768 if name in ("outliers", "sharp, K shifted") else 128
    heads = 3 if keys == 4096 else 1
    gaussian = (torch.randn(1, tokens, heads, 128) for tokens in (queries, keys, keys))
    q, k, v = (x.bfloat16() for x in make(*gaussian))
    # On the CPU, and far quicker than the FP64 reference.
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.float().transpose(1, 2) for x in (q, k, v))
    )
    out, _ = run(*(x.to(DEVICE) for x in (q, k, v)))
    assert relative_error(out.cpu(), exact.transpose(1, 2)) <= 1.1 * sage_errors[keys]
