"""`nsa.compress`: both passes, and the update of a cache."""

import torch

from attentile import nsa
from attentile._nsa.pooling import entry_count
from attentile._reference import nsa as reference
from fuzz.calls import Fault, call
from fuzz.placement import Layout
from fuzz.sequences import draw_lengths, paged_side, side_of
from harness import assert_same, randn
from test_nsa_compress import RULES, assert_rounded, exact_pair


def _fuzz_whole(case, used, row_shape, dtype, rule):
    side = side_of(case, "k", used, packed=case.chance(0.5))
    x = side.random(*row_shape, dtype=dtype)
    given = {"x": x, **rule}
    given |= {name: side.options.get(f"{name}_k") for name in ("cu_seqlens", "seqlens")}
    counts, fault = [entry_count(count, **rule) for count in used], None
    if max(counts) > 0 and case.chance(0.2):
        bad, fault = case.randrange(len(used)), Fault("seqlens")
        length = case.outside(side.owned[bad] + 1, used[bad])
        given["seqlens"], counts[bad] = case.spoiled(torch.tensor(used), bad, length), 0
    if not (results := call(case, nsa.compress, given, fault=fault)):
        return
    entries = results.values[0]
    d_entries = randn(*entries.shape, dtype=dtype) / 2
    d_x = call(case, nsa.compress, given, wanted=["x"], upstream=[d_entries], fault=fault).gradients
    exact, exact_d_x = torch.zeros_like(entries).double(), torch.zeros_like(x).double()
    for b, count in enumerate(counts):
        first = int(results.values[1][b]) if side.is_packed else 0
        own = (slice(first, first + count),) if side.is_packed else (b, slice(count))
        if count > 0:
            pair = exact_pair(x[side.rows(b)][None], d_entries[own][None], **rule)
            exact[own], exact_d_x[side.rows(b)] = (part[0] for part in pair)
    assert_rounded(entries, exact)
    assert_rounded(d_x["x"], exact_d_x)


def _fuzz_update(case, used, row_shape, dtype, rule):
    side, move_to_pages = paged_side(case, used)
    x = side.random(*row_shape, dtype=dtype)
    pool, pages = move_to_pages(x)
    page_size, new_tokens = case.pick(1, 3, 8), case.pick(1, 1, case.count(max(used)))
    width = entry_count(max(used), **rule) // page_size + 1
    table = torch.randperm(len(used) * width).view(len(used), width)
    cache = torch.full((table.numel(), page_size, *row_shape), 7.0, dtype=dtype)
    given = {"x": pool, "seqlens": pages["seqlens_k"], "page_table": pages["page_table"], **rule}
    given |= {"out": cache, "out_page_table": case.integers(table), "new_tokens": new_tokens}
    layouts = dict.fromkeys(("x", "out"), Layout.ALIGNED_ROWS)
    call(case, nsa.compress, given, layouts=layouts, written=["out"])
    exact = reference.compress(x.double(), **rule)
    for b, count in enumerate(used):
        new = slice(entry_count(max(count - new_tokens, 0), **rule), entry_count(count, **rule))
        entries = cache[table[b]].flatten(0, 1)
        assert_rounded(entries[new], exact[b, new])
        entries[new] = 7
        assert_same(entries, torch.full_like(entries, 7))


def fuzz(case):
    rule = dict(zip(("length", "stride"), case.choice(RULES), strict=True))
    used = draw_lengths(case, case.randint(1, 3), case.count(200, 1))
    row_shape = (case.pick(1, 2), case.pick(64, 128, 8 * case.randint(1, 20), case.randint(1, 70)))
    check = case.pick(_fuzz_whole, _fuzz_whole, _fuzz_update)
    check(case, used, row_shape, case.dtype(), rule)
