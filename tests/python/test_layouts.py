"""Every layout of an input or of `out` gives the bits of the contiguous call."""

import pytest
import torch

import attentile
from harness import DEVICE, Guarded, assert_same, batched, check, coin, lengths, packed, randn, run
from layouts import LAYOUTS

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@every_layout
def test_inputs(layout):
    q, k, v = batched(2, 70, 150, heads=(4, 2))
    assert_same(run(*map(LAYOUTS[layout], (q, k, v)), causal=True), check(q, k, v, causal=True))


@every_layout
def test_packed_inputs(layout):
    q, k, v, options = packed([70, 9], [40, 150], heads=(4, 2))
    assert_same(run(*map(LAYOUTS[layout], (q, k, v)), **options), check(q, k, v, **options))


@every_layout
@pytest.mark.parametrize("mask_type", [torch.bool, torch.bfloat16], ids=str)
def test_options(layout, mask_type):
    q, k, v = batched(2, 40, 96, heads=(4, 2))
    options = {
        "sinks": randn(4),
        "alibi_slopes": randn(2, 4) / 10,
        "key_mask": coin(2, 96),
        "key_bias": randn(2, 96),
        "mask": randn(2, 4, 40, 96).relu().to(mask_type),
        "seqlens_k": lengths([96, 50]),
    }
    moved = {name: LAYOUTS[layout](x) for name, x in options.items()}
    assert_same(run(q, k, v, **moved), check(q, k, v, **options))


@every_layout
@pytest.mark.parametrize("sizes", [(64, 64), (20, 12)], ids=str)
def test_out(layout, sizes):
    q, k, v = batched(2, 70, 150, heads=(4, 2), sizes=sizes)
    expected = attentile.attention(q, k, v)
    out = LAYOUTS[layout](torch.full_like(expected, torch.nan))
    assert attentile.attention(q, k, v, out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_expanded_inputs(name, axis):
    inputs = dict(zip("qkv", batched(2, 70, 150, heads=(4, 2)), strict=True))
    expanded = inputs[name].narrow(axis, 0, 1).expand_as(inputs[name])
    expected = check(**inputs | {name: expanded.contiguous()})
    assert_same(run(**inputs | {name: expanded}), expected)


@pytest.mark.memcheck
def test_views_of_one_projection():
    q, k, v = randn(2, 150, 3, 2, 64, dtype=torch.bfloat16).unbind(2)
    assert_same(run(q, k, v), check(q.contiguous(), k.contiguous(), v.contiguous()))


def test_strides_of_unit_axes_do_not_matter():
    q, k, v = batched(1, 1, 70, heads=(1, 1))
    assert_same(run(q.as_strided(q.shape, (3, 5, 7, 1)), k, v), check(q, k, v))


@pytest.mark.parametrize(
    "size", [8, 36, 64, pytest.param(72, marks=pytest.mark.memcheck), 128, 200]
)
@pytest.mark.parametrize(("queries", "heads"), [(1, (3, 1)), (131, (2, 2)), (45, (7, 1))])
def test_nothing_is_written_around_out(size, queries, heads):
    q, k, v = batched(2, queries, 50, heads=heads, sizes=(size, size))
    for options in ({}, {"seqlens_q": lengths([queries // 2, queries])}):
        guarded = Guarded(q.shape)
        assert_same(run(q, k, v, out=guarded.tensor, **options), check(q, k, v, **options))
        guarded.assert_margins_untouched()


@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_out_may_be_an_input(name):
    q, k, v = batched(1, 256, 256, heads=(1, 1), sizes=(256, 256))
    inputs = {"q": q, "k": k, "v": v, "mask": randn(256, 256, dtype=q.dtype)}
    expected = run(**inputs)
    assert_same(run(**inputs, out=inputs[name].view(q.shape)), expected)


def test_out_may_partly_overlap_an_input():
    q, _, v = batched(1, 400, 400, heads=(1, 1))
    buffer = randn(1, 500, 1, 64, dtype=q.dtype)
    k, out = buffer[:, 100:], buffer[:, :400]
    expected = run(q, k, v)
    assert_same(run(q, k, v, out=out), expected)


def test_offsets_beyond_32_bits():
    """Only the touched pages of the two buffers, 8.7 GB each, ever get host memory."""
    try:
        source, sink = (
            torch.empty(2**32 + 2**26, dtype=torch.bfloat16, device=DEVICE) for _ in range(2)
        )
    except RuntimeError as error:
        pytest.skip(f"the address space was refused: {error}")

    def spread(x, axis, buffer, offset):
        strides = list(x.select(axis, 0).contiguous().stride())
        strides.insert(axis, (2**32 // (x.shape[axis] - 1) // 8 + 1) * 8)
        return buffer.as_strided(x.shape, strides, offset).copy_(x)

    q, k, v = batched(3, 33, 33, heads=(3, 3))
    mask = randn(3, 3, 33, 33, dtype=q.dtype)
    expected, expected_with_mask = check(q, k, v), check(q, k, v, mask=mask)
    for axis in range(3):
        *far, far_mask = (spread(x, axis, source, i << 16) for i, x in enumerate((q, k, v, mask)))
        out = spread(torch.zeros_like(q), axis, sink, 0)
        assert_same(run(*far, out=out), expected)
        assert_same(run(*far, out=out, mask=far_mask), expected_with_mask)
