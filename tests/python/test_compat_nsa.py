"""The drop-ins for cuDNN's and flash-linear-attention's NSA."""

import math
from functools import partial

import pytest
import torch

from attentile._reference import assert_accurate
from attentile._reference import nsa as reference
from attentile._reference.nsa import Sizes
from attentile.compat import cudnn_nsa
from attentile.compat.fla_nsa import parallel_nsa
from gradients import random_d_out
from harness import DEVICE, assert_same, batched, lengths, packed, randn, starts
from nsa_inputs import positions, random_lists, spans
from paging import FP8


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def ratio_mask(queries, entries):
    ratio = max(queries // max(entries, 1), 1)
    return reference.entry_mask(positions(queries, queries), entries, ratio, ratio)


@pytest.mark.parametrize(("queries", "entries"), [(10, 3), (128, 4), (5, 9), (5, 0)])
def test_compression_infers_its_ratio(queries, entries):
    q, k, v = batched(2, queries, entries, (4, 2), (32, 32))
    results = cudnn_nsa.compression_attention_wrapper(*heads_first(q, k, v), enable_lse=True)
    out, lse = results
    assert results["o_tensor"] is out and results["lse_tensor"] is lse and lse.is_contiguous()
    assert out.transpose(1, 2).is_contiguous()
    assert_accurate(out.transpose(1, 2), q, k, v, lse=lse, mask=ratio_mask(queries, entries))


def test_each_packed_sequence_has_its_own_ratio():
    queries, entries = [64, 32, 50, 7], [8, 4, 10, 7]
    q, k, v, layout = packed(queries, entries)
    out, lse = cudnn_nsa.compression_attention_wrapper(
        q, k, v, *(x.long() for x in layout.values()), enable_lse=True
    )
    assert lse.shape == (153, 2, 1) and lse.stride(0) == 1
    for rows, keys in zip(spans(queries), spans(entries), strict=True):
        own = (q[None, rows], k[None, keys], v[None, keys])
        mask = ratio_mask(own[0].shape[1], own[1].shape[1])
        assert_accurate(out[None, rows], *own, lse=lse[rows].permute(2, 1, 0), mask=mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.bfloat16, FP8])
def test_the_class_applies_every_scale(dtype, out_dtype):
    q, k, v = (x.to(dtype) for x in heads_first(*batched(1, 40, 10)))
    out = torch.empty(1, 2, 40, 64, dtype=out_dtype, device=DEVICE)
    operator = cudnn_nsa.CompressionAttention(
        q, k, v, out, scale_q=9.0, scale_k=0.5, scale_v=3.0, scale_softmax=0.2, is_persistent=True
    )
    assert operator.check_support() is True
    operator.compile()
    operator.execute(q, k, v, out, scale_q=1.5, inv_scale_o=4.0, skip_compile=True)
    exact = 12 * reference.attend(
        *(x.double() for x in heads_first(q, k, v)), ratio_mask(40, 10), 0.15
    )
    bound = 0.05 if FP8 in (dtype, out_dtype) else 2**-7
    assert (out.transpose(1, 2).double() - exact).norm() < bound * exact.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: {"sample_o": out, "qk_acc_dtype": torch.float16}, "qk_acc_dtype"),
        (lambda out: {"sample_o": out[:, :, 1:]}, "o is"),
        (lambda out: {"sample_o": out, "sample_lse": out}, "lse is"),
    ],
)
def test_check_support_says_why_not(change, message):
    q, k, v = heads_first(*batched(1, 8, 2))
    with pytest.raises(ValueError, match=message):
        cudnn_nsa.CompressionAttention(q, k, v, **change(torch.empty_like(q))).check_support()


@pytest.mark.parametrize("is_packed", [False, True])
def test_topk_withholds_the_first_and_the_recent_blocks(is_packed):
    q, k, _ = batched(1, 160, 20, (4, 2))
    tensors = [q[0], k[0]] if is_packed else heads_first(q, k)
    layout = [starts([160]), starts([20])] if is_packed else []
    lse = cudnn_nsa.compression_attention_wrapper(*tensors, tensors[1], *layout, enable_lse=True)[1]
    results = cudnn_nsa.topk_reduction_wrapper(
        *tensors, lse * -math.log2(math.e), *layout, k_value=3, selection_block_size=16,
        compress_stride=8,
    )  # fmt: skip
    scores, blocks = (x[None] if is_packed else x.transpose(1, 2) for x in results)
    at, index = positions(160, 160), torch.arange(10, device=DEVICE)
    exact = reference.importances(q, k, at, Sizes(length=8, stride=8, block_size=16))
    is_ranked = (index > 0) & (index < (at[:, None, None] + 1) // 16 - 2)
    exact = exact.masked_fill(~is_ranked, -math.inf)
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=0)
    close(scores.sort(descending=True).values.double(), exact.topk(3).values)
    close(scores.double(), exact.gather(-1, blocks.clamp(min=0).long()))
    assert torch.equal(blocks == -1, scores.isneginf())


def test_selection_is_not_causal_and_returns_the_maximum_and_the_sum():
    q, k, v, layout = packed([64], [64], heads=(4, 1))
    blocks, counts = random_lists(q, 1, 3, 3), torch.randint(4, (64, 1), device=DEVICE)
    out, sums, largest = cudnn_nsa.selection_attention_wrapper(
        q, k, v, blocks, counts, *layout.values(), block_size=16
    )
    used = blocks.masked_fill(torch.arange(3, device=DEVICE) >= counts[..., None], -1)
    mask = reference.block_mask(used[None], None, 64, 16, 4)
    lse = (largest + sums.log()).permute(2, 1, 0)
    assert_accurate(out[None], q[None], k[None], v[None], lse=lse, mask=mask)
    logits = torch.einsum("mhd,nd->hmn", q.double(), k[:, 0].double()) / 8
    exact = logits.masked_fill(~mask[0], -math.inf).amax(-1).T[..., None]
    torch.testing.assert_close(largest.double(), exact, rtol=0, atol=1e-5)


