"""Gradients with odd layouts, dead memory and bad lengths."""

import math

import pytest
import torch

import attentile
from attentile._reference import assert_gradients_accurate
from gradients import both_modes, check_gradients, differentiate, random_d_lse, random_d_out
from harness import (
    DEVICE,
    ON_CPU,
    assert_same,
    batched,
    coin,
    every_tuned_size,
    gpu_kernels_only,
    lengths,
    packed,
    randn,
)
from layouts import LAYOUTS


def beyond(used, tokens):
    return torch.arange(tokens, device=DEVICE) >= used[:, None]


def filled(x, dead, value=math.nan):
    return x.masked_fill(dead[..., None, None], value)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_equal_the_clean_call(layout):
    q, k, v = batched(2, 70, 135, heads=(4, 2))
    d_out, d_lse = random_d_out(q, v), random_d_lse(q)
    expected = differentiate(d_out, q, k, v, d_lse=d_lse, causal=True)
    d_lse, *others = (LAYOUTS[layout](x) for x in (d_lse, d_out, q, k, v))
    assert_same(differentiate(*others, d_lse=d_lse, causal=True), expected)


@both_modes
def test_long_rows_with_heads_first(deterministic):
    q, k, v = (LAYOUTS["heads first"](x) for x in batched(2, 70, 1100, heads=(2, 2)))
    gradients = check_gradients(q, k, v, deterministic=deterministic)
    assert [x.stride() for x in gradients.values()] == [x.stride() for x in (q, k, v)]


@pytest.mark.memcheck
@pytest.mark.parametrize("keys", [135, 1100])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (3,), (0, 1, 2), (0, 1, 2, 3)], ids=str)
def test_d_out_with_zero_strides(axes, keys):
    q, k, v = batched(2, 70, keys)
    shape = [1 if axis in axes else size for axis, size in enumerate(q.shape)]
    d_out, d_lse = randn(*shape, dtype=q.dtype).expand(q.shape), randn(1).expand(2, 2, 70)
    check_gradients(q, k, v, d_out=d_out, d_lse=d_lse)


def test_backward_of_a_sum_reaches_packed_qkv():
    qkv = randn(2, 70, 3, 2, 64, dtype=torch.bfloat16).requires_grad_()
    attentile.attention(*qkv.unbind(2), causal=True).sum().backward()
    q, k, v = (x.contiguous() for x in qkv.unbind(2))
    expected = check_gradients(q, k, v, d_out=torch.ones_like(q), causal=True)
    assert_same(qkv.grad.unbind(2), tuple(expected.values()))


def test_int64_lengths_and_a_tensor_for_max_seqlen():
    q, k, v, layout = packed([70, 5, 130], [90, 140, 130])
    d_out = random_d_out(q, v)
    expected = differentiate(d_out, q, k, v, max_seqlen_q=130, **layout)
    layout = {name: x.long() for name, x in layout.items()} | {"max_seqlen_q": torch.tensor(130)}
    assert_same(differentiate(d_out, q, k, v, **layout), expected)


@every_tuned_size
def test_unused_cache_slots(sizes):
    q, k, v = batched(4, 3, 128, sizes=sizes)
    used, d_out = lengths([32, 64, 96, 48]), random_d_out(q, v)
    dead = beyond(used, 128)
    expected = check_gradients(
        q, filled(k, dead, 0), filled(v, dead, 0), d_out=d_out, seqlens_k=used
    )
    for junk in (math.nan, math.inf):
        k, v = filled(k, dead, junk), filled(v, dead, junk)
        assert_same(differentiate(d_out, q, k, v, seqlens_k=used), expected)


@pytest.mark.parametrize(
    "options", [{}, {"deterministic": True}, {"causal": True}, {"softcap": 5.0}], ids=str
)
def test_unused_queries_and_keys_of_long_rows(options):
    q, k, v = batched(3, 140, 1100)
    used = {"seqlens_q": lengths([139, 1, 77]), "seqlens_k": lengths([1099, 257, 5])}
    dead_rows, dead_keys = beyond(used["seqlens_q"], 140), beyond(used["seqlens_k"], 1100)
    check_gradients(
        filled(q, dead_rows), filled(k, dead_keys), filled(v, dead_keys),
        d_out=filled(random_d_out(q, v), dead_rows), sinks=randn(2),
        d_lse=random_d_lse(q).masked_fill(dead_rows[:, None], math.nan), **used, **options,
    )  # fmt: skip


@every_tuned_size
def test_keys_under_the_key_mask(sizes):
    q, k, v = batched(2, 70, 300, sizes=sizes)
    dead = coin(2, 300, heads=0.3)
    dead[1, :270] = True
    bias = randn(2, 300).masked_fill(dead, math.nan)
    check_gradients(q, filled(k, dead), filled(v, dead), key_mask=~dead, key_bias=bias, causal=True)


def test_biases_beyond_the_lengths():
    key_bias, mask = randn(1, 200), randn(70, 200)
    key_bias[:, 131:] = mask[:, 131:] = mask[50:] = math.nan
    used = {"seqlens_q": lengths([50]), "seqlens_k": lengths([131])}
    check_gradients(*batched(1, 70, 200), key_bias=key_bias, mask=mask, **used)


def test_d_lse_of_rows_without_keys_is_ignored():
    """A merge of empty states hands such rows NaN."""
    q, k, v = batched(1, 150, 70)
    d_lse = random_d_lse(q)
    d_lse[..., :80] = math.nan
    check_gradients(q, k, v, d_lse=d_lse, causal=True)


