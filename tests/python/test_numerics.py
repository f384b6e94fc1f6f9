"""Scores at the edges of the softmax's range."""

import math

import pytest
import torch

from attentile import _reference
from harness import (
    DEVICE,
    assert_same,
    batched,
    check,
    coin,
    every_dtype,
    every_tuned_size,
    packed,
    randn,
    run,
)


def with_scores(profile, queries=70, **shape):
    """Inputs whose scores at scale 1 are `profile` along the keys, plus a little noise."""
    q, k, v = batched(1, queries, len(profile), **shape)
    q, k = q / 8, k / 2
    q[..., 0] = 1
    k[0, :, :, 0] = profile[:, None]
    return q, k, v


def check_closely(q, k, v, **options):
    """Plain 16-bit attention is lost among large scores, which leaves the usual rule toothless."""
    out, _ = check(q, k, v, **options)
    if q.dtype != torch.float32:
        limit = torch.finfo(q.dtype).eps * v.abs().max().item()
        exact, _ = _reference.attention(q, k, v, **options)
        torch.testing.assert_close(out.double(), exact, rtol=0, atol=limit)


KEY = torch.arange(900.0)
PROFILES = {
    "creeping up": KEY / 100,
    "rising": KEY / 20,
    "rising steeply": KEY * 2,
    "falling": -KEY / 20,
    "falling steeply": -KEY * 2,
    "steps": 5.4 * (KEY // 128),
    "sawtooth": KEY % 200 / 4,
    "spike at the start": 60.0 * (KEY == 0),
    "spike in the middle": 60.0 * (KEY == 431),
    "spike at the end": 11.0 * (KEY == 899),
    "all far below zero": KEY * 0 - 3000,
    "all far above zero": KEY * 0 + 3000,
}


@every_dtype
@pytest.mark.parametrize("general", [False, True], ids=["plain", "with-bias"])
@pytest.mark.parametrize("profile", PROFILES)
def test_score_profiles(profile, general, dtype):
    q, k, v = with_scores(PROFILES[profile].to(DEVICE), queries=60, dtype=dtype)
    check_closely(q, k, v, scale=1.0, key_bias=randn(1, 900) if general else None)


@every_tuned_size
def test_rows_of_one_tile_rise_and_fall_apart(sizes):
    q, k, v = with_scores(KEY.to(DEVICE) / 8, sizes=sizes)
    q[..., 0] = randn(1, 70, 2) * coin(1, 70, 2, heads=0.1)
    check_closely(q, k, v, scale=1.0, causal=True)


@every_tuned_size
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"scale": -1.0}], ids=str)
def test_huge_equal_scores_give_the_values(sizes, options):
    q, k, v = (x.fill_(133120) for x in batched(1, 70, 300, sizes=sizes))
    out, _ = check(q, k, v, **options)
    assert_same(out, torch.full_like(out, 133120))


@every_dtype
@pytest.mark.parametrize("factor", [8, 200])
def test_large_random_scores(dtype, factor):
    q, k, v = batched(1, 70, 500, dtype=dtype)
    check(q * factor, k * factor, v, causal=True)


def test_huge_scores_pick_the_best_key():
    q, k, v = with_scores(torch.randperm(256, device=DEVICE).float())
    q[..., 1:] = 0
    out, _ = check(q * 2.0**40, k * 2.0**20, v)
    assert_same(out, v[:, k[0, :, 0, 0].argmax()].expand_as(out))


def test_largest_fp16_values_do_not_overflow():
    q, k, v = batched(1, 70, 600, dtype=torch.float16)
    check(q * 0, k, v.fill_(torch.finfo(torch.float16).max))


@every_dtype
def test_constant_values_over_a_long_row(dtype):
    q, k, v = batched(1, 8, 8192, dtype=dtype)
    v.fill_(1)[..., 5] = 0
    out, _ = check(q * 2, k, v)
    assert not out[..., 5].any()
    assert (out[..., :5].float() - 1).abs().max() <= max(torch.finfo(dtype).eps, 1e-5)


@every_dtype
def test_one_key_gives_its_value_exactly(dtype):
    q, k, v = batched(1, 200, 200, heads=(2, 2), dtype=dtype)
    assert_same(run(q, k, v, window=(0, 0))[0], v)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_live_data_reaches_the_output(name):
    inputs = dict(zip("qkv", batched(1, 70, 300), strict=True))
    inputs[name][0, 33, 0, 7] = math.nan
    out, _ = run(**inputs)
    assert out[0, 33, 0, 7].isnan()


@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
def test_repeated_calls_give_the_same_bits(is_packed, monkeypatch):
    tokens, heads, repeats = (2000, (16, 4), 100) if DEVICE.type == "cuda" else (200, (4, 2), 4)
    q, k, v, options = packed([tokens, 31, tokens // 2], [tokens, 300, tokens // 2], heads=heads)
    if not is_packed:
        q, k, v, options = q[None], k[None], v[None], {}
    expected = run(q, k, v, causal=True, **options)
    for repeat in range(repeats):
        monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", str(repeat))
        assert_same(run(q, k, v, causal=True, **options), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (512, 512)], ids=str)
def test_each_row_follows_its_own_rise(sizes, dtype):
    """Weights stay small, outgrow FP16 or overflow FP32, and no row's bits feel another's."""
    q, k, v = batched(1, 48, 700, heads=(1, 1), sizes=sizes, dtype=dtype)
    k[..., 0] = (torch.arange(700, device=k.device) // 150)[:, None]
    rises = torch.tensor([0.0, 2, 4, 7, 13, 100, -100, 9000], device=q.device).repeat(6)
    calm = q.clone()
    q[0, :, 0, 0] = rises * 4
    scale = 0.25 if sizes[0] == 64 else 0.125
    out, _ = check(q, k, v, scale=scale)
    calm[:, 2::8] = q[:, 2::8]
    assert_same(run(calm, k, v, scale=scale)[0][:, 2::8], out[:, 2::8])
