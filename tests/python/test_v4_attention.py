"""DeepSeek-V4's attention: which keys a token sees, in every kernel and layout."""

import math

import pytest
import torch

import attentile
from attentile import _v4_attention
from attentile._reference import v4_attention as reference
from attentile._reference.cache_formats import pack_v4
from attentile._reference.preparation import rotary_table, rotate
from harness import (
    DEVICE,
    ON_HOPPER,
    assert_same,
    gpu_kernels_only,
    gpu_only,
    lengths,
    randn,
    starts,
)
from v4_inputs import check, paged, picks, pin, queries, run, serving, stored


def test_the_reference_is_the_models_formula():
    q, kv, compressed = (randn(*shape, 512).double() for shape in ((1, 9, 2), (1, 9), (1, 2)))
    sinks, table = randn(2).double(), rotary_table(9, DEVICE).double()
    p, j = torch.arange(9, device=DEVICE)[:, None], torch.arange(9, device=DEVICE)
    visible = torch.cat([(j <= p) & (j > p - 3), j[:2] < (p + 1) // 4], 1)
    keys = torch.cat([kv[0], compressed[0]])
    logits = (q[0] @ keys.T / math.sqrt(512)).masked_fill(~visible[:, None], -math.inf)
    logits = torch.cat([logits, sinks.expand(9, 2)[..., None]], -1)
    out, lse = reference.attention(
        q, kv, compressed, ratio=4, window=3, sinks=sinks, rotary_table=table
    )
    turned_again = rotate(out[0].roll(64, -1), table, interleaved=True).roll(-64, -1)
    torch.testing.assert_close(turned_again, logits.softmax(-1)[..., :-1] @ keys, atol=1e-6, rtol=0)
    torch.testing.assert_close(lse[0].T, logits.logsumexp(-1))


@pytest.mark.memcheck
@pytest.mark.parametrize(("layer", "splits"), [("window", 1), ("all", 3), ("selected", 1)])
def test_decode(v4_kernel, layer, splits):
    form, heads = v4_kernel
    ratio = {"window": 0, "all": 3, "selected": 4}[layer]
    call = serving(form, [2] * 3, [300, 1, 6], ratio)
    if layer == "selected":
        call["indices"] = picks(75, 3, 2, 70)
    table = rotary_table(300, DEVICE)
    q = queries(form, 3, 2, heads)
    check(q=q, **call, sinks=2 + randn(heads), rotary_table=table, num_splits=splits)


@pytest.mark.parametrize(
    ("form", "tile", "heads"), [("bf16", 16, 8), ("bf16", 64, 70), ("fp8", 128, 65)]
)
def test_heads_that_leave_a_tile_partly_empty(form, tile, heads, monkeypatch):
    pin(monkeypatch, form, tile)
    q, table = queries(form, 1, 2, heads), rotary_table(40, DEVICE).bfloat16()
    check(q=q, **serving(form, [2], [40], 4), sinks=randn(heads), rotary_table=table)


@pytest.mark.parametrize("selects", [False, True])
def test_training_layout(selects):
    q, kv, compressed = queries("bf16", 2, 14, 8), queries("bf16", 2, 14), queries("bf16", 2, 3)
    indices = picks(3, 2, 14, 2).long() if selects else None
    table = rotary_table(14, DEVICE)
    check(q=q, kv=kv, compressed=compressed, ratio=4, window=5, indices=indices, rotary_table=table)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("form", "heads", "sms"), [("bf16", 8, 2), ("fp8", 13, 3), ("bf16", 32, 40), ("bf16", 3, 40)]
)
def test_tokens_that_share_a_tile(form, heads, sms, monkeypatch):
    """Tiles hold the ends of several sequences, and tokens that belong to none."""
    pin(monkeypatch, form, 64)
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", str(sms))
    new_tokens = [10, 0, 1, 3, 2]
    call = serving(form, new_tokens, [260, 9, 70, 2, 2], 2) | {
        "q": queries(form, 19, heads),
        "cu_seqlens_q": starts(new_tokens, first=1),
        "rotary_table": rotary_table(260, DEVICE),
        "sinks": randn(heads),
    }
    assert not ON_HOPPER or " tile_tokens=1 " not in _v4_attention.plan(**call)[0]
    check(**call)


@pytest.mark.parametrize("form", ["bf16", "fp8"])
def test_nan_stays_in_its_sequence_though_tokens_share_a_tile(form, monkeypatch):
    pin(monkeypatch, form, 64)
    entries = randn(4, 70, 512)
    call = {"q": queries(form, 12, 8), "cu_seqlens_q": starts([1, 1, 1, 9])}
    expected, _ = check(**call, kv=stored(entries, form))
    entries[1, 65] = math.nan
    expected[1] = math.nan
    out, _ = run(**call, kv=stored(entries, form))
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@gpu_kernels_only
def test_a_negative_offset_gives_no_token_another_sequences_keys():
    call = {"q": queries("bf16", 10, 8), "kv": queries("bf16", 5, 20), "num_splits": 1}
    expected, _ = run(**call, cu_seqlens_q=starts([2] * 5))
    out, _ = run(**call, cu_seqlens_q=lengths([0, 2, -1, 6, 8, 10]))
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        attentile.check_errors()
    assert ((out == expected) | (out == 0)).all() and out[6:].equal(expected[6:])


@pytest.mark.parametrize("selects", [False, True])
def test_packed_entries(selects):
    new_tokens, totals = [3, 0, 4], [70, 5, 4]
    check(
        q=queries("bf16", 7, 16), kv=queries("bf16", 81, 1), compressed=queries("bf16", 19),
        ratio=4, window=66, indices=picks(17, 7, 9) if selects else None,
        cu_seqlens_q=starts(new_tokens), cu_seqlens_k=starts(totals, first=2),
        cu_seqlens_compressed=starts([17, 1, 1]),
    )  # fmt: skip


@pytest.mark.parametrize("form", ["bf16", "fp8"])
def test_slots(form):
    call = serving(form, [1, 1], [9, 0], 0)
    pool = stored(randn(5, 6, 512), form)
    q = queries(form, 2, 1, 16)
    check(q=q, **call, compressed=pool, ratio=4, indices=picks(30, 2, 1, 99), slots=True)


def test_a_kv_that_has_dropped_old_tokens():
    q, kv, compressed = queries("bf16", 1, 3, 8), queries("bf16", 1, 50), queries("bf16", 1, 12)
    call = {"q": q, "compressed": compressed, "ratio": 4, "window": 8, "num_splits": 1}
    call["rotary_table"] = rotary_table(50, DEVICE)
    assert_same(check(**call, kv=kv[:, 40:], k_offset=40), run(**call, kv=kv))


@pytest.mark.parametrize("tile", [16, 64])
@pytest.mark.parametrize("form", ["bf16", "fp8"])
def test_long_lists_that_are_mostly_padding(form, tile, monkeypatch):
    """The walk takes 20 blocks of 64 entries at a time. Any of those batches may be empty."""
    pin(monkeypatch, form, tile)
    indices = torch.full((1, 3, 4000), -1, dtype=torch.int32, device=DEVICE)
    indices[0, 0, [0, 1279, 1280, 3999]] = indices[0, 1, 2000:2004] = lengths([3, 1, 4, 1])
    call = serving(form, [3], [30], 4, window=0)
    check(q=queries(form, 1, 3, tile), **call, indices=indices, num_splits=1)


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(0, 2, 2), (2, 0, 3), (1, 2, 0), (1, 3, 3)])
def test_empty_segments(batch, tokens, keys):
    q, kv = queries("bf16", batch, tokens, 8), queries("bf16", batch, keys)
    check(q=q, kv=kv, compressed=kv[:, :0], ratio=4, indices=picks(1, batch, tokens, 0))
    check(q=q, kv=kv, compressed=kv[:, :0], ratio=128, sinks=randn(8))


