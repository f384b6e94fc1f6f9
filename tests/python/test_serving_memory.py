"""What a serving call may find in memory: rubbish in spare places, bad page ids and bad lengths."""

import pytest
import torch

import attentile
from attentile._reference import assert_accurate
from harness import (
    DEVICE,
    ON_CPU,
    Guarded,
    assert_same,
    check,
    gpu_only,
    lengths,
    randn,
    run,
)
from paging import FP8, GARBAGE_ENTRIES, IDLE, KINDS, paged, paginate, room, schedule_for

memcheck = pytest.mark.memcheck

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
every_cache_type = pytest.mark.parametrize("kv_dtype", [None, FP8], ids=["16-bit", "fp8"])


@every_kind
@every_cache_type
@pytest.mark.parametrize("page_size", [3, 16, 128])
@memcheck
def test_spare_slots_and_entries_change_no_bit(page_size, kv_dtype, kind):
    used = [32, 65, 0, 130]
    q, k, v, _ = paged(used, kv_dtype=kv_dtype, **kind)
    caches = [randn(4, 130, *x.shape[2:], dtype=x.dtype) for x in (k, v)]
    *clean, options = paginate(caches, used, page_size, spare=0)
    expected = check(q, *clean, causal=True, **options)
    *dirty, options = paginate(caches, used, page_size)
    assert_same(run(q, *dirty, causal=True, **options), expected)


@every_kind
@pytest.mark.parametrize("page_size", [1, 16, 128])
@pytest.mark.parametrize("band", [{"window": (50, 0)}, {"chunk": 150}], ids=["window", "chunk"])
def test_pages_behind_the_band_may_be_gone(band, page_size, kind):
    """An engine frees them, so their entries are garbage and their slots are another's."""
    q, k, v, options = paged([390, 231], page_size=page_size, **kind)
    expected = check(q, k, v, causal=True, **band, **options)
    for row, keys in zip(options["page_table"], [390, 231], strict=True):
        first_query = keys - q.shape[1]
        first_key = first_query - 50 if "window" in band else first_query // 150 * 150
        freed = row[: first_key // page_size]
        k[freed.long()] = v[freed.long()] = torch.nan
        freed[::2] = GARBAGE_ENTRIES[keys % 2]
    assert_same(run(q, k, v, causal=True, **band, **options), expected)


@every_kind
@pytest.mark.parametrize("batch_invariant", [False, True])
@memcheck
def test_workspace_may_hold_anything(batch_invariant, kind, monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "7")
    q, k, v, options = paged([700, 0, 40], **kind)
    options["batch_invariant"] = batch_invariant
    expected = check(q, k, v, **options)
    size = attentile.workspace_bytes(q, k, v, **options)
    memory = torch.full((256 + size + 256,), 0xFF, dtype=torch.uint8, device=DEVICE)
    for _ in range(2):
        assert_same(run(q, k, v, workspace=memory[256 : 256 + size], **options), expected)
    assert (memory[:256] == 0xFF).all()
    assert (memory[-256:] == 0xFF).all()


@every_kind
@pytest.mark.parametrize("num_splits", [1, 3])
def test_nothing_is_written_outside_out(num_splits, kind):
    q, k, v, options = paged([400, 0, 40], **kind | {"heads": (3, 1)})
    out = Guarded((*q.shape[:-1], v.shape[-1]))
    attentile.attention(q, k, v, num_splits=num_splits, out=out.tensor, **options)
    assert_accurate(out.tensor, q, k, v, **options)
    out.assert_margins_untouched()


def assert_reported(message, q, k, v, options, sound_options):
    """The CPU raises at once. A kernel gives the result of the sound options, and sets the flag."""
    if ON_CPU:
        with pytest.raises(ValueError, match=message):
            run(q, k, v, **options)
        return
    out, lse = run(q, k, v, out=q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan), **options)
    with pytest.raises(ValueError, match=message):
        attentile.check_errors()
    assert_accurate(out, q, k, v, lse=lse, **sound_options)


