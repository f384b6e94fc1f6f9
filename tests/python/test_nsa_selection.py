"""nsa.selection_attention, held to dense attention under the lists' mask."""

from functools import partial

import pytest
import torch

from attentile import nsa
from attentile._reference import assert_accurate
from attentile._reference import nsa as reference
from harness import (
    DEVICE,
    assert_same,
    batched,
    cpu_only,
    every_dtype,
    gpu_kernels_only,
    lengths,
    not_emulated,
    starts,
)
from nsa_inputs import (
    assert_reported,
    check_both_passes,
    check_each_sequence,
    positions,
    random_lists,
    run_both_passes,
    spans,
)
from paging import paginate

attend = partial(nsa.selection_attention, return_lse=True)


def mask_of(blocks, q, keys, block_size):
    return reference.block_mask(blocks, positions(q.shape[1], keys), keys, block_size, q.shape[2])


def check(q, k, v, block_size, count=4, **options):
    keys = k.shape[1]
    blocks = random_lists(q, k.shape[2], -(-keys // block_size), count)
    call = partial(attend, blocks=blocks, block_size=block_size, **options)
    check_both_passes(call, q, k, v, mask_of(blocks, q, keys, block_size), **options)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("heads", "sizes", "block_size", "queries", "keys"),
    [
        ((32, 2), (128, 128), 64, 25, 333),
        ((16, 1), (192, 128), 64, 20, 200),
        ((2, 2), (64, 64), 16, 190, 190),
        ((6, 1), (32, 32), 32, 70, 101),
        ((11, 1), (72, 40), 48, 20, 150),
        ((48, 1), (64, 64), 80, 9, 300),
        ((4, 1), (128, 128), 128, 50, 400),
        ((200, 1), (64, 64), 112, 2, 250),
        ((3, 1), (20, 12), 96, 30, 11),  # less than a block, and queries before the first key
    ],
)
def test_any_group_and_block_size(heads, sizes, block_size, queries, keys):
    check(*batched(2, queries, keys, heads, sizes), block_size)


@every_dtype
def test_every_dtype_with_a_scale(dtype):
    check(*batched(1, 40, 170, (8, 1), dtype=dtype), 32, scale=0.4)


@pytest.mark.memcheck
def test_more_blocks_than_the_loaders_table_holds():
    check(*batched(1, 3, 16 * 1100, (2, 1)), 16, count=40)


@pytest.mark.memcheck
@pytest.mark.parametrize("block_size", [64, 128])
def test_blocks_that_every_token_reads(block_size):
    """Their readers are many enough to be cut into pieces."""
    q, k, v = batched(1, 90, 240, (16, 1))
    blocks = lengths([0, 1]).expand(1, 90, 1, 2)
    call = partial(attend, blocks=blocks, block_size=block_size)
    check_both_passes(call, q, k, v, mask_of(blocks, q, 240, block_size))


@not_emulated
@pytest.mark.parametrize("sizes", [(128, 128), (192, 128)])
def test_a_long_sequence_has_the_same_bits_on_every_run(sizes):
    tokens = 3000 if DEVICE.type == "cuda" else 300
    q, k, v = batched(1, tokens, tokens, (32, 2), sizes)
    blocks = random_lists(q, 2, tokens // 64, 16)
    blocks[..., 0] = 0
    call = partial(attend, blocks=blocks)
    check_both_passes(call, q, k, v, mask_of(blocks, q, tokens, 64))
    runs = []
    for _ in range(3):
        torch.manual_seed(0)
        runs.append(run_both_passes(call, q, k, v))
    assert_same(runs[1:], [runs[0]] * 2)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counts_end_each_list(dtype):
    q, k, v = batched(2, 30, 200, (4, 2))
    blocks = random_lists(q, 2, 6, 5).to(dtype)
    counts = torch.randint(-1, 8, (2, 2, 30), dtype=dtype, device=DEVICE).mT
    used = blocks.masked_fill(torch.arange(5, device=DEVICE) >= counts[..., None], -1)
    call = partial(attend, blocks=blocks, counts=counts, block_size=32)
    check_both_passes(call, q, k, v, mask_of(used, q, 200, 32))


@pytest.mark.memcheck
def test_wild_blocks_count_as_absent():
    q, k, v = batched(1, 12, 100, (16, 1))
    blocks = lengths([2**31 - 1, -(2**31), 2**26, 1, 2**32], torch.int64).expand(1, 12, 1, 5)
    check_both_passes(partial(attend, blocks=blocks), q, k, v, mask_of(blocks, q, 100, 64))


def test_without_causal_a_token_sees_its_blocks_whole():
    q, k, v = batched(1, 70, 70, (4, 1))
    blocks = random_lists(q, 1, 3, 2)
    call = partial(attend, blocks=blocks, block_size=32, causal=False)
    check_both_passes(call, q, k, v, reference.block_mask(blocks, None, 70, 32, 4))


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [(16, 1), (6, 2)])
def test_packed_sequences_see_only_their_own_keys(heads):
    queries, keys = [30, 0, 5, 14], [150, 40, 5, 0]
    q, k, v = (x[0] for x in batched(1, sum(queries) + 5, sum(keys) + 7, heads))
    k[:3] = k[-4:] = v[:3] = v[-4:] = torch.nan
    blocks = random_lists(q, heads[1], 4, 3)
    layout = {"cu_seqlens_q": starts(queries, 2), "cu_seqlens_k": starts(keys, 3)}
    check_each_sequence(
        partial(attend, blocks=blocks, block_size=32, **layout), q, k, v,
        zip(spans(queries, 2), spans(keys, 3), strict=True),
        lambda rows, m, n: mask_of(blocks[None, rows], q[None, rows], n, 32),
    )  # fmt: skip


@pytest.mark.memcheck
def test_memory_past_a_length_is_not_read():
    queries, keys = [20, 7], [131, 30]
    q, k, v = batched(2, 20, 200, (8, 1))
    places = [((at, slice(queries[at])), (at, slice(keys[at]))) for at in range(2)]
    for at in range(2):
        q[at, queries[at] :] = k[at, keys[at] :] = v[at, keys[at] :] = torch.nan
    blocks = random_lists(q, 1, 3, 3)
    check_each_sequence(
        partial(attend, blocks=blocks, seqlens_q=lengths(queries), seqlens_k=lengths(keys)),
        q, k, v, places, lambda rows, m, n: mask_of(blocks[rows][None], q[rows][None], n, 64),
    )  # fmt: skip


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("page_size", "block_size", "queries"), [(1, 64, 1), (16, 96, 3), (37, 16, 20)]
)
def test_paged_caches(page_size, block_size, queries):
    keys = [300, 65, 0]
    q, k, v = batched(3, queries, 300, (32, 2), (192, 128))
    blocks = random_lists(q, 2, 300 // block_size, 4)
    k_pool, v_pool, options = paginate([k, v], keys, page_size)
    out, lse = attend(q, k_pool, v_pool, blocks, block_size=block_size, **options)
    masks = [
        reference.block_mask(blocks[None, at], positions(queries, count), 300, block_size, 32)
        for at, count in enumerate(keys)
    ]
    assert_accurate(out, q, k, v, lse=lse, mask=torch.cat(masks))


@pytest.mark.memcheck
def test_a_bad_page_matters_only_in_a_listed_block():
    q, k, v = batched(1, 1, 192, (16, 1))
    k_pool, v_pool, options = paginate([k, v], [192], 16)
    options["page_table"][0, 5] = -1
    for listed in ([0, 2], [0, 1]):
        blocks = lengths(listed).view(1, 1, 1, 2)
        call = partial(attend, q, k_pool, v_pool, blocks, **options)
        results = assert_reported("page outside", call) if 1 in listed else call()
        mask = mask_of(blocks, q, 192, 64)
        mask[..., 80:96] = False
        if results is not None:
            assert_accurate(results[0], q, k, v, lse=results[1], mask=mask)


@pytest.mark.memcheck
@pytest.mark.parametrize("offsets", [[0, 90, 40, 100], [-5, 10, 100, 2**31 - 1]])
def test_bad_offsets_are_reported_and_touch_no_other_memory(offsets):
    q, k, v = (x[0] for x in batched(1, 100, 100))
    layout = {"cu_seqlens_q": lengths(offsets), "cu_seqlens_k": lengths(offsets)}
    call = partial(attend, blocks=random_lists(q, 1, 2, 3), block_size=32, **layout)
    if results := assert_reported("cu_seqlens_q", lambda: run_both_passes(call, q, k, v)):
        assert all(x.isfinite().all() for x in (results[0], *results[-1].values()))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 70), (2, 5, 0)])
