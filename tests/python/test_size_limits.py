"""Input past each documented size limit gets a clear refusal, before anything large is made."""

import time

import pytest
import torch

import attentile
from attentile import indexer, mla, nsa, v4
from harness import DEVICE, gpu_kernels_only

BF16, FP8, INT32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
LIMIT, ENTRY_LIMIT = 2**30, 2**28
MOST_SECONDS = 2


def rows(*shape, dtype=BF16):
    """Of any size, in the memory of one row."""
    return torch.zeros(shape[-1], device=DEVICE).to(dtype).expand(shape)


def same(*shape, dtype=INT32):
    """Of any size, in the memory of one element."""
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(shape)


def qkv(batch=1, queries=2, keys=2, heads=1, sizes=(64, 64)):
    k, v = (rows(batch, keys, 1, size) for size in sizes)
    return rows(batch, queries, heads, sizes[0]), k, v


def index_inputs(tokens=2, keys=8, heads=4):
    q, k = rows(tokens, heads, 128, dtype=FP8), rows(keys, 128, dtype=FP8)
    weights, k_scale = same(tokens, heads, dtype=torch.float32), same(keys, dtype=torch.float32)
    return {"q": q, "k": k, "weights": weights, "k_scale": k_scale}


def kl_loss(tokens=2, keys=8, index_heads=4):
    index = rows(tokens, index_heads, 128), rows(keys, 128), rows(tokens, index_heads)
    return indexer.kl_loss(*index, rows(tokens, 2, 512), rows(keys, 512))


def sparse(tokens=2, entries=8, **options):
    return mla.sparse_attention(
        rows(tokens, 8, 512), rows(8, 512), same(tokens, entries), **options
    )


def selection(count=2, block_size=64, **shape):
    q, k, v = qkv(**shape)
    return nsa.selection_attention(q, k, v, same(*q.shape[:2], 1, count), block_size=block_size)


def select_blocks(queries=2, **options):
    q, k, _ = qkv(queries=queries)
    return nsa.select_blocks(q, k, same(1, 1, queries, dtype=torch.float32), **options)


