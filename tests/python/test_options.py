"""Each option that changes positions or scores, alone and together."""

import math

import pytest
import torch

from attentile._reference import assert_accurate
from harness import (
    DEVICE,
    assert_same,
    batched,
    check,
    coin,
    every_dtype,
    every_tuned_size,
    lengths,
    randn,
    run,
)

both_alignments = pytest.mark.parametrize("align", ["bottom_right", "top_left"])


def visible_keys(queries, keys, **options):
    """Each row's keys as the kernel sees them, read from an output whose values are one-hot."""
    q, k, _ = batched(1, queries, keys, heads=(1, 1))
    v = torch.eye(keys, dtype=q.dtype, device=DEVICE)[None, :, None]
    out, _ = run(q * 0, k, v, **options)
    return ["".join("x" if seen else "." for seen in row) for row in (out[0, :, 0] > 0).tolist()]


@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({"causal": True}, "xxxx. xxxxx"),
        ({"causal": True}, ".. .. .. x. xx"),
        ({"causal": True, "align": "top_left"}, "x.... xx..."),
        ({"causal": True, "window": (1, 3)}, ".xx.. ..xx. ...xx"),
        ({"window": (0, 1)}, "xx.. .xx. ..xx ...x"),
        ({"window": (None, 1)}, "xx.. xxx. xxxx xxxx"),
        ({"window": (1, -1)}, "xxxx xxxx .xxx ..xx"),
        ({"window": (1, 2)}, ".. .. .. .. x. xx xx xx"),
        ({"chunk": 2}, ".... xx.. xx.. ..xx ..xx"),
        ({"chunk": 3, "q_offset": 2, "k_offset": 2}, "x.... .xxx. .xxx. .xxx. ....x"),
        ({"chunk": 2, "q_offset": -3, "k_offset": -3}, "x... .xx. .xx. ...x"),
        ({"causal": True, "q_offset": 1}, "xx. xxx xxx"),
        ({"causal": True, "k_offset": 1}, "... x.. xx."),
    ],
    ids=str,
)
def test_visibility_as_drawn(options, picture):
    rows = picture.split()
    assert visible_keys(len(rows), len(rows[0]), **options) == rows


def test_right_window_beyond_the_keys_is_still_the_formula():
    q, k, v = batched(1, 8, 2)
    position, key = torch.arange(8, device=DEVICE)[:, None] - 6, torch.arange(2, device=DEVICE)
    out, lse = run(q, k, v, window=(1, 1000))
    assert_accurate(out, q, k, v, lse=lse, mask=(position - 1 <= key) & (key <= position + 1000))


@both_alignments
@pytest.mark.parametrize(("queries", "keys"), [(150, 420), (330, 140)])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": (0, 0)},
        {"window": (31, 17)},
        {"window": (200, None)},
        {"window": (-1, 130)},
        {"window": (2**63 - 1, 2**63 - 1)},
        {"causal": True, "window": (128, 50)},
        {"chunk": 1},
        {"chunk": 100},
        {"chunk": 128, "causal": True},
        {"chunk": 90, "window": (40, 10), "q_offset": -70, "k_offset": 33},
        {"causal": True, "q_offset": 100},
        {"causal": True, "k_offset": 100},
        {"causal": True, "q_offset": 2**40},
        {"causal": True, "k_offset": 2**40},
        {"chunk": 77, "causal": True, "q_offset": 2**50 + 9, "k_offset": 2**50},
        {"window": (2**40 + 60, None), "q_offset": 2**40},
    ],
    ids=str,
)
def test_bands(queries, keys, options, align):
    check(*batched(1, queries, keys), align=align, **options)


@every_dtype
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128)], ids=["64", "128"])
def test_short_window_with_a_group_of_eight(dtype, sizes):
    q, k, v = batched(1, 400, 400, heads=(8, 1), sizes=sizes, dtype=dtype)
    check(q, k, v, causal=True, window=(127, 0), sinks=randn(8))


@every_dtype
@pytest.mark.parametrize("scale", [1.0, 0.01, 0.0, -0.0, -0.3, 1e-30])
def test_scale(dtype, scale):
    check(*batched(1, 150, 300, dtype=dtype), scale=scale, causal=True)


@every_dtype
@pytest.mark.parametrize(("softcap", "scale"), [(0.5, None), (30.0, 2.0), (50.0, None), (5.0, -1)])
def test_softcap(dtype, softcap, scale):
    check(*batched(1, 150, 300, dtype=dtype), softcap=softcap, scale=scale, causal=True)


def test_zero_turns_softcap_and_chunk_off():
    q, k, v = batched(1, 40, 70)
    assert_same(run(q, k, v, softcap=0, chunk=0), run(q, k, v))


@every_dtype
def test_sinks_from_negligible_to_dominant(dtype):
    sinks = torch.tensor([-math.inf, -200, 0, 4, 30, 200], device=DEVICE)
    out, lse = check(*batched(2, 70, 50, heads=(6, 2), dtype=dtype), causal=True, sinks=sinks)
    assert not out[:, :20].any()
    torch.testing.assert_close(lse[..., :20], sinks[:, None].expand(2, 6, 20))


@both_alignments
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(6,), (2, 6)], ids=["shared", "per-sequence"])
def test_alibi(shape, causal, align):
    slopes = 2 ** -(8 * torch.rand(shape, device=DEVICE))
    q, k, v = batched(2, 70, 260, heads=(6, 2))
    check(q, k, v, alibi_slopes=slopes, causal=causal, align=align, q_offset=11, k_offset=4)


def test_alibi_far_from_the_origin():
    q, k, v = batched(1, 70, 260)
    slopes = torch.tensor([0.5, 0.01], device=DEVICE)
    far = run(q, k, v, alibi_slopes=slopes, q_offset=2**45 + 5, k_offset=2**45)
    assert_same(far, check(q, k, v, alibi_slopes=slopes, q_offset=5))


@every_dtype
def test_key_bias(dtype):
    bias = (3 * randn(3, 300)).masked_fill(coin(3, 300, heads=0.2), -math.inf)
    bias[1, :200] = -math.inf
    bias[2] = -math.inf
    check(*batched(3, 70, 300, dtype=dtype), key_bias=bias, softcap=2.0)


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "key_bias", "mask"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_float_options_of_any_type_act_as_float32(name, dtype):
    q, k, v = batched(2, 30, 40)
    value = randn(*{"key_bias": (2, 40), "mask": (30, 40)}.get(name, (2,)), dtype=dtype)
    assert_same(run(q, k, v, **{name: value}), run(q, k, v, **{name: value.float()}))


@pytest.mark.memcheck
@every_dtype
@every_tuned_size
def test_everything_at_once(dtype, sizes):
    q, k, v = batched(2, 90, 330, heads=(6, 2), sizes=sizes, dtype=dtype)
    check(
        q, k, v, scale=0.11, window=(220, 30), chunk=300, softcap=8.0, sinks=randn(6),
        alibi_slopes=randn(2, 6).abs() / 20, key_mask=coin(2, 330, heads=0.9),
        key_bias=randn(2, 330), mask=randn(2, 6, 90, 330, dtype=dtype), q_offset=7, k_offset=-5,
        seqlens_q=lengths([90, 41]), seqlens_k=lengths([301, 330]), max_seqlen_q=90,
        max_seqlen_k=330, sm_margin=1,
    )  # fmt: skip
