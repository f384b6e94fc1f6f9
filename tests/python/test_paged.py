"""Attention over a paged cache: pages, layouts, batches of every mix, and every option."""

import pytest
import torch

import attentile
from harness import (
    DEVICE,
    assert_same,
    check,
    coin,
    every_dtype,
    lengths,
    randn,
    run,
)
from paging import CACHE_LAYOUTS, FP8, KINDS, draft_tree, paged, paginate, room

memcheck = pytest.mark.memcheck

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@memcheck
@every_kind
@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 256])
def test_page_size(page_size, kind):
    q, k, v, options = paged([270, 0, 47], page_size=page_size, **kind)
    check(q, k, v, causal=True, **options)


@every_kind
@every_dtype
def test_dtype(dtype, kind):
    q, k, v, options = paged([140, 65], dtype=dtype, **kind)
    check(q, k, v, **options)


@every_kind
@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=["16-bit", "fp8"])
def test_cache_layouts_give_the_same_bits(kv_dtype, kind):
    q, k, v, options = paged([70, 21], kv_dtype=kv_dtype, **kind | {"heads": (4, 2)})
    expected = check(q, k, v, **options)
    for name, layout in list(CACHE_LAYOUTS.items())[1:]:
        views = layout(k, v)
        assert not views[0].is_contiguous(), name
        assert_same(run(q, *views, **options), expected)


@pytest.mark.parametrize("q_tokens", [1, 40])
@pytest.mark.parametrize(
    "sizes",
    [(32, 32), (40, 40), (64, 128), (96, 96), (128, 128), (160, 160), (192, 128), (256, 256),
     (320, 320), (512, 512), (576, 512)],
    ids="{0[0]}-{0[1]}".format,
)  # fmt: skip
def test_head_size(sizes, q_tokens):
    q, k, v, options = paged([150, 41], q_tokens, sizes=sizes, heads=(2, 1))
    check(q, k, v, causal=True, **options)


def test_without_lengths_the_whole_table_counts():
    q, k, v, options = paged([48, 48])
    check(q, k, v, page_table=options["page_table"][:, :3])


def test_sequences_share_pages():
    q, k, v, options = paged([100, 100, 100])
    table = options["page_table"][:1].expand(3, -1)
    check(q, k, v, page_table=table, seqlens_k=lengths([100, 33, 64]))


def test_tables_and_lengths_of_any_type_and_layout():
    q, k, v, options = paged([100, 33])
    expected = check(q, k, v, **options)
    table, used = options["page_table"], options["seqlens_k"]
    for other in (table.long(), table.T.contiguous().T, table.repeat(1, 2)[:, : table.shape[1]]):
        assert_same(run(q, k, v, page_table=other, seqlens_k=used.long()), expected)


@memcheck
@pytest.mark.parametrize("page_size", [1, 16, 256])
@pytest.mark.parametrize("sizes", [(128, 128), (512, 512)], ids=["128", "512"])
def test_mixed_prefill_and_decode(sizes, page_size):
    q_lengths, k_lengths = [1, 70, 0, 16, 17, 1, 4, 0], [200, 150, 30, 16, 90, 0, 2, 0]
    q, k, v, options = paged(
        k_lengths, q_lengths, page_size=page_size, sizes=sizes, heads=(2, 1), padding=5
    )
    out, _ = check(q, k, v, causal=True, **options)
    assert not out[-5:].any()


@pytest.mark.parametrize("max_seqlen_q", [None, 4])
def test_packed_decode_with_padding_tokens(max_seqlen_q):
    q, k, v, options = paged([90, 17, 0, 130], [1, 4, 2, 0], padding=20)
    check(q, k, v, causal=True, **options | {"max_seqlen_q": max_seqlen_q})


@pytest.mark.parametrize("q_tokens", [4, 40])
def test_batched_queries_with_lengths(q_tokens):
    q, k, v, options = paged([90, 17, 50, 130], q_tokens)
    check(q, k, v, causal=True, seqlens_q=lengths([q_tokens, 0, 1, 3]), **options)


# Each takes the sizes (batch, heads, queries, keys).
OPTIONS = {
    "scale": lambda *_: {"scale": 0.03},
    "negative scale": lambda *_: {"scale": -0.05, "causal": True},
    "window": lambda *_: {"window": (37, 0)},
    "two-sided window": lambda *_: {"window": (20, 1)},
    "top left": lambda *_: {"causal": True, "align": "top_left"},
    "chunk": lambda *_: {"causal": True, "chunk": 48},
    "offsets": lambda *_: {"causal": True, "q_offset": 5, "k_offset": 30},
    "softcap": lambda *_: {"softcap": 2.0},
    "sinks": lambda b, h, m, n: {"sinks": 3 + randn(h), "window": (63, 0)},
    "alibi": lambda b, h, m, n: {"alibi_slopes": randn(b, h).abs() / 8, "causal": True},
    "key mask": lambda b, h, m, n: {"key_mask": coin(b, n)},
    "key bias": lambda b, h, m, n: {"key_bias": randn(b, n)},
    "boolean mask": lambda b, h, m, n: {"mask": coin(b, 1, m, n)},
    "additive mask": lambda b, h, m, n: {"mask": randn(h, m, n)},
    "tree": lambda b, h, m, n: {"tree_mask": draft_tree(m, b)},
    "all at once": lambda b, h, m, n: {
        "window": (100, 0), "softcap": 5.0, "sinks": randn(h), "alibi_slopes": randn(h).abs() / 8,
        "key_mask": coin(b, n, heads=0.8), "key_bias": randn(b, n), "mask": coin(m, n, heads=0.8),
        "tree_mask": draft_tree(m), "chunk": 128,
    },
}  # fmt: skip