def append(new_tokens=1, room=8):
    cache = torch.zeros(1, 8, 1, 64, dtype=BF16, device=DEVICE)
    table = same(1, room // 8)
    new = rows(1, new_tokens, 1, 64)
    return attentile.append_kv(cache, None, new, None, seqlens_k=same(1), page_table=table)


def prepare(function, q):
    return function(q, positions=same(len(q)), rotary_table=rows(8, 64))


def compress(tokens):
    x, table = rows(1, tokens, 128), rows(8, 64, dtype=torch.float32)
    return v4.compress(x, x, position_bias=rows(128, 128), rotary_table=table)


def two_segment(tokens=1, keys=8):
    k = rows(1, keys, 64)
    return v4.two_segment_attention(rows(1, 1, tokens, 64), k, k.mT, n_compressed=0, window_len=8)


# Name: (the size or the limit, which the message must give, the call).
EVERYWHERE = {
    "head size": (577, lambda: attentile.attention(*qkv(sizes=(577, 64)))),
    "value size": (513, lambda: attentile.attention(*qkv(sizes=(64, 513)))),
    "head size with dropout": (
        256,
        lambda: attentile.attention(*qkv(sizes=(264, 64)), dropout=0.1),
    ),
    "batch": (LIMIT, lambda: attentile.attention(*qkv(batch=LIMIT))),
    "heads": (LIMIT, lambda: attentile.attention(*qkv(heads=LIMIT))),
    "queries": (LIMIT, lambda: attentile.attention(*qkv(queries=LIMIT))),
    "keys": (LIMIT, lambda: attentile.attention(*qkv(keys=LIMIT))),
    "keys beyond 32 bits": (2**32 + 2, lambda: attentile.attention(*qkv(keys=2**32 + 2))),
    "keys to decode": (LIMIT, lambda: attentile.attention(*qkv(keys=LIMIT), seqlens_k=same(1))),
    "queries in training": (
        LIMIT,
        lambda: attentile.attention(*(x.requires_grad_() for x in qkv(queries=LIMIT))),
    ),
    "keys of a page table": (
        LIMIT // 2,
        lambda: attentile.attention(*qkv(), page_table=same(1, LIMIT // 2)),
    ),
    "splits": (257, lambda: attentile.attention(*qkv(), num_splits=257)),
    "key ranges": (9, lambda: attentile.attention(*qkv(), key_ranges=same(2, 9, 2))),
    "head size with key ranges": (
        256,
        lambda: attentile.attention(*qkv(sizes=(264, 64)), key_ranges=same(2, 1, 2)),
    ),
    "fp8 head size": (264, lambda: attentile.fp8_attention(*qkv(sizes=(264, 64)))),
    "fp8 head size with repair": (
        136,
        lambda: attentile.fp8_attention(*qkv(sizes=(136, 64)), repair_tau=0.0),
    ),
    "fp8 queries": (LIMIT, lambda: attentile.fp8_attention(*qkv(queries=LIMIT))),
    "fp8 keys": (LIMIT, lambda: attentile.fp8_attention(*qkv(keys=LIMIT))),
    "mla keys": (LIMIT, lambda: mla.decode(rows(1, 1, 8, 576), rows(1, LIMIT, 576))),
    "appended tokens": (LIMIT, lambda: append(new_tokens=LIMIT)),
    "room to append": (LIMIT // 8, lambda: append(room=LIMIT)),
    "queries to prepare": (LIMIT, lambda: prepare(mla.prepare_query, rows(LIMIT, 128, 64))),
    "v4 queries to prepare": (LIMIT, lambda: prepare(v4.prepare_query, rows(LIMIT, 64, 512))),
    "indexer heads": (65, lambda: indexer.select(**index_inputs(heads=65), topk=4)),
    "indexer k": (4097, lambda: indexer.select(**index_inputs(), topk=4097)),
    "indexer keys": (LIMIT, lambda: indexer.select(**index_inputs(keys=LIMIT), topk=4)),
    "indexer tokens": (LIMIT, lambda: indexer.select(**index_inputs(tokens=LIMIT), topk=2048)),
    "logits keys": (LIMIT, lambda: indexer.logits(**index_inputs(4096, keys=LIMIT))),
    "topk k": (4097, lambda: attentile.topk(same(2, 8, dtype=torch.float32), 4097)),
    "topk columns": (LIMIT, lambda: attentile.topk(same(4096, LIMIT, dtype=BF16), 4)),
    "topk rows": (LIMIT, lambda: attentile.topk(rows(LIMIT, 8, dtype=torch.float32), 2048)),
    "loss heads": (65, lambda: kl_loss(index_heads=65)),
    "loss tokens": (LIMIT, lambda: kl_loss(tokens=LIMIT)),
    "loss keys": (LIMIT, lambda: kl_loss(keys=LIMIT)),
    "sparse tokens": (LIMIT, lambda: sparse(tokens=LIMIT)),
    "sparse entries": (LIMIT, lambda: sparse(entries=LIMIT)),
    "sparse splits": (257, lambda: sparse(num_splits=257)),
    "v4 queries": (LIMIT, lambda: v4.attention(rows(1, LIMIT, 8, 512), rows(1, 8, 512))),
    "v4 keys": (LIMIT, lambda: v4.attention(rows(1, 1, 8, 512), rows(1, LIMIT, 512))),
    "v4 tokens to compress": (LIMIT, lambda: compress(LIMIT)),
    "two-segment queries": (LIMIT, lambda: two_segment(tokens=LIMIT)),
    "two-segment keys": (LIMIT, lambda: two_segment(keys=LIMIT)),
    "nsa head size": (264, lambda: selection(sizes=(264, 64))),
    "nsa block size": (144, lambda: selection(block_size=144)),
    "nsa listed blocks": (513, lambda: selection(count=513)),
    "nsa chosen blocks": (513, lambda: select_blocks(count=513)),
    "nsa selection's queries": (LIMIT, lambda: selection(queries=LIMIT)),
    "nsa choosing queries": (ENTRY_LIMIT + 1, lambda: select_blocks(queries=ENTRY_LIMIT + 1)),
    "nsa tokens to compress": (
        ENTRY_LIMIT + 1,
        lambda: nsa.compress(rows(1, ENTRY_LIMIT + 1, 64, 128)),
    ),
    "nsa pages to compress": (
        2 * ENTRY_LIMIT,
        lambda: nsa.compress(rows(1, 64, 64, 128), page_table=same(1, ENTRY_LIMIT // 32)),
    ),
    "nsa queries over entries": (
        ENTRY_LIMIT + 1,
        lambda: nsa.compression_attention(*qkv(queries=ENTRY_LIMIT + 1)),
    ),
    "nsa whole": (
        ENTRY_LIMIT + 1,
        lambda: nsa.attention(
            *qkv(queries=ENTRY_LIMIT + 1, keys=ENTRY_LIMIT + 1, heads=64),
            rows(1, ENTRY_LIMIT + 1, 64, 3),
        ),
    ),
}

ON_A_GPU = {
    "rotary columns": (72, lambda: mla.decode(rows(1, 1, 8, 328), rows(1, 8, 328), value_dim=256)),
    "tiles": (r"\d+ tiles", lambda: attentile.attention(*qkv(batch=2**20, queries=2**20))),
    "invariant sequences": (
        2**19,
        lambda: attentile.attention(*qkv(batch=2**19), batch_invariant=True),
    ),
    "split sequences": (2**19, lambda: attentile.attention(*qkv(batch=2**19), num_splits=2)),
    "nsa head size": (200, lambda: selection(sizes=(200, 64))),
    "nsa value size": (136, lambda: selection(sizes=(64, 136))),
}


def assert_refused_quickly(size, call):
    """An attempt to allocate such sizes would end in RuntimeError, which does not pass."""
    started = time.process_time()
    with pytest.raises((ValueError, NotImplementedError), match=rf"\b{size}\b"):
        call()
    assert time.process_time() - started < MOST_SECONDS


@pytest.fixture(scope="module", autouse=True)
def device_is_awake():
    attentile.attention(*qkv())


@pytest.mark.parametrize("limit", EVERYWHERE)
def test_limits_of_every_back_end(limit):
    assert_refused_quickly(*EVERYWHERE[limit])


@gpu_kernels_only
@pytest.mark.parametrize("limit", ON_A_GPU)
def test_limits_of_a_gpu(limit):
    assert_refused_quickly(*ON_A_GPU[limit])
