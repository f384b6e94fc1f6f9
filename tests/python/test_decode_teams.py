"""How Hopper's decode kernels share their work: instantiations, teams and clusters."""

import re

import pytest
import torch

import attentile
from attentile._reference import assert_accurate
from harness import (
    KERNEL_TABLE,
    ON_EMULATOR,
    ON_GPU,
    ON_PORTABLE,
    assert_same,
    check,
    coin,
    gpu_kernels_only,
    hopper_only,
    lengths,
    randn,
    run,
    starts,
    use_tiles,
)
from paging import FP8, IDLE, paged, room, schedule_for

pytestmark = gpu_kernels_only
memcheck = pytest.mark.memcheck

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LONG = 460 if ON_EMULATOR else 9000
WIDE_TILES = 2 if ON_PORTABLE else 1  # for 64 heads
SPLITS = {"balanced": {}, "invariant": {"batch_invariant": True}, "3": {"num_splits": 3}}
every_split = pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)


@pytest.fixture(autouse=True)
def without_the_short_kernel(seeded_and_error_free, monkeypatch):
    monkeypatch.setenv("ATTENTILE_NO_SHORT_DECODE", "1")


def kernels():
    for row in re.findall(r"^decode_kernel\((.*)\)", KERNEL_TABLE.read_text(), re.MULTILINE):
        kind, width, rows, keys, cache, *emulated = row.split()
        for dtype in emulated if ON_EMULATOR else DTYPES:
            name = f"{kind.lower()}_{dtype}_d{width}_{rows}x{keys}_{cache}"
            types = {"dtype": DTYPES[dtype], "kv_dtype": FP8 if cache == "fp8" else None}
            marks = [memcheck] if dtype == "bf16" else []
            yield pytest.param(name, int(width), int(rows), types, id=name, marks=marks)


def assert_team(blocks, q, k, v, options):
    assert f" team={blocks} " in attentile.explain(q, k, v, **options)


