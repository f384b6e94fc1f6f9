"""The gradients of attention with head sizes over 256."""

import math

import pytest
import torch

import attentile
from gradients import check_gradients, differentiate, random_d_lse, random_d_out
from harness import (
    assert_same,
    batched,
    coin,
    every_dtype,
    gpu_only,
    lengths,
    packed,
    randn,
)

WIDE = (512, 512)


@pytest.mark.memcheck
@every_dtype
def test_causal_groups_with_sinks(dtype):
    q, k, v = batched(1, 35, 50, heads=(4, 2), sizes=WIDE, dtype=dtype)
    check_gradients(q, k, v, d_lse=random_d_lse(q), sinks=randn(4), causal=True)


@pytest.mark.parametrize(
    ("sizes", "queries", "keys"), [((576, 512), 3, 300), ((264, 72), 300, 5), ((20, 300), 17, 33)]
)
def test_other_sizes_and_several_steps(sizes, queries, keys):
    check_gradients(*batched(1, queries, keys, heads=(1, 1), sizes=sizes))


def test_score_options():
    q, k, v = batched(2, 18, 40, sizes=(264, 264))
    check_gradients(
        q, k, v, scale=0.1, softcap=2.0, window=(20, 3), alibi_slopes=randn(2).abs() / 8,
        key_bias=randn(2, 40), mask=randn(1, 2, 18, 40),
    )  # fmt: skip


@pytest.mark.memcheck
def test_dead_memory():
    q, k, v = batched(2, 20, 40, heads=(1, 1), sizes=WIDE)
    d_out, visible = random_d_out(q, v), coin(2, 40)
    visible[0, :15] = False  # so the first causal rows have no keys
    k[~visible] = v[~visible] = k[0, 30:] = v[0, 30:] = q[1, 7:] = d_out[1, 7:] = math.nan
    used = {"seqlens_q": lengths([20, 7]), "seqlens_k": lengths([30, 40])}
    check_gradients(q, k, v, d_out=d_out, key_mask=visible, causal=True, **used)


@pytest.mark.memcheck
def test_packed_and_empty_sequences():
    q, k, v, layout = packed([0, 34, 2, 0], [5, 40, 0, 0], heads=(1, 1), sizes=WIDE)
    q, k, v = (torch.cat([x, torch.full_like(x[:2], math.nan)]) for x in (q, k, v))
    check_gradients(q, k, v, **layout)


@pytest.mark.parametrize("shape", [(0, 3, 3), (1, 0, 3), (1, 3, 0), (1, 3, 3, (0, 1))], ids=str)
def test_empty_calls(shape):
    q, k, v = batched(*shape, sizes=WIDE)
    gradients = differentiate(random_d_out(q, v), q, k, v)
    assert_same(list(gradients.values()), [torch.zeros_like(x) for x in (q, k, v)])


def test_runs_repeat(monkeypatch):
    q, k, v = batched(1, 5, 40, sizes=WIDE)
    d_out, results = random_d_out(q, v), []
    for seed in (1, 2):
        monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", str(seed))
        results.append(differentiate(d_out, q, k, v, deterministic=True, num_splits=1))
    assert_same(*results)


@gpu_only
def test_real_size():
    check_gradients(*batched(2, 1500, 1500, heads=(8, 2), sizes=WIDE), causal=True)


def test_dropout_is_refused():
    with pytest.raises(ValueError, match="dropout was given with a head size over 256"):
        attentile.attention(*batched(1, 3, 3, sizes=WIDE), dropout=0.1)
