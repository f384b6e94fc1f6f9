"""The drop-in's padding and rotary helpers."""

import pytest
import torch

from attentile.compat.flash_attn.bert_padding import pad_input, unpad_input
from attentile.compat.flash_attn.layers.rotary import apply_rotary_emb
from harness import DEVICE, assert_same, lengths, randn, starts


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64])
def test_unpad_and_pad(mask_dtype):
    x = randn(3, 4, 2, 5).requires_grad_()
    used = lengths([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]], mask_dtype)
    rows, indices, cu_seqlens, longest, seqused = unpad_input(x, used)
    assert_same(rows, x[used.bool()])
    assert_same(indices, lengths([1, 2, 8, 10, 11], torch.int64))
    assert_same((cu_seqlens, seqused), (starts([2, 0, 3]), lengths([2, 0, 3])))
    assert longest == 3 and type(longest) is int

    padded, d_padded = pad_input(rows, indices, 3, 4), torch.randn_like(x)
    assert_same(padded, x * used[..., None, None])
    assert_same(torch.autograd.grad(padded, x, d_padded)[0], d_padded * used[..., None, None])


def test_unused_tokens_are_packed_but_not_counted_as_used():
    used, unused = lengths([[1, 0, 0], [1, 1, 0]]), lengths([[0, 1, 1], [0, 0, 0]])
    _, indices, cu_seqlens, longest, seqused = unpad_input(randn(2, 3, 8), used, unused)
    assert indices.tolist() == [0, 1, 2, 3, 4]
    assert (cu_seqlens.tolist(), longest, seqused.tolist()) == ([0, 3, 5], 3, [1, 2])
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 3\]"):
        unpad_input(randn(2, 4, 8), used)


def rotated(x, angles, interleaved):
    """Each pair of channels as a complex number, turned by its angle."""
    half = angles.shape[-1]
    pairs, rest = x[..., : 2 * half], x[..., 2 * half :]
    pairs = pairs.unflatten(-1, (half, 2)) if interleaved else pairs.unflatten(-1, (2, half)).mT
    turned = torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles)[..., None, :]
    pairs = torch.view_as_real(turned)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), rest], -1)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("offsets", "cu_seqlens", "positions"),
    [
        (2, None, [[2, 3, 4], [2, 3, 4]]),
        ([0, 6], None, [[0, 1, 2], [6, 7, -1]]),
        (1, [0, 2, 2, 5], [1, 2, 1, 2, 3]),
        ([4, 0, 1], [0, 2, 2, 5], [4, 5, 1, 2, 3, -1]),
    ],
)
def test_rotary(offsets, cu_seqlens, positions, interleaved, inplace):
    """Position -1 stands for no rotation."""
    positions, angles = torch.tensor(positions), torch.randn(8, 4)
    x = torch.randn(*positions.shape, 2, 12, requires_grad=True)
    expected = rotated(x, angles[positions] * (positions >= 0)[..., None], interleaved)

    given, angles = x.to(DEVICE, copy=True), angles.to(DEVICE)
    offsets = offsets if isinstance(offsets, int) else lengths(offsets)
    packing = () if cu_seqlens is None else (lengths(cu_seqlens), 3)
    out = apply_rotary_emb(
        given, angles.cos(), angles.sin(), interleaved, inplace, offsets, *packing
    )
    assert_same(given, out if inplace else x.to(DEVICE))
    torch.testing.assert_close(out.cpu(), expected)
    d_out = torch.randn_like(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, d_out) for y in (out.cpu(), expected)))


def test_rotary_rounds_once():
    x, cos, sin = (randn(*shape, dtype=torch.bfloat16) for shape in [(2, 5, 3, 8), (5, 4), (5, 4)])
    in_float32 = apply_rotary_emb(x.float(), cos.float(), sin.float())
    assert_same(apply_rotary_emb(x, cos, sin), in_float32.bfloat16())


@pytest.mark.parametrize(
    ("x_shape", "table_shape", "options", "message"),
    [
        ((5, 2, 8), (5, 4), {}, "x has shape"),
        ((1, 5, 2, 8), (5, 8), {}, r"\[positions, at most 4\]"),
        ((1, 5, 2, 8), (5, 4), {"seqlen_offsets": 1}, "must have 6 or more"),
        ((1, 5, 2, 8), (5, 4), {"seqlen_offsets": torch.tensor([0, 0])}, "seqlen_offsets has"),
        ((5, 2, 8), (5, 4), {"cu_seqlens": torch.tensor([0, 5])}, "max_seqlen is None"),
    ],
)
def test_rotary_refuses_bad_input(x_shape, table_shape, options, message):
    with pytest.raises(ValueError, match=message):
        apply_rotary_emb(randn(*x_shape), randn(*table_shape), randn(*table_shape), **options)