@pytest.mark.memcheck
@pytest.mark.parametrize("first", [0, 5])
def test_tokens_outside_every_sequence(first):
    q, k, v = (x[0] for x in batched(1, 946, 946, heads=(1, 1)))
    d_out, key_bias = random_d_out(q, v), randn(946)
    for x in (q, k, v, d_out, key_bias):
        x[:first] = x[944:] = math.nan
    layout = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], lengths([first, 144, 432, 944]))
    for options in ({}, {"key_bias": key_bias}):
        gradients = check_gradients(q, k, v, d_out=d_out, causal=True, **layout, **options)
        assert not any(gradient[944:].any() for gradient in gradients.values())


@pytest.mark.parametrize("keys", [90, 1100])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 5.0}], ids=str)
def test_nan_in_one_packed_sequence_stays_there(options, keys):
    q, k, v, layout = packed([50, 90, 50], [keys] * 3)
    d_out, rows, columns = random_d_out(q, v), slice(50, 140), slice(keys, 2 * keys)
    for x, live in ((d_out, rows), (q, rows), (k, columns), (v, columns)):
        x[: live.start] = x[live.stop :] = math.nan
    gradients = differentiate(d_out, q, k, v, **layout, **options)
    middle = {name: x[None, rows if name == "q" else columns] for name, x in gradients.items()}
    alone = (d_out[None, rows], q[None, rows], k[None, columns], v[None, columns])
    assert_gradients_accurate(middle, *alone, **options)


@pytest.mark.parametrize("size", [40, 64, 136])
def test_nan_around_views(size):
    q, k, v = batched(2, 70, 150, sizes=(size, size))
    clean, views = (random_d_out(q, v), q, k, v), []
    for x in clean:
        batch, tokens, heads, _ = x.shape
        buffer = x.new_full((batch, tokens + 2, heads + 2, size + 16), math.nan)
        views.append(buffer[:, 1:-1, 1:-1, 8:-8].copy_(x))
    assert_same(differentiate(*views), differentiate(*clean))


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["seqlens_q", "seqlens_k"])
@pytest.mark.parametrize("keys", [150, 1100])
def test_bad_used_length_acts_as_empty(name, keys):
    q, k, v = batched(3, 150, keys)
    d_out = random_d_out(q, v)
    with pytest.raises(ValueError, match=name):
        gradients = differentiate(d_out, q, k, v, **{name: lengths([-1, 2**31 - 1, 20])})
        assert not ON_CPU
        assert_gradients_accurate(gradients, d_out, q, k, v, **{name: lengths([0, 0, 20])})
        attentile.check_errors()


@pytest.mark.memcheck
@gpu_kernels_only
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("keys", [40, 1100])
@pytest.mark.parametrize(
    "rest", [[30, 20], [9999, 10000], [-7, 120], [2**31 - 1, -(2**31)]], ids=str
)
def test_bad_starts_act_as_empty(name, keys, rest):
    q, k, v, layout = packed([40] * 3, [keys] * 3)
    d_out = random_d_out(q, v)
    bad = layout | {name: torch.cat([layout[name][:2], lengths(rest)])}
    gradients = differentiate(d_out, q, k, v, **bad)
    with pytest.raises(ValueError, match=name):
        attentile.check_errors()
    assert_gradients_accurate(gradients, d_out, q, k, v, seqlens_q=lengths([40, 0, 0]), **layout)


@gpu_kernels_only
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_starts_spare_gradients_that_an_earlier_launch_made(name):
    """At this size, with a score option, d_k and d_v each take a launch."""
    q, k, v, layout = packed([40] * 3, [40] * 3, sizes=(256, 256))
    d_out = random_d_out(q, v)
    bad = layout | {name: lengths([0, 40, 30, 20])}
    gradients = differentiate(d_out, q, k, v, softcap=20.0, **bad)
    with pytest.raises(ValueError, match=name):
        attentile.check_errors()
    emptied = layout | {"seqlens_q": lengths([40, 0, 0])}
    assert_gradients_accurate(gradients, d_out, q, k, v, softcap=20.0, **emptied)


@pytest.mark.memcheck
@gpu_kernels_only
@pytest.mark.parametrize("tokens", [150, 900])
def test_starts_that_overlap_many_times_count_once(tokens):
    q, k, v, layout = packed([tokens], [tokens], heads=(1, 1))
    d_out = random_d_out(q, v)
    gradients = differentiate(d_out, q, k, v, **dict.fromkeys(layout, lengths([0, tokens] * 8)))
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        attentile.check_errors()
    assert_gradients_accurate(gradients, d_out, q, k, v, **layout)


@gpu_kernels_only
@both_modes
@pytest.mark.parametrize("side", ["q", "k"])
def test_a_sequence_that_lies_over_another_on_one_side_acts_as_empty(side, deterministic):
    q, k, v, layout = packed([300] * 3, [300] * 3, sizes=(64, 64))
    d_out = random_d_out(q, v)
    bad = layout | {f"cu_seqlens_{side}": lengths([0, 300, 0, 300])}
    gradients = differentiate(d_out, q, k, v, deterministic=deterministic, **bad)
    with pytest.raises(ValueError, match=f"cu_seqlens_{side}"):
        attentile.check_errors()
    assert_gradients_accurate(gradients, d_out, q, k, v, seqlens_q=lengths([300, 0, 0]), **layout)


@gpu_kernels_only
@pytest.mark.parametrize("side", ["q", "k"])
def test_too_small_a_max_seqlen_acts_as_empty(side):
    q, k, v, layout = packed([40, 300, 100], [40, 300, 100])
    d_out = random_d_out(q, v)
    gradients = differentiate(d_out, q, k, v, **layout, **{f"max_seqlen_{side}": 299})
    with pytest.raises(ValueError, match=f"max_seqlen_{side}"):
        attentile.check_errors()
    emptied = {f"seqlens_{side}": lengths([40, 0, 100])}
    assert_gradients_accurate(gradients, d_out, q, k, v, **layout, **emptied)
