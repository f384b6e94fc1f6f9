"""`v4.attention` in every layout and both passes."""

import itertools

import torch

from attentile import v4
from attentile._reference import v4_attention as reference
from attentile._reference.sparse_backward import assert_listed_gradients_accurate
from fuzz.calls import Fault
from fuzz.families.sparse import draw_format, draw_heads, run_listed
from fuzz.lists import draw_lists
from fuzz.placement import Layout
from fuzz.problems import draw_sinks
from fuzz.sequences import draw_lengths
from harness import randn, starts
from preparing import random_table
from v4_inputs import serving, stored


def _unpaged(case, form, totals, ratio, window):
    """Batched or packed caches, with NaN in their spare entries."""
    is_packed = form != "fp8" and case.chance(0.5)
    given = {"window": window, "ratio": ratio} if ratio else {"window": window}
    offset = case.pick(0, 0, 5, 130) if ratio else 0
    counts = {"kv": totals}
    if ratio:
        given["k_offset"] = offset
        counts["compressed"] = [(total + offset) // ratio for total in totals]
    for name, used in counts.items():
        if is_packed:
            entries = torch.cat([randn(sum(used), 512), torch.full((2, 512), torch.nan)])
            given[f"cu_seqlens_{'k' if name == 'kv' else name}"] = case.integers(starts(used))
        else:
            entries = randn(len(used), max(*used, 1), 512)
            entries[torch.arange(entries.shape[1]) >= torch.tensor(used)[:, None]] = torch.nan
        given[name] = stored(entries, form)
    if not is_packed and (min(totals) < max(*totals, 1) or case.chance(0.5)):
        given["seqlens_k"] = case.integers(totals)
    return given


def _spoil(case, given, sequence, total):
    """Returns the options that make one sequence bad, and the Fault."""
    if "page_table" in given and case.chance(0.6):
        name, pool, last = "page_table", given["kv"], total - 1
        fault = Fault("page_table names")
        if "compressed" in given and "indices" not in given and total >= given["ratio"]:
            name, pool, last = "compressed_page_table", given["compressed"], 0
            fault = Fault("a bad page|compressed_page_table")
        at = (sequence, last // pool.shape[1])
        page = case.outside(len(pool), int(given[name][at]))
        return {name: case.spoiled(given[name], at, page)}, fault
    if "seqlens_k" not in given:
        return {}, None
    room = given["kv"].shape[1] * (given["page_table"].shape[1] if "page_table" in given else 1)
    bad = case.spoiled(given["seqlens_k"], sequence, case.outside(room + 1, total))
    return {"seqlens_k": bad}, Fault("seqlens_k")


def fuzz(case):
    (form, dtype), heads = draw_format(case), draw_heads(case)
    trains = form != "fp8" and case.chance(0.4)
    batch, ratio = case.randint(1, 3), case.pick(0, 4, 4, 128)
    budget = case.budget(150 if trains else 400) // batch
    most = case.count(min(12, budget // heads), 1)
    is_packed = case.chance(0.5)
    new = draw_lengths(case, batch, most) if is_packed else [most] * batch
    window = case.pick(128, case.count(budget // most, 1), case.count(budget // most, 1))
    totals = [count + case.count(min(budget, 1200 // most)) for count in new]
    if case.chance(0.5):
        given = serving(form, new, totals, ratio, (case.pick(3, 16), case.pick(1, 2, 8)), window)
    else:
        given = _unpaged(case, form, totals, ratio, window)
    tokens = (sum(new) + case.pick(0, 2),) if is_packed else (batch, most)
    given["q"] = randn(*tokens, heads, 512, dtype=dtype)
    if is_packed:
        given["cu_seqlens_q"] = case.integers(starts(new))
    if ratio == 4 and case.chance(0.7):
        entries = case.count(budget // most, 1)
        given["indices"] = draw_lists(case, (*tokens, entries), max(totals) // 4 + 2)
        if "page_table" in given and case.chance(0.3):
            pool = given["compressed"]
            given |= {"compressed": stored(randn(*pool.shape[:2], 512), form), "slots": True}
            given["indices"] = draw_lists(case, (*tokens, entries), pool.shape[:2].numel())
            del given["compressed_page_table"]
    given |= draw_sinks(case, heads) | case.some(0.2, scale=0.07)
    given |= case.some(0.5, rotary_table=random_table(max(totals) + given.get("k_offset", 0)))

    bad, fault, checked, sequence = {}, None, None, case.randrange(batch)
    if new[sequence] > 0 and case.chance(0.25):
        bad, fault = _spoil(case, given, sequence, totals[sequence])
    if fault:
        first = list(itertools.accumulate(new, initial=0))
        checked = [*range(first[sequence]), *range(first[sequence + 1], first[-1])]
    layout = Layout.PAGES if form == "fp8" else Layout.ALIGNED_ROWS
    caches = dict.fromkeys(("kv", "compressed"), layout)
    results, upstream = run_listed(
        case, v4.attention, v4.workspace_bytes, given | bad, caches, trains=trains, fault=fault
    )
    if results and checked != []:
        out, lse = results.values
        reference.assert_v4_accurate(out, lse=lse, tokens=checked, **given)
    if trains and not fault:
        assert_listed_gradients_accurate(
            reference.written_out, results.gradients, *upstream, **given
        )
