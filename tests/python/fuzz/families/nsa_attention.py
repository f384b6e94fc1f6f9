"""`nsa.attention` whole: batched, packed and paged."""

from functools import partial

import torch

from attentile import nsa
from attentile._nsa.pooling import entry_count
from attentile._reference import nsa as reference
from fuzz import problems
from fuzz.calls import call
from fuzz.families.nsa_branches import CACHES, draw_head_sizes, draw_sizes
from fuzz.sequences import draw_lengths, paged_side, side_of
from nsa_inputs import positions

# The tolerance compares the largest errors of two computations, which takes a sample of rows.
# A lone entry's gradient is exactly 0, so entries that get one of their own are several.
_LEAST_QUERIES, _LEAST_ENTRIES = 16, 4


def nsa_attention(k_entries=None, v_entries=None, k_window=None, v_window=None, **arguments):
    if k_entries is not None:
        arguments |= {"entries": (k_entries, v_entries), "window_kv": (k_window, v_window)}
    return nsa.attention(**arguments, return_blocks=True)


def fuzz(case):
    dtype, widths, sizes = case.dtype(), draw_head_sizes(case), draw_sizes(case)
    rule = {"length": sizes.length, "stride": sizes.stride}
    batch, layout = case.pick(1, 1, 2), case.pick("batched", "packed", "paged")
    shape = problems.draw_shape(case, 2 * max(widths), batch=batch, least=_LEAST_QUERIES)
    new = draw_lengths(case, batch, shape.queries, _LEAST_QUERIES)
    used = [count + case.pick(0, case.count(shape.keys)) for count in new]
    queries = side_of(case, "q", new, packed=layout == "packed")
    keys, move_to_pages = side_of(case, "k", used, packed=layout == "packed"), None
    if layout == "paged":
        keys, move_to_pages = paged_side(case, used)
    inputs = problems.draw_tensors(shape, widths, queries, keys, dtype)
    inputs["gates"] = queries.random(shape.heads, 3, dtype=dtype).nan_to_num(0)
    sides = {"q": queries, "k": keys, "v": keys, "gates": queries}
    if (
        layout == "batched"
        and case.chance(0.6)
        and entry_count(min(used), **rule) >= _LEAST_ENTRIES
    ):
        entries = side_of(case, "k", [entry_count(count, **rule) for count in used], packed=False)
        for branch, side in (("entries", entries), ("window", keys)):
            for name, width in zip("kv", widths, strict=True):
                inputs[f"{name}_{branch}"] = side.random(shape.k_heads, width, dtype=dtype)
                sides[f"{name}_{branch}"] = side
    given = inputs | vars(sizes) | queries.options | keys.options
    given |= case.some(0.3, deterministic=True)
    wanted, d_out = [], None
    if move_to_pages:
        given["k"], given["v"], pages = move_to_pages(inputs["k"], inputs["v"])
        given |= pages
    elif case.chance(0.7):
        wanted = [name for name in inputs if sizes.window or "window" not in name]
        d_out = queries.random(shape.heads, widths[1], dtype=dtype).nan_to_num(0)
    results = call(
        case,
        nsa_attention,
        given,
        layouts=move_to_pages and CACHES,
        wanted=wanted,
        upstream=[d_out],
    )
    out, blocks = results.values
    assert not out[queries.dead].any(), "a query of no sequence has an output"
    description = case.last_call
    for b in range(batch):
        own = {name: x[sides[name].rows(b)][None] for name, x in inputs.items()}
        at, lists = positions(new[b], used[b]), blocks[queries.rows(b)][None]
        k_entries = own.get("k_entries")
        if k_entries is None:
            # The importances are those of the rounded entries.
            k_entries = call(case, nsa.compress, {"x": own["k"], **rule}).values[0]
            case.last_call = description
        exact = reference.importances(own["q"], k_entries, at, sizes)
        reference.assert_best_blocks(lists, exact, at, sizes)
        found = [out[queries.rows(b)][None]]
        for name in inputs if wanted else ():
            gradient = results.gradients.get(name, torch.zeros_like(inputs[name]))
            found.append(gradient[sides[name].rows(b)][None])
        plain = partial(reference.attention, blocks=lists, positions=at, sizes=sizes)
        own_d_out = d_out[queries.rows(b)][None] if wanted else None
        compute = reference.with_gradients(plain, list(own.values()), own_d_out)
        reference.assert_like_plain(found, compute, dtype)
