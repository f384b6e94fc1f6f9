"""Packed sequences and used lengths, good and bad."""

import contextlib
import math
import random

import pytest
import torch

import attentile
from attentile._reference import assert_accurate
from harness import (
    ON_CPU,
    ON_EMULATOR,
    Guarded,
    assert_same,
    batched,
    check,
    coin,
    every_dtype,
    every_tuned_size,
    gpu_kernels_only,
    gpu_only,
    lengths,
    packed,
    randn,
    run,
)


@every_dtype
@every_tuned_size
def test_packed(dtype, sizes):
    q, k, v, layout = packed([70, 0, 1, 150, 9], [200, 30, 129, 150, 0], sizes=sizes, dtype=dtype)
    check(q, k, v, causal=True, **layout)


@pytest.mark.parametrize(
    "options",
    [{}, {"window": (50, 20)}, {"chunk": 64, "align": "top_left"}, {"softcap": 3.0}],
    ids=str,
)
def test_packed_with_options(options):
    q, k, v, layout = packed([140, 3, 77], [140, 260, 31], heads=(6, 2))
    check(q, k, v, sinks=randn(6), **layout, **options)


@pytest.mark.memcheck
def test_packed_with_options_for_each_key_and_sequence():
    q, k, v, layout = packed([140, 3, 77], [141, 260, 31], heads=(4, 2))
    per_key = {"key_mask": coin(432), "key_bias": randn(432)}
    check(q, k, v, alibi_slopes=randn(3, 4).abs() / 10, **per_key, **layout)


def test_queries_and_keys_are_packed_independently():
    q, k, v = batched(3, 50, 160)
    packed_q, packed_k, packed_v, layout = packed([1, 140, 20], [200, 0, 45])
    used = lengths([160, 9, 77])
    check(packed_q, k, v, causal=True, cu_seqlens_q=layout["cu_seqlens_q"], seqlens_k=used)
    check(q, packed_k, packed_v, causal=True, cu_seqlens_k=layout["cu_seqlens_k"])


def test_each_document_is_as_it_is_alone():
    documents = [781, 1267]
    q, k, v, layout = packed(documents, documents, heads=(1, 1))
    options = {"causal": True, "chunk": 512, "window": (300, 0)}
    out, lse = run(q, k, v, **layout, **options)
    for span in (slice(0, 781), slice(781, 2048)):
        alone = (x[None, span] for x in (out, q, k, v))
        assert_accurate(*alone, lse=lse[None, :, span], **options)


def test_empty_sequences_among_long_ones():
    q, k, v, layout = packed(
        [0, 1208, 840, 0], [2538, 1742, 840, 3072], heads=(1, 1), sizes=(256, 256)
    )
    check(q, k, v, causal=True, **layout)


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_packed_sequences(tokens):
    q, k, v = (x[0] for x in batched(1, tokens, tokens))
    check(q, k, v, cu_seqlens_q=lengths([0]), cu_seqlens_k=lengths([0]), sinks=randn(2))


@pytest.mark.parametrize("longest", [3, 40])
def test_thousands_of_short_sequences(longest):
    draw = random.Random(longest)
    count = 1100 if ON_EMULATOR else 5000
    q_lengths, k_lengths = ([draw.randint(0, longest) for _ in range(count)] for _ in "qk")
    q, k, v, layout = packed(q_lengths, k_lengths)
    check(q, k, v, causal=True, max_seqlen_q=longest, max_seqlen_k=longest, **layout)


@gpu_only
@every_tuned_size
def test_long_and_short_sequences_together(sizes):
    documents = [5000, 17, 1, 2300, 0, 640, 129, 3000, *range(1, 200, 7)]
    q, k, v, layout = packed(documents, documents, heads=(16, 4), sizes=sizes)
    check(q, k, v, causal=True, **layout)


@pytest.mark.memcheck
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_used_lengths(align):
    used = {"seqlens_q": lengths([200, 0, 1, 130]), "seqlens_k": lengths([77, 300, 300, 0])}
    out, lse = check(*batched(4, 200, 300), causal=True, align=align, sinks=randn(2), **used)
    assert not out[3].any()
    assert lse[3, :, :130].isfinite().all() and lse[3, :, 130:].isneginf().all()


def test_used_lengths_keep_the_packed_starts():
    q, k, v, layout = packed([150, 40, 90], [150, 260, 31])
    used = {"seqlens_q": lengths([10, 40, 0]), "seqlens_k": lengths([149, 100, 31])}
    check(q, k, v, causal=True, max_seqlen_q=40, max_seqlen_k=149, **used, **layout)


@pytest.mark.memcheck
@pytest.mark.parametrize("first", [0, 3])
def test_rows_outside_every_sequence(first):
    q, k, v = (x[0] for x in batched(1, 946, 946, heads=(1, 1)))
    for x in (q, k, v):
        x[:first] = x[944:] = math.nan
    offsets = lengths([first, 144, 432, 944])
    out, lse = check(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, sinks=randn(1))
    assert not out[944:].any() and lse[:, 944:].isneginf().all()