@pytest.mark.parametrize("tile", [16, 64, 128])
def test_huge_scales_and_nan_codes(tile, monkeypatch):
    pin(monkeypatch, "fp8", tile)
    entries = randn(8, 2, 512)
    for group in range(7):
        entries[group, 1, 64 * group : 64 * group + 64] *= 2.0 ** (16 + group)
    kv, q = pack_v4(entries), queries("fp8", 8, 1, tile)
    q[..., :448] *= 2.0**-20
    out, _ = run(q=q, kv=kv)
    for b in range(8):  # or the largest would excuse the others
        reference.assert_v4_accurate(out, q, kv, tokens=[b])
    for group in range(7):
        kv[group, 0, 64 * group + 9 * group] = 0x7F
    again, _ = run(q=q, kv=kv)
    assert again[:7].isnan().all() and again[7].equal(out[7])


def test_fixed_splits_make_a_tokens_bits_its_own():
    call = serving("bf16", [5], [150], 4) | {"num_splits": 2}
    q = queries("bf16", 1, 5, 8)
    alone, _ = run(q=q[:, 2:3], **call | {"seqlens_k": lengths([148])})
    assert_same(alone, run(q=q, **call)[0][:, 2:3])


def spoil_page(call, name):
    call[name][0, 0] = 2**20