@pytest.mark.parametrize(("name", "width", "rows", "types"), list(kernels()))
def test_kernel(name, width, rows, types, monkeypatch):
    """A few rows with whole runs of keys, then more than a tile of narrower rows, gathered."""
    if ON_PORTABLE:
        use_tiles(monkeypatch, large="d512_32x64" in name)
    scales = {"k_scale": 0.6, "v_scale": 1.7} if types["kv_dtype"] else {}
    for heads, size, page_size in ((2, width, 16), (rows // 2 + 3, width - 16, 3)):
        shape = {"heads": (heads, 1), "sizes": (size, size), "page_size": page_size}
        q, k, v, options = paged([LONG, 0, 37], 2, **shape, **types)
        assert f"kernel={name} " in attentile.explain(q, k, v, **options)
        check(q, k, v, causal=True, **options, **scales)


@every_split
@pytest.mark.parametrize("company", [None, [], IDLE], ids=["alone", "few", "many"])
@pytest.mark.parametrize("team", [2, 4, pytest.param(8, marks=memcheck)])
def test_team_of_key_heads(team, company, split, monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", str(3 * team))
    k_lengths = [2 * LONG] if company is None else [70, 2 * LONG, *company, 0, 5]
    q_lengths = [min(length, 3) for length in k_lengths]
    q, k, v, options = paged(k_lengths, q_lengths, heads=(2 * team, team))
    options |= split
    assert_team(team, q, k, v, options)
    check(q, k, v, causal=True, sinks=3 + randn(2 * team), **options)


@hopper_only
@memcheck
@every_split
def test_team_with_too_few_and_too_many_tiles(split, monkeypatch):
    """The team fits one query. Longer sequences idle a member, or take several passes."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "12")
    q, k, v, options = paged([LONG, 300, 140], [1, 2, 4], heads=(96, 1), sizes=(256, 256))
    options |= split
    assert_team(2, q, k, v, options)
    check(q, k, v, causal=True, **options)


@hopper_only
@memcheck
@every_split
@pytest.mark.parametrize("k_lengths", [[700], [0, 650], [130, 600]], ids=str)
def test_clusters_merge_few_short_sequences(k_lengths, split, monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "40")
    q, k, v, options = paged(k_lengths, 2, sizes=(128, 128))
    options |= split
    assert "in_clusters" in attentile.explain(q, k, v, **options)
    check(q, k, v, causal=True, sinks=3 + randn(4), **options)
    check(q, k, v, window=(200, 0), **options)


@hopper_only
@pytest.mark.parametrize("keys", [400, 1000])
def test_clusters_give_the_bits_of_the_merge_kernel(keys, monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "40")
    q, k, v, options = paged([keys], 2, sizes=(128, 128))
    options["batch_invariant"] = True
    with_lengths = options | {"seqlens_q": lengths([2])}
    assert "in_clusters" in attentile.explain(q, k, v, **options)
    assert "in_clusters" not in attentile.explain(q, k, v, **with_lengths)
    assert_same(run(q, k, v, **options), run(q, k, v, **with_lengths))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "kernel"),
    [(1, 1, 300, "forward"), (1, 1, 600, "decode"), (200, 1, 300, "decode"),
     (1, 16, 600, "decode"), (200, 16, 600, "forward"), (1, 17, 600, "forward")],
)  # fmt: skip
def test_keys_without_pages_are_split_only_where_it_pays(batch, queries, keys, kernel, monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "132")
    q = randn(batch, queries, 8, 64, dtype=torch.bfloat16)
    k = randn(1, keys, 2, 64, dtype=q.dtype).expand(batch, -1, -1, -1)
    assert f" kernel={kernel}_" in attentile.explain(q, k, k)


def test_schedule_weighs_drafts_beside_prefill():
    shape = {"q_heads": 32, "k_heads": 8, "head_dim": 128, "cu_seqlens_q": starts([1, 4, 4, 1])}
    unbounded = attentile.schedule(lengths([8192] * 4), **shape)
    assert_same(unbounded, attentile.schedule(lengths([8192] * 4), max_seqlen_q=4, **shape))
    assert unbounded.diff().tolist() == [unbounded[0].item()] * 3


@pytest.fixture(params=[False, True], ids=["latent", "apart"])
def pair_inputs(request, monkeypatch):
    """Makes calls of 128 heads on one key head, which a pair of blocks share, or else four."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "8" if ON_PORTABLE else "4")

    def make(k_lengths, q_lengths=1, *, team=2, **shape):
        q, k, v, options = paged(k_lengths, q_lengths, heads=(128, 1), sizes=(576, 512), **shape)
        v = v if request.param else k[..., :512]
        if not (ON_PORTABLE and ON_GPU):  # whose cards differ in what teams fill them
            assert_team(team * WIDE_TILES, q, k, v, options)
        return q, k, v, options

    return make


@memcheck
@every_split
@pytest.mark.parametrize("page_size", [8, 64])
def test_pair_with_tails(page_size, split, pair_inputs):
    """The last block ends in the keys of the first loader, of the second, and between the two."""
    q, k, v, options = pair_inputs([LONG // 64 * 64 + 9, 0, 110, 32], page_size=page_size)
    check(q, k, v, **options, **split)


def test_pairs_of_two_tokens_see_different_keys(pair_inputs):
    q, k, v, options = pair_inputs([257, 1], 2, team=4)
    check(q, k, v, causal=True, window=(127, 0), **options)


def test_pair_with_dead_keys(pair_inputs):
    """Either loader may have to gather while the other's keys come by TMA."""
    q, k, v, options = pair_inputs([330])
    key_mask = coin(1, room(k, options), heads=1)
    dead = lengths([70, 170, *range(192, 256)], torch.int64)
    key_mask[0, dead] = False
    slots = options["page_table"][0, dead // 16].long(), dead % 16
    k[slots] = v[slots] = torch.nan
    check(q, k, v, key_mask=key_mask, **options)


@memcheck
def test_pair_with_bad_pages(pair_inputs):
    q, k, v, options = pair_inputs([330])
    table, is_present = options["page_table"].clone(), coin(1, room(k, options), heads=1)
    for entry, page in {0: -1, 7: k.shape[0], 13: 2**31 - 1}.items():
        table[0, entry] = page
        is_present[0, 16 * entry : 16 * (entry + 1)] = False
    out, lse = run(q, k, v, **options | {"page_table": table})
    with pytest.raises(ValueError, match="page_table names a page outside the cache"):
        attentile.check_errors()
    assert_accurate(out, q, k, v, lse=lse, key_mask=is_present, **options)


def test_pair_with_a_stale_schedule(pair_inputs):
    q, k, v, options = pair_inputs([200, *IDLE, 70], [1, *IDLE, 2])
    stale = options | {"seqlens_k": lengths([0, *IDLE, 9000])}
    check(q, k, v, causal=True, schedule=schedule_for(q, k, v, stale), **options)


def test_pair_has_the_bits_of_lone_blocks(pair_inputs):
    q, k, v, options = pair_inputs([LONG])
    options["batch_invariant"] = True
    expected, _ = check(q, k, v, **options)
    assert_team(WIDE_TILES, q[:, :, 64:], k, v, options)
    assert_same(attentile.attention(q[:, :, 64:], k, v, **options), expected[:, :, 64:])


@memcheck
@pytest.mark.parametrize("odd_length", [130, 0, 700], ids=["equal", "shorter", "longer"])
@pytest.mark.parametrize("sizes", [(64, 64), (512, 512)], ids=str)
@pytest.mark.parametrize("batch", [32, 128])
def test_shares_that_may_end_with_their_sequences(batch, sizes, odd_length, monkeypatch):
    """Where they do, the merge kernel leaves without a look at what the shares left."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "4")
    k_lengths = [130] * batch
    k_lengths[20] = odd_length
    q, k, v, options = paged(k_lengths, heads=(4, 1) if ON_EMULATOR else (8, 4), sizes=sizes)
    check(q, k, v, **options)


@pytest.mark.parametrize("place", [0, 70, 149], ids=["first", "middle", "last"])
def test_shares_far_from_where_equal_lengths_would_put_them(place, monkeypatch):
    """A block holds the ends of the sequences near there, and must search for any others."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "5")
    k_lengths = [3] * 149
    k_lengths.insert(place, 90_000)
    q, k, v, options = paged(k_lengths, heads=(2, 1), sizes=(8, 8), page_size=64)
    check(q, k, v, **options)
