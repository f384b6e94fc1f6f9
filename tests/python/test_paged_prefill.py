"""Many queries over a paged or FP8 cache: long runs of blocks, and pages that must not be read."""

import pytest
import torch

import attentile
from attentile._reference import assert_accurate
from harness import assert_same, batched, check, coin, gpu_kernels_only, lengths, randn, run
from paging import FP8, GARBAGE_ENTRIES, paged, room

# On Hopper each takes another path through the loaders.
CACHES = {
    "plain": ({}, {}),
    "general": ({}, {"softcap": 8.0}),
    "fp8": ({"kv_dtype": FP8}, {"k_scale": 0.7, "v_scale": 1.9}),
}
every_cache = pytest.mark.parametrize(("cache", "extras"), CACHES.values(), ids=CACHES)


def garbage_like(entries):
    return lengths(GARBAGE_ENTRIES)[torch.randint(len(GARBAGE_ENTRIES), entries.shape)]


@every_cache
@pytest.mark.parametrize("seed", range(3))
def test_every_timing_of_the_copies(seed, cache, extras, monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", str(seed))
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "2")
    q, k, v, options = paged([700, 0, 20, 300], [40, 17, 130, 33], page_size=5, **cache)
    check(q, k, v, causal=True, **options, **extras)


@pytest.mark.memcheck
@every_cache
@pytest.mark.parametrize(
    ("band", "first_seen"),
    [({"window": (60, 0)}, 400), ({"causal": True, "chunk": 224}, 448)],
    ids=["window", "chunk"],
)
def test_pages_before_the_band_may_be_freed(band, first_seen, cache, extras):
    q, k, v, options = paged([500], 40, **cache)
    options |= band | extras
    expected = check(q, k, v, **options)
    freed = options["page_table"][:, : first_seen // 16]
    for pool in (k, v):
        pool.view(torch.uint8)[freed.long()] = 0xFF  # NaN
    assert_same(run(q, k, v, **options), expected)
    freed.copy_(garbage_like(freed))
    assert_same(run(q, k, v, **options), expected)


@every_cache
def test_pages_after_the_band_are_not_looked_up(cache, extras):
    q, k, v, options = paged([200], 48, **cache)
    options |= {"causal": True, "align": "top_left"} | extras
    expected = check(q, k, v, **options)
    unseen = options["page_table"][:, 3:]
    unseen.copy_(garbage_like(unseen))
    assert_same(run(q, k, v, **options), expected)


@gpu_kernels_only
@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=["16-bit", "fp8"])
def test_pages_under_the_key_mask_are_not_looked_up(kv_dtype):
    q, k, v, options = paged([300, 150], 40, page_size=4, kv_dtype=kv_dtype)
    table = options["page_table"]
    is_kept = coin(*table.shape)
    is_kept[0, 10:65] = False  # whole blocks
    options["key_mask"] = is_kept.repeat_interleave(4, 1)
    expected = check(q, k, v, **options)
    table.copy_(table.where(is_kept, garbage_like(table)))
    assert_same(run(q, k, v, **options), expected)


@gpu_kernels_only
@pytest.mark.memcheck
@every_cache
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("page_size", [1, 16])
def test_keys_of_a_page_outside_the_pool_are_absent(page_size, size, cache, extras):
    q, k, v, options = paged(
        [330, 100, 50], 20, page_size=page_size, sizes=(size, size), heads=(2, 1), **cache
    )
    options |= extras
    table = options["page_table"]
    is_sound = coin(*table.shape, heads=0.8)
    is_sound[1], is_sound[2] = True, False
    damaged = table.where(is_sound, garbage_like(table))
    damaged[2, 0] = len(k)
    out, lse = run(q, k, v, **options | {"page_table": damaged})
    with pytest.raises(ValueError, match="page_table names a page outside"):
        attentile.check_errors()
    key_mask = is_sound.repeat_interleave(page_size, 1)
    assert_accurate(out, q, k, v, lse=lse, key_mask=key_mask, **options)


def test_the_key_scale_comes_before_the_softcap():
    q, k, v, options = paged([130, 60], 40, kv_dtype=FP8)
    bias = randn(2, room(k, options))
    check(q, k, v, softcap=1.5, key_bias=bias, k_scale=1 + 4 * randn(2, 2).abs(), **options)


@gpu_kernels_only
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("heads", [(4, 4), (7, 1), (12, 2)], ids=str)
def test_invariant_tiles_ignore_the_batch(heads, size):
    def tiles(batch, queries, keys):
        q, k, v = batched(batch, queries, keys, heads=heads, sizes=(size, size))
        plan = attentile.explain(q, k, v, causal=True, batch_invariant=True, sm_margin=batch % 2)
        return {part for part in plan.split() if part.startswith(("kernel=", "packed_heads="))}

    expected = tiles(1, 17, 17)
    assert len(expected) == 2
    for shape in [(2, 128, 144), (9, 197, 197), (1, 1000, 3000)]:
        assert tiles(*shape) == expected


@every_cache
def test_invariant_bits_ignore_the_neighbours(cache, extras):
    q, k, v, options = paged([90, 310, 200], [150, 37, 20], heads=(7, 1), **cache)
    extras = extras | {"causal": True, "batch_invariant": True}
    out, lse = check(q, k, v, **options, **extras)
    own = {name: options[name][1:2] for name in ("page_table", "seqlens_k")}
    alone_out, alone_lse = run(q[None, 150:187], k, v, **own, **extras)
    assert_same((alone_out[0], alone_lse[0]), (out[150:187], lse[:, 150:187]))