FAULTS = {
    "seqlens_k is negative": lambda call: call["seqlens_k"][:1].fill_(-1),
    "exceeds its tokens": lambda call: call["seqlens_k"][:1].fill_(999),
    "page_table names": lambda call: spoil_page(call, "page_table"),
    "a bad page": lambda call: spoil_page(call, "compressed_page_table"),
    "compressed has too few": lambda call: call.update(
        compressed_page_table=call["compressed_page_table"][:, :2]
    ),
    "rotary position": lambda call: call.update(rotary_table=call["rotary_table"][:29]),
    "cu_seqlens_q decreases": lambda call: call["cu_seqlens_q"][:1].fill_(3),
}


@pytest.mark.memcheck
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_on_the_device_is_reported_and_spares_other_sequences(message):
    call = serving("bf16", [2, 2], [30, 9], 4) | {
        "q": queries("bf16", 4, 8),
        "cu_seqlens_q": starts([2, 2]),
        "rotary_table": rotary_table(30, DEVICE),
        "num_splits": 1,
    }
    expected, _ = run(**call)
    FAULTS[message](call)
    out = torch.full_like(expected, math.nan)
    with pytest.raises(ValueError, match=message):
        run(**call, out=out)
        attentile.check_errors()
    assert out.isfinite().all() and out[2:].equal(expected[2:])


@gpu_only
@pytest.mark.parametrize("form", ["bf16", "fp8"])
@pytest.mark.parametrize("heads", [8, 32, 64, 128])
@pytest.mark.parametrize(("ratio", "topk"), [(0, 0), (128, 0), (4, 512)])
def test_prefill_at_real_sizes(form, heads, ratio, topk):
    call = serving(form, [700, 1300], [9000, 1300], ratio, page_sizes=(64, 64 if topk else 2))
    check(
        q=queries(form, 2000, heads), **call, cu_seqlens_q=starts([700, 1300]), sinks=randn(heads),
        indices=picks(2250, 2000, topk) if topk else None, rotary_table=rotary_table(9000, DEVICE),
        tokens=[*range(0, 2000, 53), 699, 700, 1999],
    )  # fmt: skip


@gpu_only
@pytest.mark.parametrize(("batch", "heads"), [(2, 64), (150, 64), (150, 128), (150, 8)])
def test_graph_replay_with_longer_sequences(batch, heads):
    kv, table = paged("fp8", [range(600)] * batch, 64)
    compressed, compressed_table = paged("fp8", [range(150)] * batch, 16)
    call = {
        "q": queries("fp8", batch, 2, heads), "kv": kv, "compressed": compressed, "ratio": 4,
        "page_table": table, "compressed_page_table": compressed_table,
        "indices": picks(150, batch, 2, 512), "rotary_table": rotary_table(600, DEVICE),
    }  # fmt: skip
    used = lengths([2] * batch)
    run(**call, seqlens_k=used)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(**call, seqlens_k=used + 0)  # which the kernel before has only just written
    used.random_(0, 601)
    graph.replay()
    assert_same(results, check(**call, seqlens_k=used))
