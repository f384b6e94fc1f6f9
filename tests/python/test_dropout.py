"""Dropout: its pattern, its gradients, and its use of PyTorch's generator."""

import math

import pytest
import torch

import attentile
from attentile import _dropout
from attentile._attention import attention_with_seed
from attentile._reference import assert_accurate, assert_gradients_accurate
from gradients import check_gradients, keep_mask, random_d_out
from harness import (
    DEVICE,
    ON_GPU,
    assert_same,
    batched,
    every_dtype,
    every_tuned_size,
    gpu_only,
    lengths,
    packed,
    run,
)


def weight_revealing(batch, queries, keys, heads=(4, 2)):
    """Inputs whose output is the matrix of weights, all equal before dropout."""
    q, k, v = batched(batch, queries, keys, heads=heads, sizes=(64, keys))
    return q * 0, k, v.copy_(torch.eye(keys, device=DEVICE)[:, None])


def generator_state():
    return torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state()


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.5, 0.97])
@pytest.mark.parametrize("word", [0, -1, 0x1234_5678_9ABC_DEF0])
def test_both_passes_keep_exactly_the_keep_mask(dropout, word):
    q, k, v = weight_revealing(2, 200, 200, heads=(2, 2))
    seed = lengths([word], torch.int64)
    keep = keep_mask(seed, q, k, {"dropout": dropout})
    out = attention_with_seed(seed, q, k, v.requires_grad_(), dropout=dropout)
    assert_same(out.transpose(1, 2) != 0, keep)
    (d_v,) = torch.autograd.grad(out, v, v.detach())
    assert_same(d_v.permute(0, 2, 3, 1) != 0, keep)


@pytest.mark.parametrize("dropout", [0.05, 0.5, 0.9])
def test_share_that_is_dropped(dropout):
    dropped = (attentile.attention(*weight_revealing(2, 256, 256), dropout=dropout) == 0).float()
    assert dropped.mean().item() == pytest.approx(dropout, abs=0.005)
    for axis in range(4):
        centred = dropped.movedim(axis, 0).flatten(1) - dropout
        sigma = math.sqrt(dropout * (1 - dropout) / centred.shape[1])
        assert centred.mean(1).abs().max() < 5.5 * sigma, f"uneven along axis {axis}"
        correlation = (centred[1:] * centred[:-1]).mean() / (dropout * (1 - dropout))
        assert correlation.abs() < 0.01, f"neighbours along axis {axis} agree"


@every_dtype
@every_tuned_size
def test_results_and_gradients(dtype, sizes):
    check_gradients(*batched(1, 150, 270, sizes=sizes, dtype=dtype), dropout=0.3, causal=True)


@pytest.mark.memcheck
def test_pattern_counts_within_each_sequence_and_ignores_offsets():
    q, k, v, layout = packed([70, 0, 1, 131], [140, 20, 150, 90], heads=(6, 2))
    check_gradients(q, k, v, dropout=0.5, window=(60, 9), q_offset=7, k_offset=3, **layout)


def test_pytorchs_generator_decides():
    inputs = batched(1, 20, 40)
    torch.manual_seed(5)
    first, second = run(*inputs, dropout=0.5), run(*inputs, dropout=0.5)
    assert not torch.equal(first[0], second[0])
    assert_same(first[1], second[1])
    torch.manual_seed(5)
    assert_same([run(*inputs, dropout=0.5), run(*inputs, dropout=0.5)], [first, second])


def test_generator_is_left_alone_without_a_dropout_run():
    inputs = batched(1, 20, 40)
    before = generator_state()
    assert_same(run(*inputs, dropout=0), run(*inputs))
    assert attentile.is_supported(*inputs, dropout=0.5)
    assert_same(generator_state(), before)


@gpu_only
def test_each_replay_draws_anew_and_its_backward_matches():
    inputs = [x.requires_grad_() for x in weight_revealing(2, 200, 64)]
    q, _, v = inputs
    q.detach().normal_()
    d_out = random_d_out(q, v)

    def step():
        out = attentile.attention(*inputs, dropout=0.5)
        return out.detach(), dict(zip("qkv", torch.autograd.grad(out, inputs, d_out), strict=True))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, gradients = step()
    patterns = []
    for _ in range(2):
        graph.replay()
        patterns.append(out.transpose(1, 2) != 0)
        options = {"dropout": 0.5, "keep": patterns[-1]}
        assert_accurate(out, *inputs, **options)
        assert_gradients_accurate(gradients, d_out, *inputs, **options)
    assert (patterns[0] == patterns[1]).float().mean().item() == pytest.approx(0.5, abs=0.02)


def test_drawn_seed_is_the_one_that_attention_draws():
    inputs = batched(1, 20, 40)
    torch.manual_seed(5)
    expected = attentile.attention(*inputs, dropout=0.5)
    torch.manual_seed(5)
    assert_same(attention_with_seed(_dropout.draw_seed(DEVICE), *inputs, dropout=0.5), expected)