@every_kind
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=memcheck if name == "all at once" else ()) for name in OPTIONS],
)
def test_option(name, kind):
    q, k, v, options = paged([170, 2, 45], **kind)
    check(q, k, v, **options, **OPTIONS[name](3, q.shape[2], q.shape[1], room(k, options)))


@every_kind
def test_keys_under_the_key_mask_may_hold_nan(kind):
    q, k, v, _ = paged([1, 1], **kind)
    key_mask = coin(2, 96)
    caches = [randn(2, 96, *x.shape[2:], dtype=x.dtype) for x in (k, v)]
    for cache in caches:
        cache[~key_mask] = torch.nan
    k, v, options = paginate(caches, [96, 50], 16, spare_entries=0)
    check(q, k, v, key_mask=key_mask, **options)


@every_kind
@pytest.mark.parametrize(
    "shape",
    [None, float, (), (1,), (2,), pytest.param((3, 2), marks=memcheck), (3, 1)],
    ids=lambda shape: getattr(shape, "__name__", str(shape)),
)
def test_fp8_scale_shape(shape, kind):
    q, k, v, options = paged([150, 0, 37], kv_dtype=FP8, **kind | {"heads": (4, 2)})
    if shape is float:
        options |= {"k_scale": 0.7, "v_scale": 2.3}
    elif shape is not None:
        options |= {name: 0.3 + randn(*shape).abs() for name in ("k_scale", "v_scale")}
    check(q, k, v, causal=True, **options)


@every_kind
def test_fp8_with_every_option(kind):
    q, k, v, options = paged([170, 2, 45], kv_dtype=FP8, dtype=torch.float16, page_size=3, **kind)
    options |= OPTIONS["all at once"](3, q.shape[2], q.shape[1], room(k, options))
    check(q, k, v, k_scale=1.5, v_scale=0.25, **options)


@pytest.mark.parametrize("q_tokens", [1, 40])
@pytest.mark.parametrize(
    "sizes", [(32, 32), (96, 96), (128, 128), (192, 128), (256, 256)], ids="{0[0]}-{0[1]}".format
)
def test_fp8_head_size(sizes, q_tokens):
    q, k, v, options = paged([150, 41], q_tokens, sizes=sizes, heads=(2, 1), kv_dtype=FP8)
    check(q, k, v, causal=True, k_scale=0.5, **options)


@pytest.mark.parametrize("q_tokens", [1, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_fp8_value_is_read_exactly(dtype, q_tokens):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    v = codes.masked_fill(codes % 128 == 127, 0).view(FP8).view(2, 1, 1, 128)
    q = randn(2, q_tokens, 1, 128, dtype=dtype)
    out = attentile.attention(q, torch.zeros_like(v), v, v_scale=0.5)
    assert_same(out, (v.to(dtype) / 2).expand_as(out))


@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_fp8_cache_under_queries_beyond_the_range_of_float16(size):
    q, k, v, options = paged([150, 41], 2, kv_dtype=FP8)
    q[:, 1] /= 64
    check(q * size, k, v, k_scale=1 / size, **options)


def test_fp8_scales_of_any_strides_or_as_numbers():
    q, k, v, options = paged([70, 37, 9], kv_dtype=FP8)
    scales = 0.3 + randn(3, 2).abs()
    expected = check(q, k, v, k_scale=scales, v_scale=scales[0], **options)
    transposed = scales.T.contiguous().T
    assert_same(run(q, k, v, k_scale=transposed, v_scale=transposed[0], **options), expected)
    number = float(scales[0, 0])
    assert_same(
        run(q, k, v, k_scale=number, v_scale=number, **options),
        run(q, k, v, k_scale=scales[0, 0], v_scale=scales[0, 0].expand(3, 2), **options),
    )


@pytest.mark.parametrize("q_tokens", [2, 40])
@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
def test_fp8_without_pages(is_packed, q_tokens):
    q = randn(2, q_tokens, 4, 64, dtype=torch.bfloat16)
    k, v = (randn(2, 90, 2, 64, dtype=FP8) for _ in "kv")
    options = {"seqlens_k": lengths([90, 41]), "k_scale": 0.5, "v_scale": 1 + randn(2, 2).abs()}
    if is_packed:
        k, v, options["cu_seqlens_k"] = k.flatten(0, 1), v.flatten(0, 1), lengths([0, 90, 180])
    check(q, k, v, causal=True, **options)


@pytest.mark.parametrize("q_tokens", [1, 70])
@pytest.mark.parametrize("sizes", [(512, 512), (576, 512), (300, 260), (64, 512)], ids=str)
def test_wide_heads_without_pages(sizes, q_tokens):
    q = randn(2, q_tokens, 4, sizes[0], dtype=torch.bfloat16)
    k, v = (randn(2, 100, 2, size, dtype=torch.bfloat16) for size in sizes)
    check(q, k, v, causal=True)


@every_kind
@pytest.mark.parametrize("k_lengths", [[], [0], [0, 0, 0]], ids=str)
def test_nothing_to_attend_to_gives_zeros(k_lengths, kind):
    q, k, v, options = paged(k_lengths, **kind)
    for pages, entries in ((2, 2), (0, 2), (2, 0)):
        table = options["page_table"][:, :entries]
        out, lse = check(q, k[:pages], v[:pages], **options | {"page_table": table})
        assert not out.any()
        assert lse.isneginf().all()
