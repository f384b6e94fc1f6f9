"""Lists of keys, whose entries and lengths may be anything."""

import torch

from harness import coin


def draw_lists(case, shape, slots):
    """With repeats, runs of padding, and entries that name no slot."""
    lists = torch.randint(max(slots, 1), shape)
    for _ in range(case.pick(0, 1, 3)):
        is_bad = coin(*shape, heads=case.pick(0.03, 0.3))
        lists = lists.masked_fill(is_bad, case.outside(slots))
    if case.chance(0.3):
        lists[..., case.count(shape[-1]) : case.count(shape[-1])] = -1
    return case.integers(lists)


def draw_list_lengths(case, shape, entries):
    """Some are under 0 or over the list, which is no error."""
    lengths = torch.randint(entries + 1, shape)
    return case.integers(lengths.masked_fill(coin(*shape, heads=0.2), case.outside(entries + 1)))


def unnamed(lists, lengths, slots):
    """Boolean [slots]: those that no counting entry names, and so may hold NaN."""
    counts = (lists >= 0) & (lists < slots)
    if lengths is not None:
        counts &= torch.arange(lists.shape[-1]) < lengths[..., None]
    return torch.ones(slots, dtype=torch.bool).index_fill(0, lists[counts].long(), False)
