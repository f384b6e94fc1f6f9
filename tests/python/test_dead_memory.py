"""Memory that a call must ignore may hold anything, and changes no bit of the result."""

import math

import pytest
import torch

from harness import (
    DEVICE,
    assert_same,
    batched,
    check,
    coin,
    every_dtype,
    every_tuned_size,
    lengths,
    packed,
    randn,
    run,
)


def beyond(used, tokens):
    return torch.arange(tokens, device=DEVICE) >= used[:, None]


def filled(x, dead, value):
    return x.masked_fill(dead[..., None, None], value)


@every_dtype
@every_tuned_size
def test_unused_cache_slots(dtype, sizes):
    q, k, v = batched(4, 3, 128, heads=(4, 2), sizes=sizes, dtype=dtype)
    used = lengths([32, 64, 96, 48])
    dead = beyond(used, 128)
    expected = check(q, filled(k, dead, 0), filled(v, dead, 0), seqlens_k=used)
    for junk in (math.nan, math.inf):
        assert_same(run(q, filled(k, dead, junk), filled(v, dead, junk), seqlens_k=used), expected)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (70, 9)}, {"softcap": 5.0}], ids=str
)
def test_unused_queries_and_keys_of_long_rows(options):
    q, k, v = batched(3, 140, 450)
    used = {"seqlens_q": lengths([140, 1, 77]), "seqlens_k": lengths([449, 257, 5])}
    expected = check(q, k, v, **used, **options)
    q = filled(q, beyond(used["seqlens_q"], 140), math.nan)
    k, v = (filled(x, beyond(used["seqlens_k"], 450), math.nan) for x in (k, v))
    assert_same(run(q, k, v, **used, **options), expected)


@every_dtype
@every_tuned_size
def test_keys_under_the_key_mask(dtype, sizes):
    q, k, v = batched(2, 70, 400, sizes=sizes, dtype=dtype)
    dead = coin(2, 400, heads=0.3)
    dead[1, :270] = True
    bias = randn(2, 400)
    expected = check(q, k, v, key_mask=~dead, key_bias=bias, causal=True)
    k, v = (filled(x, dead, math.nan) for x in (k, v))
    bias = bias.masked_fill(dead, math.nan)
    assert_same(run(q, k, v, key_mask=~dead, key_bias=bias, causal=True), expected)


def test_biases_beyond_the_lengths():
    q, k, v = batched(1, 70, 200)
    options = {"seqlens_q": lengths([50]), "seqlens_k": lengths([131])}
    options |= {"key_bias": randn(1, 200), "mask": randn(70, 200)}
    expected = check(q, k, v, **options)
    options["key_bias"][:, 131:] = options["mask"][:, 131:] = options["mask"][50:] = math.nan
    assert_same(run(q, k, v, **options), expected)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 5.0}], ids=str)
def test_nan_in_one_packed_sequence_stays_there(options):
    q, k, v, layout = packed([50, 90, 50], [50, 90, 50])
    out, lse = check(q, k, v, **layout, **options)
    for x in (q, k, v):
        x[:50] = x[140:] = math.nan
    poisoned_out, poisoned_lse = run(q, k, v, **layout, **options)
    assert_same((poisoned_out[50:140], poisoned_lse[:, 50:140]), (out[50:140], lse[:, 50:140]))


@pytest.mark.parametrize("size", [40, 64, 100, 136])
def test_nan_around_views(size):
    clean = batched(2, 70, 150, sizes=(size, size))
    views = []
    for x in clean:
        batch, tokens, heads, _ = x.shape
        buffer = x.new_full((batch, tokens + 2, heads + 2, size + 16), math.nan)
        views.append(buffer[:, 1:-1, 1:-1, 8:-8].copy_(x))
    assert_same(run(*views), check(*clean))


def test_recycled_memory_full_of_ones():
    """Outputs and the workspace come from memory that this fills with 0xFF, as NaN and as -1."""
    q, k, v = batched(3, 150, 200)
    options = {"seqlens_q": lengths([150, 0, 70]), "mask": coin(150, 200), "causal": True}
    expected = check(q, k, v, **options)
    sizes = [2**power for power in range(4, 19)] * 8 + [x.nbytes for x in expected]
    junk = [torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE) for size in sizes]
    del junk
    assert_same(run(q, k, v, **options), expected)
