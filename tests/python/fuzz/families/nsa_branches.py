"""NSA's attention over entries and over listed blocks, held to dense attention under a mask."""

import torch

from attentile import nsa
from attentile._nsa.pooling import entry_count
from attentile._reference import assert_accurate, assert_gradients_accurate
from attentile._reference import nsa as reference
from fuzz import problems
from fuzz.calls import call
from fuzz.lists import draw_list_lengths, draw_lists
from fuzz.placement import Layout
from fuzz.sequences import draw_lengths, draw_side, paged_side, side_of, spoil_lengths
from nsa_inputs import positions
from test_nsa_entries import assert_selected

CACHES = dict.fromkeys("kv", Layout.ALIGNED_ROWS)


def draw_head_sizes(case):
    odd = (8 * case.randint(1, 24), 8 * case.randint(1, 16))
    return case.pick((64, 64), (64, 64), (128, 128), (192, 128), odd)


def draw_sizes(case):
    block_size, stride = 16 * case.pick(1, 1, 2, 3, 4, 8), case.pick(2, 4, 8, 16)
    length = stride * case.randint(1, min(block_size // stride, 3))
    first_blocks, local_blocks = case.randint(0, 1), case.randint(0, 2)
    return reference.Sizes(
        length=length, stride=stride, block_size=block_size, first_blocks=first_blocks,
        local_blocks=local_blocks, count=first_blocks + local_blocks + case.randint(1, 5),
        window=case.pick(0, 512, case.count(100, 1), case.count(100, 1)),
    )  # fmt: skip


def _draw_keys(case, used):
    if case.chance(0.3):
        return paged_side(case, used)
    return side_of(case, "k", used, packed=case.chance(0.4)), None


def _batched(side, x):
    """[batch, longest, ...], with zeros after each sequence."""
    whole = x.new_zeros(len(side.used), max(side.used), *x.shape[side.dead.dim() :])
    for b, count in enumerate(side.used):
        whole[b, :count] = x[side.rows(b)]
    return whole


def _check(case, function, given, queries, keys, move_to_pages, mask, spoiled=({}, {}, None)):
    """`mask` is [batch, heads or 1, longest query, longest key]. Returns the call and its LSE."""
    sides, (bad, sound, fault) = {"q": queries, "k": keys, "v": keys}, spoiled
    dense = {name: _batched(side, given[name]) for name, side in sides.items()}
    dense |= {f"seqlens_{side.name}": torch.tensor(side.used) for side in (queries, keys)}
    dense |= {"mask": mask, "scale": given.get("scale")} | sound
    q, wanted, upstream = given["q"], "", ()
    if move_to_pages:
        k, v, pages = move_to_pages(given["k"], given["v"])
        given = pages | given | {"k": k, "v": v}
    elif case.chance(0.6):
        wanted = "qkv"
        upstream = problems.draw_upstream(case, queries, q.shape[-2], given["v"].shape[-1], q.dtype)
    results = call(
        case, function, given | bad | {"return_lse": True}, layouts=move_to_pages and CACHES,
        wanted=wanted, upstream=upstream, fault=fault,
    )  # fmt: skip
    if not results:
        return given, None
    out, lse = results.values
    assert_accurate(_batched(queries, out), lse=_lse_of(queries, lse, -torch.inf), **dense)
    assert not out[queries.dead].any(), "a query of no sequence has an output"
    if wanted:
        found = {name: _batched(sides[name], x) for name, x in results.gradients.items()}
        d_out = None if upstream[0] is None else _batched(queries, upstream[0])
        d_lse = None if upstream[1] is None else _lse_of(queries, upstream[1], 0)
        assert_gradients_accurate(found, d_out, d_lse=d_lse, **dense)
        for name, x in results.gradients.items():
            assert not x[sides[name].dead].any(), f"a token of no sequence has a d_{name}"
    return given, lse


def _lse_of(queries, lse, padding):
    is_spare = torch.arange(max(queries.used)) >= torch.tensor(queries.used)[:, None]
    return _batched(queries, lse.mT).masked_fill(is_spare[..., None], padding).mT


def _draw_queries(case, width):
    shape = problems.draw_shape(case, width, most_queries=case.pick(3, 300, 300), least=1)
    return shape, draw_side(case, "q", shape.batch, shape.queries, packed=case.chance(0.4))


def fuzz_entries(case):
    dtype, widths, sizes = case.dtype(), draw_head_sizes(case), draw_sizes(case)
    rule = {"length": sizes.length, "stride": sizes.stride}
    shape, queries = _draw_queries(case, 2 * max(widths))
    tokens = draw_lengths(case, shape.batch, shape.keys * sizes.stride + sizes.length)
    keys, move_to_pages = _draw_keys(case, [entry_count(count, **rule) for count in tokens])
    given = problems.draw_tensors(shape, widths, queries, keys, dtype) | rule
    given |= queries.options | keys.options | {"seqlens_k": case.integers(tokens)}
    given |= case.some(0.2, scale=0.05)
    places = [positions(*pair) for pair in zip(queries.used, tokens, strict=True)]
    mask = torch.zeros(shape.batch, 1, max(queries.used), max(keys.used), dtype=torch.bool)
    for b, at in enumerate(places):
        mask[b, 0, : len(at)] = reference.entry_mask(at, max(keys.used), **rule)
    entries = given["k"]
    given, lse = _check(case, nsa.compression_attention, given, queries, keys, move_to_pages, mask)
    if "scale" in given:
        return
    choice = {name: value for name, value in vars(sizes).items() if name != "window"}
    given = {name: x for name, x in given.items() if name != "v"} | choice
    given |= {"lse": lse, "return_scores": True}
    lists = call(case, nsa.select_blocks, given, layouts=move_to_pages and CACHES).values
    for b, at in enumerate(places):
        if len(at) > 0:
            own = [x[queries.rows(b)][None] for x in (*lists, given["q"])]
            assert_selected(*own, entries[keys.rows(b)][None], at, sizes)


def fuzz_selection(case):
    dtype, widths, block_size = case.dtype(), draw_head_sizes(case), 16 * case.randint(1, 8)
    shape, queries = _draw_queries(case, max(widths))
    keys, move_to_pages = _draw_keys(case, draw_lengths(case, shape.batch, shape.keys))
    rows, count = (*queries.dead.shape, shape.k_heads), case.pick(1, 2, 4, 16, 40)
    lists = draw_lists(case, (*rows, count), -(-shape.keys // block_size))
    given = problems.draw_tensors(shape, widths, queries, keys, dtype)
    given |= queries.options | keys.options | case.some(0.2, scale=0.2, causal=False)
    given |= {"blocks": lists, "block_size": block_size}
    if case.chance(0.3):
        given["counts"] = draw_list_lengths(case, rows, count)
        lists = lists.masked_fill(torch.arange(count) >= given["counts"][..., None], -1)
    masks = []
    for b, own in enumerate(_batched(queries, lists)):
        at = torch.arange(len(own)) + keys.used[b] - queries.used[b]
        at = None if "causal" in given else at
        masks.append(reference.block_mask(own[None], at, shape.keys, block_size, shape.heads))
    spoiled = ({}, {}, None)
    if min(queries.used) > 0 and case.chance(0.2):
        spoiled = spoil_lengths(case, case.pick(queries, keys))
    mask = torch.cat(masks)
    _check(case, nsa.selection_attention, given, queries, keys, move_to_pages, mask, spoiled)
