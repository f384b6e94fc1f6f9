"""Head sizes, groups and lengths. Rows are tiled by 128 or 192, and keys by 48 to 208."""

import math

import pytest
import torch

import attentile
from harness import (
    ON_EMULATOR,
    assert_same,
    batched,
    check,
    every_dtype,
    every_tuned_size,
    gpu_only,
    not_emulated,
    randn,
    run,
)

both_maskings = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@every_dtype
@every_tuned_size
@both_maskings
def test_tuned_sizes(dtype, sizes, causal):
    check(*batched(2, 210, 430, heads=(2, 2), sizes=sizes, dtype=dtype), causal=causal)


@every_dtype
@pytest.mark.parametrize(
    "sizes",
    [(1, 1), (8, 8), (20, 3), (40, 40), (72, 72), (80, 80), (96, 96), (100, 131), (160, 160),
     (136, 128), (64, 256), (256, 8), (255, 249)],
    ids=str,
)  # fmt: skip
def test_other_sizes(dtype, sizes):
    check(*batched(1, 90, 150, sizes=sizes, dtype=dtype), causal=True)


@both_maskings
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 8, 16, 71, 130, 200, 256])
def test_groups(group, causal):
    queries = max(300 // group, 5)
    check(*batched(2, queries, 170, heads=(2 * group, 2)), causal=causal)


@both_maskings
@pytest.mark.parametrize(
    "length", [1, 2, 63, 64, 65, 127, 128, 129, 144, 145, 191, 192, 193, 197, 208, 209, 385]
)
def test_lengths_round_tile_edges(length, causal):
    check(*batched(2, length, length, heads=(2, 2)), causal=causal)


@both_maskings
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128)], ids=["64", "128"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (3, 257), (2, 5), (5, 2), (450, 70)])
def test_unequal_lengths(queries, keys, sizes, causal):
    check(*batched(2, queries, keys, heads=(4, 2), sizes=sizes), causal=causal)


@every_dtype
@every_tuned_size
def test_rows_of_many_key_tiles(dtype, sizes):
    check(*batched(1, 70, 1333, sizes=sizes, dtype=dtype), causal=True)


@both_maskings
def test_many_tiles_both_ways(causal):
    check(*batched(1, 1153, 1153, heads=(2, 2)), causal=causal)


@gpu_only
@every_dtype
@every_tuned_size
@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "options"),
    [
        (1, 4099, (24, 24), {}),
        (1, 8999, (16, 2), {"causal": True}),
        (2, 4096, (16, 2), {"causal": True, "window": (127, 0)}),
        (1, 4321, (21, 3), {"causal": True, "softcap": 20.0}),
        (48, 197, (12, 12), {}),
    ],
    ids=["full", "causal", "window", "softcap", "short"],
)
def test_several_tiles_on_every_multiprocessor(dtype, sizes, batch, tokens, heads, options):
    check(*batched(batch, tokens, tokens, heads=heads, sizes=sizes, dtype=dtype), **options)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"),
    [(0, 5, 5, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 0, 0, 2), (2, 5, 5, 0)],
)
@pytest.mark.parametrize("sizes", [(64, 64), (20, 12)], ids=str)
def test_empty_axes(batch, queries, keys, heads, sizes):
    q, k, v = batched(batch, queries, keys, heads=(heads, 1), sizes=sizes)
    out, lse = run(q, k, v, causal=True)
    assert_same(out, q.new_zeros(batch, queries, heads, sizes[1]))
    assert_same(lse, randn(batch, heads, queries).fill_(-math.inf))
    check(q, k, v, sinks=randn(heads), mask=randn(queries, keys), key_bias=randn(batch, keys))


def test_last_of_a_large_batch_is_as_it_is_alone():
    batch, heads = (150, (16, 1)) if ON_EMULATOR else (8300, (16, 16))
    q, k, v = batched(batch, 1, 1, heads=heads, sizes=(128, 128))
    out, lse = run(q, k, v)
    assert_same(out, v.expand_as(out))
    torch.testing.assert_close(lse[-1:], check(q[-1:], k[-1:], v[-1:])[1])


@not_emulated
@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(batch, heads):
    check(*batched(batch, 2, 3, heads=(heads, heads), sizes=(8, 8)), causal=True)


def test_output_alone_is_a_contiguous_tensor():
    q, k, v = batched(2, 40, 50, sizes=(64, 24))
    out = attentile.attention(q, k, v)
    assert out.is_contiguous()
    assert_same(out, check(q, k, v)[0])