def test_empty_tensors(batch, queries, keys):
    check(*batched(batch, queries, keys), 16)


@pytest.mark.memcheck
@pytest.mark.parametrize(("keys", "block_size"), [(200, 64), (320, 80), (340, 112), (52, 16)])
def test_unlisted_blocks_may_hold_nan(keys, block_size):
    q, k, v = batched(1, 3, keys, (16, 1))
    blocks = lengths([0, 3]).expand(1, 3, 1, 2)
    call = partial(attend, blocks=blocks, block_size=block_size)
    clean = run_both_passes(call, q, k, v)
    for x in (k, v):
        x[:, block_size : 3 * block_size] = torch.nan
    out, *_, gradients = run_both_passes(call, q, k, v)
    assert_same(out, clean[0])
    assert all(x.isfinite().all() for x in gradients.values())


def test_huge_logits_give_no_nan():
    q, k, v = batched(1, 20, 100, (4, 1))
    call = partial(attend, blocks=random_lists(q, 1, 2, 2))
    out, _, _, _, gradients = run_both_passes(call, 3e4 * q, 3e4 * k, v)
    assert all(x.isfinite().all() for x in (out, *gradients.values()))


@cpu_only
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_older_instruction_sets(isa, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CPU_ISA", isa)
    check(*batched(1, 9, 150, (19, 1), (250, 13)), 80)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda blocks: {"blocks": blocks.float()}, "blocks has dtype"),
        (lambda blocks: {"blocks": blocks[:, 1:]}, "blocks has shape"),
        (lambda blocks: {"blocks": blocks[..., :0]}, "1 to 512 entries"),
        (lambda blocks: {"blocks": blocks, "counts": blocks}, "counts has shape"),
        (lambda blocks: {"blocks": blocks, "block_size": 256}, "block_size is 256"),
    ],
)
def test_bad_argument_is_named(change, message):
    q, k, v = batched(1, 4, 4)
    with pytest.raises(ValueError, match=message):
        attend(q, k, v, **change(random_lists(q, 1, 1, 2)))


@gpu_kernels_only
def test_wider_heads_are_refused():
    q, k, v = batched(1, 4, 4, sizes=(256, 256))
    with pytest.raises(NotImplementedError, match="takes up to 192"):
        attend(q, k, v, random_lists(q, 1, 1, 2))


def test_derivatives_that_it_lacks_are_refused():
    q, k, v = batched(1, 4, 16)
    blocks = random_lists(q, 1, 1, 2)
    with pytest.raises(NotImplementedError, match="page_table is forward only"):
        attend(q.requires_grad_(), k, v, blocks, page_table=lengths([[0]]))
    (d_q,) = torch.autograd.grad(attend(q, k, v, blocks)[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        d_q.sum().backward()
