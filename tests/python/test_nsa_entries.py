"""nsa.compression_attention, and the blocks that nsa.select_blocks takes from its weights."""

from dataclasses import asdict
from functools import partial

import pytest
import torch

from attentile import nsa
from attentile._reference import assert_accurate
from attentile._reference import nsa as reference
from attentile._reference.nsa import Sizes
from harness import (
    DEVICE,
    assert_same,
    batched,
    every_dtype,
    lengths,
    not_emulated,
    randn,
    starts,
)
from nsa_inputs import assert_reported, check_both_passes, check_each_sequence, positions, spans
from paging import FP8, paginate

attend = partial(nsa.compression_attention, return_lse=True)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("queries", "entries", "length", "stride", "offset", "heads", "sizes"),
    [
        (300, 17, 32, 16, 0, (4, 2), (64, 64)),
        (420, 139, 5, 3, 0, (2, 1), (128, 128)),
        (100, 30, 8, 8, 150, (3, 1), (192, 128)),
        (90, 40, 2, 4, -20, (2, 2), (32, 32)),
        (10, 30, 1, 1, 0, (2, 1), (64, 64)),  # more entries than queries
        (10, 3, 3, 3, 0, (2, 1), (64, 64)),  # fewer than the queries could see
        (20, 0, 32, 16, 0, (2, 1), (64, 64)),
        (3, 300, 4, 2, 590, (4, 1), (64, 64)),  # few enough queries for the decode kernel
    ],
)
def test_a_token_sees_the_entries_that_it_completes(
    queries, entries, length, stride, offset, heads, sizes
):
    q, k, v = batched(2, queries, entries, heads, sizes)
    mask = reference.entry_mask(positions(queries, queries + offset), entries, length, stride)
    check_both_passes(partial(attend, length=length, stride=stride, offset=offset), q, k, v, mask)


@every_dtype
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_rows_of_entries_in_both_modes(dtype, deterministic):
    q, k, v = batched(1, 130, 500, (4, 1), dtype=dtype)
    mask = reference.entry_mask(positions(130, 1002), 500, 4, 2)
    options = {"length": 4, "stride": 2, "offset": 872, "deterministic": deterministic}
    check_both_passes(partial(attend, **options), q, k, v, mask)


@pytest.mark.memcheck
@pytest.mark.parametrize("past", [None, [0, 0, 40, 300]])
def test_packed_sequences_see_only_their_own_entries(past):
    queries = [150, 3, 77, 1]
    tokens = [count + before for count, before in zip(queries, past or [0] * 4, strict=True)]
    entries = [max(count - 4, 0) // 4 for count in tokens]
    q, k, v = (x[0] for x in batched(1, sum(queries) + 5, sum(entries) + 2, (4, 2)))
    k[-2:] = v[-2:] = torch.nan
    options = {"cu_seqlens_q": starts(queries, 2), "cu_seqlens_k": starts(entries)}
    options |= {"seqlens_k": lengths(tokens)} if past else {}
    ends = {rows.start: count for rows, count in zip(spans(queries, 2), tokens, strict=True)}
    check_each_sequence(
        partial(attend, length=8, stride=4, **options), q, k, v,
        zip(spans(queries, 2), spans(entries), strict=True),
        lambda rows, m, n: reference.entry_mask(positions(m, ends[rows.start]), n, 8, 4),
    )  # fmt: skip


@pytest.mark.memcheck
@pytest.mark.parametrize("queries", [1, 5, 40])
def test_paged_entries_follow_each_sequences_tokens(queries):
    tokens, counts = [700, 41, 5], [174, 9, 0]
    q, k, v = batched(3, queries, 174, (4, 2))
    k_pool, v_pool, options = paginate([k, v], counts, 16)
    options["seqlens_k"] = lengths(tokens)
    out, lse = attend(q, k_pool, v_pool, length=8, stride=4, **options)
    masks = [reference.entry_mask(positions(queries, count), 174, 8, 4) for count in tokens]
    assert_accurate(out, q, k, v, lse=lse, mask=torch.stack(masks)[:, None])


@pytest.mark.parametrize("queries", [4, 200])
@pytest.mark.parametrize("out_dtype", [torch.float16, FP8])
def test_fp8_entries_and_outputs_have_scales(queries, out_dtype):
    q, k, v = ((4 * x).to(FP8) for x in batched(1, queries, 100, (2, 1), (32, 32)))
    scales = {"q_scale": 0.25, "k_scale": 0.25, "v_scale": 0.25}
    out_scale = 1 / 32 if out_dtype == FP8 else None
    out, lse = attend(
        q, k, v, length=4, stride=2, offset=30, out_dtype=out_dtype, out_scale=out_scale, **scales
    )
    mask = reference.entry_mask(positions(queries, queries + 30), 100, 4, 2)
    real = [x.double() / 4 for x in (q, k, v)]
    exact = reference.attend(*real, mask)
    # The weights, and an FP8 output, are rounded to three bits of fraction.
    assert (out.double() * (out_scale or 1) - exact).norm() < 0.05 * exact.norm()
    logits = torch.einsum("bmhd,bnd->bhmn", real[0], real[1][:, :, 0]) * 32**-0.5
    exact_lse = logits.masked_fill(~mask, -torch.inf).logsumexp(-1)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=2**-4)


def select(q, k, sizes, **options):
    rule = {"length": sizes.length, "stride": sizes.stride}
    lse = attend(q, k, k, **rule, **options)[1]
    chosen = {name: value for name, value in asdict(sizes).items() if name != "window"}
    return nsa.select_blocks(q, k, lse, **chosen, **options, return_scores=True)