def test_int64_and_strided_lengths_equal_the_clean_call():
    q, k, v, layout = packed([70, 5, 130], [90, 140, 130])
    layout |= {"seqlens_q": lengths([60, 5, 130]), "seqlens_k": lengths([90, 1, 100])}
    expected = check(q, k, v, **layout)
    for convert in (torch.Tensor.long, lambda x: x.repeat_interleave(2)[1::2]):
        assert_same(run(q, k, v, **{name: convert(x) for name, x in layout.items()}), expected)


def test_max_seqlen_may_be_a_tensor():
    q, k, v, layout = packed([70, 5, 130], [90, 140, 130])
    on_host = {"max_seqlen_q": torch.tensor(130), "max_seqlen_k": torch.tensor(140).int()}
    expected = check(q, k, v, max_seqlen_q=130, max_seqlen_k=140, **layout)
    assert_same(run(q, k, v, **on_host, **layout), expected)
    check(q, k, v, max_seqlen_q=lengths(130), max_seqlen_k=lengths(140), **layout)
    check(q, k, v, max_seqlen_q=2**40, max_seqlen_k=2**40, **layout)


@contextlib.contextmanager
def reported(name):
    """The CPU raises from the call itself. Kernels finish, and `check_errors` raises once."""
    expectation = pytest.raises(ValueError, match=rf"\b{name}")
    with expectation if ON_CPU else contextlib.nullcontext():
        yield
    if not ON_CPU:
        with expectation:
            attentile.check_errors()
    attentile.check_errors()


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["seqlens_q", "seqlens_k"])
@pytest.mark.parametrize("bad", [-1, 151, 2**31 - 1, -(2**31), 2**32 + 5, -(2**32) + 5])
def test_bad_used_length_is_reported_and_acts_as_empty(name, bad):
    q, k, v = batched(3, 150, 150)
    used = lengths([150, bad, 20], torch.int32 if -(2**31) <= bad < 2**31 else torch.int64)
    guarded = Guarded(q.shape)
    with reported(name):
        out, lse = run(q, k, v, out=guarded.tensor, **{name: used})
        assert_accurate(out, q, k, v, lse=lse, **{name: lengths([150, 0, 20])})
    guarded.assert_margins_untouched()


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    "bad",
    [[0, 40, 30, 20], [0, 40, 201, 202], [0, 40, -7, 200], [0, 40, 2**31 - 1, -(2**31)],
     [0, 40, 2**32 + 100, 2**32 + 200]],
    ids=str,
)  # fmt: skip
def test_bad_starts_are_reported_and_act_as_empty(name, bad):
    q, k, v, layout = packed([40, 60, 100], [40, 60, 100])
    layout[name] = lengths(bad, torch.int32 if max(bad) < 2**31 else torch.int64)
    guarded = Guarded(q.shape)
    with reported(name):
        out, lse = run(q, k, v, out=guarded.tensor, **layout)
        assert not out[40:].any() and lse[:, 40:].isneginf().all()
        assert_accurate(out[None, :40], q[None, :40], k[None, :40], v[None, :40])
    guarded.assert_margins_untouched()


@pytest.mark.memcheck
def test_sequence_that_lies_over_an_earlier_one_is_left_out():
    q, k, v, layout = packed([100, 0, 100], [40, 60, 100])
    with reported("cu_seqlens_q"):
        out, lse = run(q, k, v, **layout | {"cu_seqlens_q": lengths([0, 100, 40, 200])})
        assert_accurate(out, q, k, v, lse=lse, seqlens_q=lengths([100, 0, 0]), **layout)


@pytest.mark.memcheck
def test_starts_that_overlap_many_times_stay_in_bounds():
    q, k, v = (x[0] for x in batched(1, 300, 300, heads=(1, 1)))
    zigzag = lengths([0, 300] * 8)
    guarded = Guarded(q.shape)
    with reported("cu_seqlens_q"):
        run(q, k, v, out=guarded.tensor, cu_seqlens_q=zigzag, cu_seqlens_k=zigzag)
    guarded.assert_margins_untouched()


@pytest.mark.parametrize("side", ["q", "k"])
def test_too_small_a_max_seqlen_is_reported(side):
    q, k, v, layout = packed([40, 300, 100], [40, 300, 100])
    with reported(f"max_seqlen_{side}"):
        out, lse = run(q, k, v, **layout, **{f"max_seqlen_{side}": 299})
        emptied = {f"seqlens_{side}": lengths([40, 0, 100])}
        assert_accurate(out, q, k, v, lse=lse, **layout, **emptied)


@gpu_kernels_only
def test_errors_accumulate_until_they_are_read():
    q, k, v = batched(1, 8, 8)
    with torch.inference_mode():
        run(q, k, v, seqlens_q=lengths([9]))
    run(q, k, v, seqlens_k=lengths([-1]))
    run(q, k, v, seqlens_k=lengths([8]))
    with pytest.raises(ValueError, match=r"seqlens_q .*; seqlens_k "):
        attentile.check_errors()