@every_kind
@every_cache_type
@pytest.mark.parametrize("page_size", [3, 16, 128])
@memcheck
def test_bad_page_ids_lose_only_their_own_keys(page_size, kv_dtype, kind):
    q, k, v, options = paged([270, 140, 2, 60], page_size=page_size, kv_dtype=kv_dtype, **kind)
    table = options["page_table"].clone()
    is_present = torch.ones(4, room(k, options), dtype=torch.bool, device=DEVICE)
    bad = {(0, 1): -1, (0, 2): 2**31 - 1, (1, 139 // page_size): k.shape[0], (2, 0): -(2**31)}
    for (sequence, entry), page in bad.items():
        table[sequence, entry] = page
        is_present[sequence, entry * page_size : (entry + 1) * page_size] = False
    assert_reported(
        "page_table names a page outside the cache",
        q, k, v, options | {"page_table": table}, options | {"key_mask": is_present},
    )  # fmt: skip


def test_int64_page_id_does_not_wrap_to_a_good_one():
    q, k, v, options = paged([16, 40])
    table = options["page_table"].long()
    table[0, 0] += 2**32
    sound = options | {"seqlens_k": lengths([0, 40])}
    assert_reported("page_table names", q, k, v, options | {"page_table": table}, sound)


@every_kind
@memcheck
def test_pool_without_pages(kind):
    q, k, v, options = paged([16, 40], **kind)
    sound = options | {"seqlens_k": lengths([0, 0])}
    assert_reported("page_table names", q, k[:0], v[:0], options, sound)


@every_kind
@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("length", [-1, "one too many", 2**31 - 1])
@memcheck
def test_bad_length_empties_its_sequence(length, scheduled, kind):
    q, k, v, options = paged([70, 140, 30, *IDLE * scheduled], **kind)
    length = room(k, options) + 1 if isinstance(length, str) else length
    bad, sound = (
        options | {"seqlens_k": lengths([70, n, 30, *IDLE * scheduled])} for n in (length, 0)
    )
    if scheduled:
        bad["schedule"] = schedule_for(q, k, v, bad)
    assert_reported("seqlens_k is negative, or exceeds", q, k, v, bad, sound)


@pytest.mark.parametrize("queries", [5, 30])
@pytest.mark.parametrize("bound", ["max_seqlen_q", "tree_mask"])
@memcheck
def test_more_queries_than_the_bound(bound, queries):
    q, k, v, options = paged([70, 140, 30], [2, queries, 4])
    ones = torch.ones(4, 4, dtype=torch.bool, device=DEVICE)
    options |= {"max_seqlen_q": None, bound: 4 if bound == "max_seqlen_q" else ones}
    sound = options | {"seqlens_q": lengths([2, 0, 4])}
    assert_reported("max_seqlen_q is less than", q, k, v, options, sound)


@every_kind
@pytest.mark.parametrize(
    "entries", [[-1, -1, -1], [9, 3, 1], [2**31 - 1, -(2**31), 2**31 - 1]], ids=str
)
@memcheck
def test_garbage_schedule_is_harmless_or_reported(entries, kind):
    q, k, v, options = paged([400, *IDLE, 9, 9, 40], **kind)
    out = Guarded((*q.shape[:-1], v.shape[-1]))
    attentile.attention(q, k, v, schedule=lengths(entries * 12), out=out.tensor, **options)
    out.assert_margins_untouched()
    try:
        attentile.check_errors()
    except ValueError as error:
        assert "schedule was not made for this batch" in str(error)
    else:
        assert_accurate(out.tensor, q, k, v, **options)


@gpu_only
@every_kind
@pytest.mark.parametrize("page_size", [1, 16, 256])
@pytest.mark.usefixtures("much_memory")
def test_pool_over_four_gibibytes(page_size, kind):
    """K and V share one pool of 9 GiB, whose last pages lie beyond 2^32 elements."""
    q, k, v, options = paged([700, 300], page_size=page_size, **kind)
    expected = check(q, k, v, **options)
    pool = k.new_empty(9 * 2**28 // k[0].numel(), 2, *k.shape[1:])
    first = pool.shape[0] - k.shape[0]
    pool[first:, 0], pool[first:, 1] = k, v
    table = options["page_table"].clamp(0, k.shape[0] - 1) + first
    assert_same(run(q, pool[:, 0], pool[:, 1], **options | {"page_table": table}), expected)