@pytest.mark.parametrize("size", [1000.0, 133120.0])
def test_huge_logits_choose_the_block_that_has_all_the_weight(size):
    q, k, _ = batched(24, 1, 40, (1, 1), (128, 128))
    q, k = size * q, size * k
    sizes = Sizes(length=16, stride=16, block_size=16, count=1, first_blocks=0, local_blocks=0)
    blocks, scores = select(q, k, sizes, seqlens_k=lengths([640] * 24))
    heaviest = (q.double() * k.double()).sum(-1).argmax(1)
    assert blocks.flatten().tolist() == heaviest.flatten().tolist()
    torch.testing.assert_close(scores, torch.ones_like(scores))


def assert_selected(blocks, scores, q, k, at, sizes):
    exact = reference.importances(q, k, at, sizes)
    reference.assert_best_blocks(blocks, exact, at, sizes)
    expected = exact.gather(-1, blocks.clamp(min=0).long()).masked_fill(blocks < 0, -torch.inf)
    torch.testing.assert_close(scores.double(), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("queries", "tokens", "heads", "width", "sizes"),
    [
        (9, 4500, (16, 1), 192, Sizes()),
        (140, 140, (4, 2), 64, Sizes(length=16, stride=16, block_size=16, count=5)),
        (5, 1500, (20, 1), 128, Sizes(length=8, stride=8, block_size=16, count=70)),
        (7, 900, (2, 2), 32, Sizes(length=48, stride=12, block_size=48, count=3, local_blocks=0)),
        (6, 700, (2, 1), 64, Sizes(block_size=128, count=4, first_blocks=0, local_blocks=4)),
        (12, 8, (2, 1), 64, Sizes()),  # no entry, and queries before the first token
    ],
)
def test_lists_hold_the_forced_and_the_most_important_blocks(queries, tokens, heads, width, sizes):
    entries = max(tokens - sizes.length + sizes.stride, 0) // sizes.stride
    q, k, _ = batched(2, queries, entries, heads, (width, 8))
    blocks, scores = select(q, k, sizes, offset=tokens - queries)
    assert_selected(blocks, scores, q, k, positions(queries, tokens), sizes)


@every_dtype
def test_of_equal_blocks_the_earlier_is_chosen(dtype):
    q, k, _ = batched(1, 1, 100, (2, 1), dtype=dtype)
    sizes = Sizes(length=16, stride=16, block_size=16, count=40)
    blocks, _ = select(q * 0, k, sizes, offset=1599)
    assert blocks.flatten().tolist() == [*range(38), 98, 99]


@pytest.mark.memcheck
def test_packed_queries_select_from_paged_entries():
    queries, tokens, counts = [130, 0, 1, 4], [130, 50, 600, 4], [15, 5, 74, 0]
    sizes = Sizes(length=16, stride=8, block_size=16, count=6)
    q, k = randn(140, 4, 64, dtype=torch.bfloat16), randn(4, 74, 2, 64, dtype=torch.bfloat16)
    pool, options = paginate([k], counts, 5)
    options |= {"seqlens_k": lengths(tokens), "cu_seqlens_q": starts(queries, 2)}
    blocks, scores = select(q, pool, sizes, **options)
    for index, rows in enumerate(spans(queries, 2)):
        if queries[index] > 0:
            own = (x[None, rows] for x in (blocks, scores, q))
            entries = k[None, index, : counts[index]]
            assert_selected(*own, entries, positions(queries[index], tokens[index]), sizes)
    unused = [0, 1, 137, 138, 139]
    assert (blocks[unused] == -1).all() and scores[unused].isneginf().all()


@not_emulated
def test_a_long_sequence_is_selected_in_rounds():
    tokens = 40_000 if DEVICE.type == "cuda" else 2000
    q, k, _ = batched(1, tokens, tokens // 16 - 1, (16, 4))
    blocks, scores = select(q, k, Sizes())
    at = torch.randint(tokens, (200,), device=DEVICE)
    assert_selected(blocks[:, at], scores[:, at], q[:, at], k, at, Sizes())


def test_a_nan_query_gets_a_whole_list_and_spoils_no_other():
    sizes = Sizes(length=16, stride=16, block_size=16, count=6)
    q, k, _ = batched(1, 8, 40)
    clean = select(q, k, sizes, offset=632)[0]
    q[:, 0] = torch.nan
    blocks = select(q, k, sizes, offset=632)[0]
    assert_same(blocks[:, 1:], clean[:, 1:])
    assert (blocks[:, 0].diff() > 0).all() and blocks.min() == 0 and blocks.max() == 39


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 24}, "stride must divide the other two"),
        ({"length": 48, "stride": 48}, "stride must divide the other two"),
        ({"length": 128}, "length must not exceed block_size"),
        ({"block_size": 24}, "block_size is 24; it must be a multiple of 16"),
        ({"count": 0}, "count"),
        ({"count": 2}, "local_blocks"),
        ({"first_blocks": -1}, "first_blocks"),
        ({"stride": 0}, "stride 0"),
        ({"scale": -1.0}, "scale is -1"),
    ],
)
def test_sizes_that_break_a_rule_name_it(options, message):
    q, k, _ = batched(1, 8, 4)
    with pytest.raises(ValueError, match=message):
        nsa.select_blocks(q, k, randn(1, 2, 8), **options)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("table", "tokens", "message"), [([[0]], 96, "seqlens_k"), ([[3]], 80, "page outside")]
)
def test_too_few_entries_or_a_bad_page_are_reported(table, tokens, message):
    q, k, v = batched(1, 1, 4)
    options = {"page_table": lengths(table), "seqlens_k": lengths([tokens])}
    assert_reported(message, lambda: attend(q, k, v, **options))
    assert_reported(message, lambda: nsa.select_blocks(q, k, randn(1, 2, 1), **options))
