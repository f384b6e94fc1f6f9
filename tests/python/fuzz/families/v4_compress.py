"""`v4.compress`: both passes, and serving in pieces."""

import torch

import compressing
from attentile import v4
from attentile._reference import compress as reference
from entry_caches import EntryCache
from fuzz.calls import Fault, call
from fuzz.placement import Layout
from fuzz.sequences import draw_lengths
from harness import randn, starts
from preparing import assert_same_bits
from test_v4_compress_gradients import NAMES, gradients

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _check_entries(case, given, **options):
    entries = call(case, v4.compress, given | options).values[0]
    compressing.assert_close(entries, reference.compress(**given))
    return entries


def _fuzz_whole(case, kind, batch, longest, parameters):
    shape, options = (batch, longest), {}
    if case.chance(0.5):
        offsets = starts(draw_lengths(case, batch, longest), first=case.pick(0, 3))
        shape, options = (int(offsets[-1]) + case.pick(0, 5),), {"cu_seqlens": offsets}
    given = compressing.tokens(kind, *shape, dtype=case.choice(_FLOATS)) | parameters | options
    if case.chance(0.5):
        _check_entries(case, given, **case.some(0.3, out_dtype=case.choice(_FLOATS)))
        return
    d_entries = randn(*shape[:-1], shape[-1] // kind[0], kind[1], dtype=given["gate"].dtype)
    wanted = [name for name in NAMES if given[name] is not None]
    results = call(case, v4.compress, given, wanted=wanted, upstream=[d_entries])
    compressing.assert_close(results.values[0], reference.compress(**given))
    exact = gradients(reference.compress, given, d_entries, torch.float64)
    for gradient, expected in zip(results.gradients.values(), exact, strict=True):
        compressing.assert_close(gradient, expected)


def _spoil(case, given, sequence):
    if case.chance(0.5):
        name, value = "past_seqlens", case.pick(-1, -(2**31), 2**31 - 1, 2**32)
        fault = Fault("past_seqlens|page_table|rotary")
    else:
        name, value = "state_rows", case.pick(len(given["state"]), 2**31 - 1, 2**32)
        fault = Fault("state")
    return {name: case.spoiled(given[name], sequence, value)}, fault


def _fuzz_pieces(case, kind, batch, longest, parameters):
    """Any cuts give the bits of one prefill, which is held to the reference."""
    (ratio, channels), dtype = kind, case.choice(_FLOATS)
    tokens = compressing.tokens(kind, batch, longest, dtype=dtype)
    entries = _check_entries(case, tokens | parameters, out_dtype=torch.float32)
    page_size = case.pick(1, 3, 8)
    table = torch.randperm(batch * (longest // ratio // page_size + 1)).view(batch, -1)
    width = case.pick(channels, {512: 584, 128: 132}[channels])
    cache = EntryCache(table.numel(), page_size, width, case.choice(_FLOATS))
    state_shape = (batch + 1, max(ratio, 8) + case.pick(0, 3), 2, compressing.width_of(kind))
    serving = parameters | {
        "cache": cache.tensor,
        "page_table": case.integers(table),
        "state": torch.full(state_shape, torch.nan, dtype=dtype),
        "state_rows": case.integers(torch.randperm(batch + 1)[:batch]),
    }
    layouts = {"cache": Layout.PAGES, "state": Layout.ALIGNED_ROWS}
    past = [0] * batch
    for _ in range(2):
        sizes = [case.pick(longest - done, case.count(longest - done)) for done in past]
        given = serving | {"cu_seqlens": starts(sizes), "past_seqlens": case.integers(past)}
        for name, x in tokens.items():
            given[name] = torch.cat([x[b, past[b] :][:size] for b, size in enumerate(sizes)])
        bad, fault, sequence = {}, None, case.randrange(batch)
        if sizes[sequence] > 0 and case.chance(0.2):
            (bad, fault), sizes[sequence] = _spoil(case, given, sequence), 0
        if call(case, v4.compress, given | bad, layouts=layouts, written=layouts, fault=fault):
            past = [done + size for done, size in zip(past, sizes, strict=True)]
    slots = (table[..., None] * page_size + torch.arange(page_size)).flatten(1)
    is_made = torch.arange(entries.shape[1]) < torch.tensor(past)[:, None] // ratio
    cache.check(slots[:, : entries.shape[1]][is_made], entries[is_made], assert_same_bits)


def fuzz(case):
    kind, batch = case.choice(compressing.KINDS), case.pick(1, 1, 2, 3)
    most = case.budget(50_000) // (batch * compressing.width_of(kind))
    longest = case.pick(case.count(most, 1), case.count(most, kind[0]), case.count(most, kind[0]))
    parameters = compressing.parameters(kind, longest + 1)
    parameters |= case.pick({}, {"norm_eps": 0.5}, {"norm_weight": None})
    case.pick(_fuzz_whole, _fuzz_pieces)(case, kind, batch, longest, parameters)
