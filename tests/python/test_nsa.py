"""nsa.attention: the three branches and their gates, in training and in decoding."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from attentile import nsa
from attentile._reference import nsa as reference
from attentile._reference.nsa import Sizes
from gradients import random_d_out
from harness import (
    DEVICE,
    ON_EMULATOR,
    ON_GPU,
    assert_same,
    batched,
    compiled,
    every_dtype,
    lengths,
    not_emulated,
    randn,
    starts,
)
from nsa_inputs import positions, spans
from paging import paginate

SMALL = Sizes(length=8, stride=4, block_size=16, count=5, window=24)
PAPER = Sizes()


def inputs(batch, queries, keys, heads=(4, 2), sizes=(64, 64), dtype=torch.bfloat16):
    """q, k, v and the gates, which need not be sigmoids."""
    q, k, v = batched(batch, queries, keys, heads, sizes, dtype)
    return [q, k, v, randn(batch, queries, heads[0], 3, dtype=dtype)]


def attend(q, k, v, gates, *others, sizes=SMALL, **options):
    pairs = {"entries": others[:2] or None, "window_kv": others[2:] or None}
    return nsa.attention(q, k, v, gates, **pairs, **vars(sizes), return_blocks=True, **options)


def both_passes(tensors, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out, blocks = attend(*leaves, **options)
    d_out = random_d_out(tensors[0], tensors[2])
    return [out, *torch.autograd.grad(out, leaves, d_out)], blocks, d_out


def assert_right(results, tensors, blocks, d_out, sizes=SMALL):
    q, k = tensors[:2]
    at = positions(q.shape[1], k.shape[1])
    entries = nsa.compress(k, length=sizes.length, stride=sizes.stride)
    exact = reference.importances(q, tensors[4] if tensors[4:] else entries, at, sizes)
    reference.assert_best_blocks(blocks, exact, at, sizes)
    plain = partial(reference.attention, blocks=blocks, positions=at, sizes=sizes)
    reference.assert_like_plain(results, reference.with_gradients(plain, tensors, d_out), q.dtype)


def check(tensors, sizes=SMALL):
    results, blocks, d_out = both_passes(tensors, sizes=sizes)
    assert_right(results, tensors, blocks, d_out, sizes)


@pytest.mark.memcheck
@every_dtype
def test_one_pair_serves_all_branches(dtype):
    check(inputs(2, 131, 131, dtype=dtype))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("queries", "keys", "sizes"),
    [(1, 1, SMALL), (7, 7, SMALL), (20, 200, SMALL), (60, 60, replace(SMALL, window=0))],
)
def test_short_sequences_chunks_and_no_window(queries, keys, sizes):
    check(inputs(1, queries, keys, sizes=(36, 20)), sizes)


def test_the_papers_sizes():
    check(inputs(1, 12 if ON_EMULATOR else 150, 1500, (16, 1), (192, 128)), PAPER)


def test_each_branch_may_have_its_own_keys_and_values():
    tensors = inputs(2, 100, 100)
    check([*tensors, *batched(2, 0, 24, (4, 2))[1:], *batched(2, 0, 100, (4, 2))[1:]])


def test_inference_gives_the_bits_of_training():
    tensors = inputs(1, 90, 90)
    assert_same(attend(*tensors)[0], both_passes(tensors)[0][0])


def test_given_blocks_are_used():
    tensors = inputs(1, 50, 50)
    blocks = lengths([1, 0]).expand(1, 50, 2, 2)
    out, _ = attend(*tensors, blocks=blocks, counts=torch.ones_like(blocks[..., 0]))
    plain = partial(
        reference.attention, blocks=blocks[..., :1], positions=positions(50, 50), sizes=SMALL
    )
    reference.assert_like_plain([out], reference.with_gradients(plain, tensors, None), out.dtype)


@pytest.mark.memcheck
def test_packed_documents_never_see_each_other():
    documents, sizes = ([81, 3, 126], SMALL) if ON_EMULATOR else ([781, 3, 1267], PAPER)
    tensors = [x[0] for x in inputs(1, sum(documents) + 2, sum(documents) + 2)]
    layout = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts(documents))
    layout |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(documents))
    results, blocks, d_out = both_passes(tensors, sizes=sizes, **layout)
    for own in spans(documents):
        alone = [[x[None, own] for x in group] for group in (results, tensors)]
        assert_right(*alone, blocks[None, own], d_out[None, own], sizes)
    assert not any(x[-2:].any() for x in results)


@pytest.mark.parametrize(
    ("tokens", "cut", "heads", "widths", "sizes"),
    [
        pytest.param(1339, 1203, (64, 4), (192, 128), PAPER, marks=not_emulated),
        pytest.param(2051, 1311, (16, 1), (128, 128), PAPER, marks=not_emulated),
        (173, 118, (6, 2), (64, 64), SMALL),
        (173, 127, (6, 2), (64, 64), SMALL),  # an entry and a block end at the first changed token
    ],
)
def test_future_tokens_change_no_earlier_output(tokens, cut, heads, widths, sizes):
    tensors = inputs(1, tokens, tokens, heads, widths)
    before = attend(*tensors, sizes=sizes)
    for x in tensors:
        x[:, cut:] = 10 * torch.randn_like(x[:, cut:])
    after = attend(*tensors, sizes=sizes)
    assert_same([x[:, :cut] for x in after], [x[:, :cut] for x in before])
    assert not torch.equal(after[0][:, cut], before[0][:, cut])


@pytest.mark.parametrize("step_tokens", [1, 3])
def test_each_decoding_step_equals_its_row_of_prefill(step_tokens):
    """On a GPU, one graph replays every step."""
    steps, first = 6, [120, 2]
    ends = [start + steps * step_tokens for start in first]
    q, k, v, gates = inputs(2, ends[0], ends[0], (16, 1))
    prefill, prefill_blocks = attend(q, k, v, gates)
    *pools, options = paginate([k, v], ends, 16)
    unwritten = torch.full_like(k, torch.nan)
    *entries, entry_options = paginate([unwritten] * 2, [end // 4 for end in ends], 8)
    tables = {"page_table": options["page_table"], "entry_page_table": entry_options["page_table"]}
    cached = lengths(first)
    new_q, new_gates = q[:, :step_tokens].clone(), gates[:, :step_tokens].clone()

    def compress(new_tokens):
        for pool, cache in zip(pools, entries, strict=True):
            nsa.compress(
                pool, length=8, stride=4, seqlens=cached, page_table=tables["page_table"],
                out=cache, out_page_table=tables["entry_page_table"], new_tokens=new_tokens,
            )  # fmt: skip

    def step():
        compress(step_tokens)
        return attend(new_q, *pools, new_gates, *entries, seqlens_k=cached, **tables)

    compress(first[0])
    if ON_GPU:
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out, blocks = step()
    for _ in range(steps):
        at = cached[:, None] + torch.arange(step_tokens, device=DEVICE)
        rows = (torch.arange(2, device=DEVICE)[:, None], at)
        new_q.copy_(q[rows])
        new_gates.copy_(gates[rows])
        cached += step_tokens
        if ON_GPU:
            graph.replay()
        else:
            out, blocks = step()
        assert_same(blocks, prefill_blocks[rows])
        # Pages go to other dense kernels, so each branch may round the other way.
        assert (out - prefill[rows]).abs().max() <= prefill.abs().max() / 128
        for index, end in enumerate(cached.tolist()):
            own = [x[None, index] for x in (new_q, k[:, :end], v[:, :end], new_gates)]
            assert_right([out[None, index]], own, blocks[None, index], None)


def test_too_few_entries_are_refused():
    q, k, v, gates = inputs(1, 200, 200)
    with pytest.raises(ValueError, match=r"entries has 2 for each sequence.*make 11"):
        nsa.attention(q, k, v, gates, entries=(k[:, :2], v[:, :2]))


def test_a_packed_batch_of_no_sequences():
    tensors = [x[0] for x in inputs(1, 0, 0)]
    results = both_passes(tensors, cu_seqlens_q=starts([]), cu_seqlens_k=starts([]))[0]
    assert [x.shape for x in results[1:]] == [x.shape for x in tensors]


def test_it_compiles_with_its_gradients(fresh_compiler):
    leaves = [x.requires_grad_() for x in inputs(1, 70, 70)]
    results, sizes = [], vars(SMALL)
    for function in (nsa.attention, compiled(nsa.attention)):
        out = function(*leaves, deterministic=True, **sizes)
        results.append([out, *torch.autograd.grad(out.sum(), leaves)])
    assert_same(*results)
    with torch.no_grad():
        assert_same(compiled(nsa.attention)(*leaves, **sizes), results[0][0])


def test_autocast_converts_every_branch():
    tensors = inputs(1, 60, 60, dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results, blocks, d_out = both_passes(tensors)
    assert [x.dtype for x in results] == [torch.bfloat16, *[torch.float32] * 4]
    plain = partial(reference.attention, blocks=blocks, positions=positions(60, 60), sizes=SMALL)
    compute = reference.with_gradients(plain, tensors, d_out.bfloat16())
    reference.assert_like_plain(results, compute, torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda gates: {"gates": gates[..., :2]}, ValueError, "gates has shape"),
        (lambda gates: {"gates": gates.int()}, ValueError, "gates has dtype"),
        (lambda gates: {"gates": gates.unbind(-1)}, TypeError, "gates has type tuple"),
        (lambda gates: {"gates": gates, "window": -1}, ValueError, "window is -1"),
        (lambda gates: {"gates": gates, "entries": gates}, TypeError, "must be a pair"),
        (lambda gates: {"gates": gates, "cu_entries": gates}, ValueError, "without entries"),
        (lambda gates: {"gates": gates, "stride": 12}, ValueError, "stride must divide"),
        (lambda gates: {"gates": gates, "page_table": gates}, ValueError, "page_table has"),
        (lambda gates: {"gates": gates, "cu_seqlens_k": [0]}, TypeError, "cu_seqlens_k has type"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    q, k, v, gates = inputs(1, 40, 40)
    with pytest.raises(error, match=message):
        nsa.attention(q, k, v, **change(gates))