def test_window_is_top_left_and_counts_the_own_key():
    q, k, v = batched(2, 30, 50)
    used = {"seqlens_q": lengths([30, 9]), "seqlens_k": lengths([50, 20])}
    out, stats = cudnn_nsa.sliding_window_attention_wrapper(
        *heads_first(q, k, v), *(x.view(2, 1, 1, 1) for x in used.values()), left_bound=8
    )
    assert_accurate(
        out.transpose(1, 2), q, k, v, lse=stats[..., 0], window=(7, 0), align="top_left", **used
    )


def test_window_takes_lengths_or_ragged_offsets():
    q, k, v, layout = packed([20, 11], [20, 11])
    call = partial(cudnn_nsa.sliding_window_attention_wrapper, q, k, v, *[lengths([20, 11])] * 2)
    out, stats = call(left_bound=5)
    assert_accurate(out, q, k, v, lse=stats[..., 0].T, window=(4, 0), **layout)
    offsets = [starts([20, 11], dtype=torch.int64) * step for step in (128, 64, 64, 128)]
    again, no_stats = call(*offsets, left_bound=5, is_infer=True)
    assert_same(again, out)
    assert no_stats is None
    with pytest.raises(NotImplementedError, match="packed alike"):
        call(*offsets[:3], offsets[3] // 2)


def fla_inputs(tokens):
    return [*batched(1, tokens, tokens, (16, 1)), randn(1, tokens, 16, 3, dtype=torch.bfloat16)]


def best_blocks(q, k, counts, sizes):
    """The own block, the one before, the first, and then the rest by importance."""
    at = positions(q.shape[1], q.shape[1])
    entries = reference.compress(k.float(), 16, 16).bfloat16()
    exact = reference.importances(q, entries, at, sizes)
    index = torch.arange(exact.shape[-1], device=DEVICE)
    behind = at[:, None, None] // 16 - index
    exact = torch.where((index == 0) | (behind < 2), 1e6 - behind, exact).masked_fill(
        behind < 0, -1
    )
    return exact.argsort(descending=True).masked_fill(index >= counts[..., None], -1)


@pytest.mark.parametrize("counts", [5, 2, "each"])
def test_fla_runs_all_branches_in_both_passes(counts):
    tensors = [x.requires_grad_() for x in fla_inputs(110)]
    q, k, v, gates = tensors
    each = torch.randint(1, 7, (1, 110, 1), device=DEVICE)
    out = parallel_nsa(
        q, k, v, *gates.unbind(-1), block_counts=each if counts == "each" else counts,
        block_size=16, window_size=20,
    )  # fmt: skip
    sizes = Sizes(length=16, stride=16, block_size=16, window=20)
    blocks = best_blocks(
        q.detach(), k.detach(), each if counts == "each" else lengths(counts), sizes
    )
    plain = partial(reference.attention, blocks=blocks, positions=positions(110, 110), sizes=sizes)
    d_out = random_d_out(q, v)
    results = [out, *torch.autograd.grad(out, tensors, d_out)]
    reference.assert_like_plain(results, reference.with_gradients(plain, tensors, d_out), q.dtype)


def test_fla_without_gates_is_selection_over_the_given_blocks():
    q, k, v, _ = fla_inputs(70)
    blocks = random_lists(q, 1, 4, 4)
    out = parallel_nsa(q, k, v, block_indices=blocks, block_counts=3, block_size=16)
    mask = reference.block_mask(blocks, positions(70, 70), 70, 16, 16)
    assert_accurate(out, q, k, v, mask=mask)
    *moved, moved_blocks = heads_first(q, k, v, blocks)
    again = parallel_nsa(
        *moved, block_indices=moved_blocks, block_counts=3, block_size=16, head_first=True
    )
    assert_same(again.transpose(1, 2), out)
    with pytest.raises(ValueError, match="block_indices is None"):
        parallel_nsa(q, k, v)
    with pytest.raises(ValueError, match="block_counts is -1"):
        parallel_nsa(q, k, v, g_cmp=q[..., 0], block_counts=-1)


def test_fla_takes_packed_queries_that_are_the_last_of_their_keys():
    q, k, v, gates = fla_inputs(140)
    options = {"block_counts": 4, "block_size": 16, "window_size": 20}
    rows, keys = [slice(80, 100), slice(139, 140)], spans([100, 40])
    new_q, new_gates = (torch.cat([x[:, own] for own in rows], 1) for x in (q, gates))
    layout = (starts([20, 1]), starts([100, 40]))
    out = parallel_nsa(new_q, k, v, *new_gates.unbind(-1), cu_seqlens=layout, **options)
    sizes = Sizes(length=16, stride=16, block_size=16, window=20)
    for own, own_rows, own_keys in zip(spans([20, 1]), rows, keys, strict=True):
        at = positions(own.stop - own.start, own_keys.stop - own_keys.start)
        blocks = best_blocks(q[:, own_keys], k[:, own_keys], lengths(4), sizes)[:, at]
        plain = partial(reference.attention, blocks=blocks, positions=at, sizes=sizes)
        alone = [q[:, own_rows], k[:, own_keys], v[:, own_keys], gates[:, own_rows]]
        compute = reference.with_gradients(plain, alone, None)
        reference.assert_like_plain([out[:, own]], compute, q.dtype)
