"""key_ranges and block_mask, held to dense attention under the same mask written out."""

from dataclasses import replace

import pytest
import torch

import attentile
from attentile import _dropout, _fp8
from attentile._attention import attention_with_seed
from attentile._reference import assert_accurate, assert_gradients_accurate
from attentile._reference.fp8_accuracy import assert_near_exact
from attentile.masks import BlockMask
from gradients import both_modes, differentiate, keep_mask, random_d_lse, random_d_out
from harness import (
    DEVICE,
    ON_HOPPER,
    assert_same,
    batched,
    coin,
    compiled,
    every_dtype,
    every_tuned_size,
    gpu_kernels_only,
    gpu_only,
    lengths,
    not_emulated,
    randn,
    run,
    starts,
)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int64).to(DEVICE, torch.int32)


def random_ranges(planes, queries, keys, count):
    """Runs of queries have like ranges, so that tiles of all three kinds occur."""
    runs = integers(-40, keys + 40, *planes, -(-queries // 150), count, 2)
    runs[..., 0, :] = runs[..., 0, :].sort().values
    jitter = integers(-9, 9, *planes, queries, count, 2)
    return runs.repeat_interleave(150, -3)[..., :queries, :, :] + jitter


def random_blocks(planes, queries, keys, size, patterns=3):
    """With entries that name no pattern."""
    shape = (*planes, -(-queries // size), -(-keys // size))
    blocks = integers(-1, patterns + 3, *shape).where(coin(*shape, heads=0.4), coin(*shape).int())
    words = integers(-(2**31), 2**31, patterns, size, size // 32)
    words[:, 5] = 0
    return BlockMask(blocks, words, queries, keys)


def written_out(q, k, key_ranges=None, block_mask=None):
    query, key = (torch.arange(x.shape[1], device=DEVICE) for x in (q, k))
    visible = torch.ones(1, 1, len(query), len(key), dtype=torch.bool, device=DEVICE)
    if key_ranges is not None:
        inside = ((key_ranges[..., :1] <= key) & (key < key_ranges[..., 1:])).any(-2)
        visible = visible & (inside[:, None] if inside.dim() == 3 else inside)
    if block_mask is not None:
        size, query = block_mask.block_size, query[:, None]
        entries = block_mask.blocks[..., query // size, key // size]
        shown = entries == 1
        for index, words in enumerate(block_mask.patterns):
            bits = words[query % size, key % size // 32] >> key % 32 & 1
            shown = shown | ((entries == index + 2) & (bits == 1))
        visible = visible & shown
    return visible


def check(q, k, v, custom, *, deterministic=False, **options):
    explicit = options | {"mask": written_out(q, k, **custom)}
    if "mask" in options:
        explicit["mask"] = options["mask"].masked_fill(~explicit["mask"], -torch.inf)
    out = q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)
    out, lse = run(q, k, v, out=out, **custom, **options)
    assert_accurate(out, q, k, v, lse=lse, **explicit)
    d_out, d_lse = random_d_out(q, v), random_d_lse(q)
    gradients = differentiate(
        d_out, q, k, v, d_lse=d_lse, deterministic=deterministic, **custom, **options
    )
    assert_gradients_accurate(gradients, d_out, q, k, v, d_lse=d_lse, **explicit)
    return out, gradients


@pytest.mark.memcheck
@both_modes
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    ("planes", "count", "queries", "keys"),
    [
        ((), 1, 300, 830),
        ((2,), 3, 400, 129),
        ((1, 4), 2, 129, 50),
        ((), 2, 1, 300),
        ((2, 4), 8, 256, 1024),
    ],
)
def test_random_ranges(planes, count, queries, keys, size, deterministic):
    q, k, v = batched(2, queries, keys, (4, 2), (size, size))
    custom = {"key_ranges": random_ranges(planes, queries, keys, count)}
    check(q, k, v, custom, deterministic=deterministic)


@pytest.mark.memcheck
@both_modes
@pytest.mark.parametrize(("size", "block_size"), [(64, 64), (64, 128), (128, 64), (128, 128)])
@pytest.mark.parametrize(
    ("planes", "queries", "keys"),
    [((1, 1), 300, 830), ((2, 1), 400, 129), ((1, 3), 129, 50), ((2, 3), 128, 1024)],
)
def test_random_blocks(planes, queries, keys, size, block_size, deterministic):
    q, k, v = batched(2, queries, keys, (3, 1), (size, size))
    custom = {"block_mask": random_blocks(planes, queries, keys, block_size)}
    check(q, k, v, custom, deterministic=deterministic)


def both_kinds(planes, queries, keys):
    return {
        "key_ranges": random_ranges(planes, queries, keys, 4),
        "block_mask": random_blocks(planes, queries, keys, 64),
    }


@every_dtype
@every_tuned_size
@both_modes
def test_both_kinds_at_once(sizes, dtype, deterministic):
    custom = both_kinds((1, 2), 140, 850)
    check(*batched(1, 140, 850, (2, 1), sizes, dtype), custom, deterministic=deterministic)


@pytest.mark.memcheck
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"causal": True},
        lambda: {"window": (100, 20), "align": "top_left", "sinks": randn(6)},
        lambda: {"chunk": 96, "q_offset": 7, "batch_invariant": True, "num_splits": 3},
        lambda: {"softcap": 5.0, "alibi_slopes": randn(6).abs() / 50},
        lambda: {"key_mask": coin(2, 333, heads=0.8), "key_bias": randn(2, 333)},
        lambda: {"mask": randn(2, 6, 200, 333), "scale": -0.1},
    ],
    ids=["causal", "window", "chunk", "softcap", "keys", "mask"],
)
def test_with_other_options(options, size):
    q, k, v = batched(2, 200, 333, (6, 2), (size, size))
    options = options()
    if "key_mask" in options:
        k[~options["key_mask"]] = v[~options["key_mask"]] = torch.nan
    custom = both_kinds((2, 1), 200, 333)
    check(q, k, v, custom if size == 64 else {"key_ranges": custom["key_ranges"]}, **options)


def test_with_dropout():
    q, k, v = batched(1, 200, 333)
    custom, seed, d_out = (
        both_kinds((1, 2), 200, 333),
        _dropout.draw_seed(DEVICE),
        random_d_out(q, v),
    )
    explicit = {"mask": written_out(q, k, **custom), "dropout": 0.3}
    explicit["keep"] = keep_mask(seed, q, k, explicit)
    assert_accurate(attention_with_seed(seed, q, k, v, dropout=0.3, **custom), q, k, v, **explicit)
    gradients = differentiate(d_out, q, k, v, seed=seed, dropout=0.3, **custom)
    assert_gradients_accurate(gradients, d_out, q, k, v, **explicit)


@both_modes
def test_a_tile_finds_blocks_that_lie_far_apart(deterministic):
    """Its loaders look at 32 blocks at a time."""
    for queries, keys in ((130, 9000), (9000, 130)):
        grid = coin(1, 2, -(-queries // 128), -(-keys // 128), heads=0.04)
        grid[0, 1, -1, -1] = True
        mask = BlockMask(grid.int(), integers(0, 1, 0, 128, 4), queries, keys)
        check(*batched(1, queries, keys), {"block_mask": mask}, deterministic=deterministic)


@not_emulated
@both_modes
@pytest.mark.parametrize("size", [64, 128])
def test_more_tiles_than_multiprocessors(size, deterministic):
    tokens = 2500 if DEVICE.type == "cuda" else 600
    q, k, v = batched(2, tokens, tokens, (8, 4), (size, size))
    check(
        q, k, v, {"key_ranges": random_ranges((2,), tokens, tokens, 2)}, deterministic=deterministic
    )
    custom = {"block_mask": random_blocks((1, 8), tokens, tokens, 128)}
    check(q, k, v, custom, deterministic=deterministic)


@both_modes
def test_rows_that_see_nothing_give_zeros(deterministic):
    q, k, v = batched(1, 300, 900)
    ranges = lengths([[5, 5], [9, 2], [-7, 0], [900, 2**31 - 1]]).repeat(300, 1, 1)
    ranges[200, 0] = lengths([-(2**31), 100])
    out, gradients = check(q, k, v, {"key_ranges": ranges}, deterministic=deterministic)
    for x in (out, gradients["q"]):
        assert x[0].flatten(1).any(1).nonzero().tolist() == [[200]]
    assert not gradients["k"][:, 100:].any()
    assert not gradients["v"][:, 100:].any()


@both_modes
def test_queries_never_read_hidden_blocks(deterministic):
    q, k, v = batched(1, 256, 1024)
    grid = torch.zeros(2, 8, dtype=torch.bool, device=DEVICE)
    grid[0, 1] = grid[1, 7] = True
    mask = BlockMask.from_grid(grid)
    clean = run(q, k, v, block_mask=mask)
    k[:, 256:896] = v[:, 256:896] = torch.nan
    assert_same(run(q, k, v, block_mask=mask), clean)
    d_out = random_d_out(q, v)
    gradients = differentiate(d_out, q, k, v, block_mask=mask, deterministic=deterministic)
    assert gradients["q"].isfinite().all()


def test_deterministic_gradients_repeat():
    q, k, v = batched(1, 300, 900, (4, 2))
    custom, d_out = both_kinds((1, 4), 300, 900), random_d_out(q, v)
    first, second = (differentiate(d_out, q, k, v, deterministic=True, **custom) for _ in range(2))
    assert_same(list(first.values()), list(second.values()))


def test_any_layout_and_width_of_integers():
    q, k, v = batched(2, 70, 200)
    ranges = random_ranges((2, 2), 70, 200, 2)
    ranges[..., 0, 1, :] = lengths([150, 200])
    expected = run(q, k, v, key_ranges=ranges)
    wide = ranges.long()
    wide[..., 0, 1, 1] = 2**32
    strided = torch.stack([ranges, ranges], -1).transpose(0, 2).contiguous().transpose(0, 2)
    for same in (wide, strided[..., 0]):
        assert_same(run(q, k, v, key_ranges=same), expected)
    shared = ranges[:1, :1]
    expanded = shared.expand_as(ranges)
    assert_same(run(q, k, v, key_ranges=expanded), run(q, k, v, key_ranges=shared))


@pytest.mark.parametrize("shape", [(0, 5, 5, 2), (1, 0, 5, 2), (1, 5, 0, 2), (1, 5, 5, 0)])
def test_empty_problems(shape):
    batch, queries, keys, heads = shape
    q, k, v = batched(batch, queries, keys, (heads, 1))
    custom = both_kinds((batch, heads), queries, keys)
    assert not attentile.attention(q, k, v, **custom).any()
    assert not any(x.any() for x in differentiate(random_d_out(q, v), q, k, v, **custom).values())


@pytest.mark.memcheck
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("planes", "queries", "keys"), [((1, 1), 300, 2700), ((2, 4), 129, 50)])
def test_fp8_attention(planes, queries, keys, size):
    q, k, v = batched(planes[0], queries, keys, (4, 2), (size, size))
    customs = both_kinds(planes, queries, keys)
    for (name, mask), options in zip(
        customs.items(), ({"causal": True}, {"key_mask": coin(len(k), keys)}), strict=True
    ):
        results = attentile.fp8_attention(q, k, v, return_lse=True, **{name: mask}, **options)
        assert_near_exact(results, q, k, v, mask=written_out(q, k, **{name: mask}), **options)


@gpu_kernels_only
@pytest.mark.parametrize("size", [64, 128, 256])
def test_masks_take_the_tuned_kernels(size):
    q, k, v = batched(1, 300, 300, sizes=(size, size))
    custom = {"key_ranges": random_ranges((), 300, 300, 1)}
    assert ("_custom " if ON_HOPPER and size <= 128 else "_general ") in attentile.explain(
        q, k, v, **custom
    )
    assert "_custom " in _fp8.explain(q, k, v, **custom)


def test_it_compiles_with_its_gradients(fresh_compiler):
    leaves = [x.requires_grad_() for x in batched(1, 200, 200)]
    custom, results = both_kinds((1, 1), 200, 200), []
    for function in (attentile.attention, compiled(attentile.attention)):
        out = function(*leaves, deterministic=True, **custom)
        results.append([out, *torch.autograd.grad(out.sum(), leaves)])
    assert_same(*results)


@gpu_only
def test_a_graph_follows_a_grid_that_changes():
    q, k, v = batched(1, 1024, 1024, (4, 4), (128, 128))
    grid = coin(4, 8, 8)

    def step():
        return attentile.attention(q, k, v, block_mask=BlockMask.from_grid(grid))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for _ in range(3):
        grid.copy_(coin(4, 8, 8))
        graph.replay()
        assert_same(out, step())


def blocks_with(**changes):
    return {"block_mask": replace(random_blocks((1, 1), 70, 200, 64), **changes)}


def ranges_of(*shape):
    return {"key_ranges": integers(0, 9, *shape)}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ranges_of(71, 1, 2), ValueError, "made for 71 queries; q has 70"),
        (lambda: ranges_of(3, 70, 1, 2), ValueError, "made for 3 sequences"),
        (lambda: ranges_of(1, 2, 70, 1, 2), ValueError, "made for 2 heads"),
        (lambda: ranges_of(70, 9, 2), ValueError, "9 ranges for each query"),
        (lambda: ranges_of(70, 0, 2), ValueError, "0 ranges for each query"),
        (lambda: ranges_of(70, 2), ValueError, "key_ranges has shape"),
        (lambda: ranges_of(70, 2, 3), ValueError, "key_ranges has shape"),
        (lambda: {"key_ranges": randn(70, 1, 2)}, ValueError, "key_ranges has dtype"),
        (lambda: {"key_ranges": [(0, 1)]}, TypeError, "key_ranges has type list"),
        (lambda: {"block_mask": coin(2, 4)}, TypeError, "must be an attentile.masks.BlockMask"),
        (lambda: blocks_with(queries=69), ValueError, "made for 69 queries and 200 keys"),
        (lambda: blocks_with(keys=256), ValueError, "made for 70 queries and 256 keys"),
        (lambda: blocks_with(blocks=integers(0, 2, 1, 3, 2, 4)), ValueError, "made for 3 heads"),
        (lambda: blocks_with(blocks=integers(0, 2, 1, 1, 2, 3)), ValueError, "blocks has shape"),
        (lambda: blocks_with(patterns=integers(0, 2, 1, 32, 1)), ValueError, "patterns has shape"),
        (
            lambda: blocks_with() | {"seqlens_k": lengths([9, 9])},
            NotImplementedError,
            "block_mask cannot be combined with seqlens",
        ),
    ],
)
def test_bad_masks_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        attentile.attention(*batched(2, 70, 200, (4, 2)), **make())


def test_what_masks_do_not_combine_with_is_refused():
    q, k, v = batched(1, 70, 70)
    custom, layout = ranges_of(70, 1, 2), starts([70])
    with pytest.raises(NotImplementedError, match="give the documents as ranges"):
        attentile.attention(q[0], k[0], v[0], cu_seqlens_q=layout, cu_seqlens_k=layout, **custom)
    with pytest.raises(NotImplementedError, match="head sizes over 256"):
        attentile.attention(*batched(1, 70, 70, sizes=(512, 512)), **custom)
    with pytest.raises(NotImplementedError, match="neither repair_tau nor diagonal_first"):
        attentile.fp8_attention(q, k, v, diagonal_first=True, **custom)
