"""The kernel for decoding over few keys: its grids, its edges, and when it is chosen."""

import pytest
import torch

import attentile
from attentile._reference import assert_accurate
from harness import (
    ON_EMULATOR,
    ON_PORTABLE,
    assert_same,
    check,
    coin,
    gpu_kernels_only,
    hopper_only,
    lengths,
    randn,
    run,
)
from paging import FP8, paged, room

pytestmark = gpu_kernels_only
memcheck = pytest.mark.memcheck

MOST_KEYS = 730 if ON_PORTABLE else 1900  # for a few sequences, on any card
# The lengths and key heads that lead to each.
GRIDS = {
    "one block": ([90, 1], 2),
    "a few rounds": ([MOST_KEYS, 0, 161], 2),
    "two launches": ([4500], 2),
    "waves": ([*range(0, 220, 13)], 2 if ON_EMULATOR else 12),
}
every_grid = pytest.mark.parametrize(("k_lengths", "k_heads"), GRIDS.values(), ids=GRIDS)


@pytest.fixture(autouse=True)
def with_the_short_kernel(seeded_and_error_free, monkeypatch):
    monkeypatch.delenv("ATTENTILE_NO_SHORT_DECODE", raising=False)
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "30")


def is_short(q, k, v, **options):
    return " kernel=short_decode_" in attentile.explain(q, k, v, **options)


def check_short(q, k, v, **options):
    assert is_short(q, k, v, **options)
    return check(q, k, v, **options)


@memcheck
@every_grid
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (72, 40)], ids=str)
def test_grids(k_lengths, k_heads, dtype, sizes):
    shape = {"heads": (3 * k_heads, k_heads), "sizes": sizes, "page_size": 7, "dtype": dtype}
    q, k, v, options = paged(k_lengths, **shape)
    check_short(q, k, v, sinks=3 + randn(3 * k_heads), **options)


@every_grid
@pytest.mark.parametrize("band", [{"causal": True}, {"window": (70, 0)}, {"chunk": 48}], ids=str)
def test_drafts_of_two_tiles(k_lengths, k_heads, band):
    q, k, v, options = paged(k_lengths, 5, heads=(5 * k_heads, k_heads))
    check_short(q, k, v, **band, **options)


@pytest.mark.parametrize(
    ("rows", "keys", "warps"), [(4, 32, 1), (5, 32, 2), (3, 96, 3), (12, 7, 3)]
)
def test_a_full_card_has_only_the_warps_that_it_needs(rows, keys, warps):
    q, k, v = (
        randn(140, tokens, heads, 128, dtype=torch.bfloat16)
        for tokens, heads in ((1, rows), (keys, 1), (keys, 1))
    )
    assert f" tile=16x{32 * warps} " in attentile.explain(q, k, v)
    check_short(q, k, v)


def test_keys_without_pages():
    q, k, v = (randn(2, tokens, 2, 64, dtype=torch.bfloat16) for tokens in (1, 600, 600))
    k[1, 333:] = v[1, 333:] = torch.nan
    check_short(q, k, v, seqlens_k=lengths([600, 333]))


def test_logits_that_rise_from_round_to_round():
    q, k, v = (
        randn(3, tokens, 2, 64, dtype=torch.bfloat16) for tokens in (1, MOST_KEYS, MOST_KEYS)
    )
    k += q * torch.linspace(0, 5, MOST_KEYS, device=q.device)[:, None, None]
    check_short(q, k, v)


@memcheck
def test_bad_pages_are_absent_and_reported():
    q, k, v, options = paged([MOST_KEYS])
    table, is_present = options["page_table"].clone(), coin(1, room(k, options), heads=1)
    for entry, page in {0: -1, 7: k.shape[0], MOST_KEYS // 16: 2**31 - 1}.items():
        table[0, entry] = page
        is_present[0, 16 * entry : 16 * (entry + 1)] = False
    assert is_short(q, k, v, **options)
    out, lse = run(q, k, v, **options | {"page_table": table})
    with pytest.raises(ValueError, match="page_table names a page outside the cache"):
        attentile.check_errors()
    assert_accurate(out, q, k, v, lse=lse, key_mask=is_present, **options)


@pytest.mark.parametrize("length", [-1, 2**31 - 1])
def test_a_bad_length_empties_its_sequence(length):
    q, k, v, options = paged([300, 0])
    expected = check_short(q, k, v, **options)
    results = run(q, k, v, **options | {"seqlens_k": lengths([300, length])})
    with pytest.raises(ValueError, match="seqlens_k"):
        attentile.check_errors()
    assert_same(results, expected)


@pytest.mark.parametrize(
    "option", [{"batch_invariant": True}, {"num_splits": 2}, {"sm_margin": 1}, {"softcap": 9.0}],
    ids=str,
)  # fmt: skip
def test_options_that_it_leaves_to_the_decode_kernel(option):
    q, k, v, options = paged([100])
    assert is_short(q, k, v, **options)
    assert not is_short(q, k, v, **options, **option)


@pytest.mark.parametrize(
    "shape",
    [{"k_lengths": [100_000, 1]}, {"kv_dtype": FP8}, {"sizes": (256, 256)}, {"q_lengths": [1]},
     {"heads": (33, 1)}],
    ids=str,
)  # fmt: skip
def test_shapes_that_it_leaves_to_the_decode_kernel(shape):
    q, k, v, options = paged(**{"k_lengths": [100], "heads": (2, 2)} | shape)
    assert not is_short(q, k, v, **options)


@hopper_only
def test_a_cluster_of_two_large_blocks():
    q, k, v, options = paged([450] * (12 if ON_EMULATOR else 50), heads=(13, 1), sizes=(128, 128))
    assert " splits=2,in_clusters" in attentile.explain(q, k, v, **options)
    check_short(q, k, v, **options)


@hopper_only
@pytest.mark.parametrize("rows", [1, 5, 16, 17])
@pytest.mark.parametrize("blocks", [3, 5, 7, 8])
def test_a_clusters_blocks_take_the_rows_in_turn(blocks, rows):
    q, k, v, options = paged([128 * blocks - 70], heads=(rows, 1), sizes=(128, 104))
    assert f" splits={blocks},in_clusters" in attentile.explain(q, k, v, **options)
    check_short(q, k, v, sinks=3 + randn(rows), **options)
