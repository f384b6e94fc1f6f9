"""The lengths of a batch's queries or keys, sound and hostile."""

import itertools
from dataclasses import dataclass

import torch

from fuzz.calls import Fault
from harness import randn
from paging import paginate


@dataclass
class Side:
    name: str  # "q" or "k"
    owned: list[int]
    used: list[int]
    dead: torch.Tensor  # boolean [batch, tokens], or [tokens] if packed
    options: dict

    @property
    def is_packed(self):
        return self.dead.dim() == 1

    def rows(self, sequence):
        """Indexes a sequence's tokens in use."""
        if not self.is_packed:
            return sequence, slice(self.used[sequence])
        start = int(self.options[f"cu_seqlens_{self.name}"][sequence])
        return (slice(start, start + self.used[sequence]),)

    def random(self, *row_shape, dtype):
        """Random numbers for each token, and NaN for the dead."""
        x = randn(*self.dead.shape, *row_shape)
        x[self.dead] = torch.nan
        return x.to(dtype)


def whole_side(name, batch, tokens):
    """Without any option of lengths."""
    dead = torch.zeros(batch, tokens, dtype=torch.bool)
    return Side(name, [tokens] * batch, [tokens] * batch, dead, {})


def side_of(case, name, used, *, packed, room=None):
    """Lays out sequences of these lengths. `room` is a batched tensor's length."""
    options = {}
    if packed:
        spare = case.pick(0, 0, 5)
        owned = [count + case.randint(0, spare) for count in used]
        before, after = case.pick(0, 0, 3), case.pick(0, 0, 2)
        starts = list(itertools.accumulate(owned, initial=before))
        options[f"cu_seqlens_{name}"] = case.integers(starts)
        dead = torch.ones(starts[-1] + after, dtype=torch.bool)
        for start, count in zip(starts, used, strict=False):
            dead[start : start + count] = False
    else:
        room = max(used) if room is None else room
        owned = [room] * len(used)
        dead = torch.arange(room) >= torch.tensor(used)[:, None]
    if owned != used or case.chance(0.1):
        options[f"seqlens_{name}"] = case.integers(used)
    if case.chance(0.3):
        options[f"max_seqlen_{name}"] = max(used) + case.pick(0, 0, 1000)
    return Side(name, owned, used, dead, options)


def draw_lengths(case, batch, longest, least=0):
    lengths = [longest] * batch
    if case.chance(0.6):
        lengths[1:] = [case.count(longest, least) for _ in range(batch - 1)]
    return case.sample(lengths, batch)


def draw_side(case, name, batch, longest, *, packed, least=0):
    used = draw_lengths(case, batch, longest, least)
    return side_of(case, name, used, packed=packed, room=longest + case.pick(0, 0, 0, 7))


def spoil_lengths(case, side):
    """Returns the bad options, the sound ones that give the same result, and the Fault."""
    used, sound = f"seqlens_{side.name}", list(side.used)
    sequence = case.randrange(len(sound))
    kind = case.pick("used", "bound", "offset")
    if kind == "offset" and side.is_packed:
        name, entry = f"cu_seqlens_{side.name}", sequence + case.pick(0, 1)
        offsets = side.options[name]
        bad = case.spoiled(offsets, entry, case.outside(len(side.dead) + 1, int(offsets[entry])))
        sound = [0 if b in (entry - 1, entry) else count for b, count in enumerate(sound)]
    elif kind == "bound" and max(sound) > 1:
        name, bad = f"max_seqlen_{side.name}", case.randint(1, max(sound) - 1)
        sound = [0 if count > bad else count for count in sound]
    else:
        value = case.outside(side.owned[sequence] + 1, sound[sequence])
        name, bad = used, case.spoiled(torch.tensor(sound), sequence, value)
        sound[sequence] = 0
    # Without lengths on the device, the host refuses a bound that is too small.
    return (
        {used: case.integers(side.used), name: bad},
        {used: torch.tensor(sound)},
        Fault(rf"\b{name}"),
    )


def spoil_page(case, table, sequence, keys, pool):
    """Gives one of a sequence's `keys` a page outside the pool. Returns the table, and its keys."""
    page_size = pool.shape[1]
    entry = case.randrange(keys) // page_size
    page = case.outside(len(pool), int(table[sequence, entry]))
    lost = slice(entry * page_size, (entry + 1) * page_size)
    return case.spoiled(table, (sequence, entry), page), lost


def paged_side(case, used):
    """Returns the keys' Side, and a function that moves batched tensors into pools of pages.

    That returns the pools, and then the options.
    """
    page_size, spare_entries = case.pick(1, 3, 8, 16, 16, 24, 64, 64, 256), case.pick(0, 1, 2)
    spare_entries = max(spare_entries, max(used) == 0)
    room = (-(-max(used) // page_size) + spare_entries) * page_size
    side = side_of(case, "k", used, packed=False, room=room)

    def move_to_pages(*tensors):
        *pools, options = paginate(tensors, used, page_size, spare_entries=spare_entries)
        return *pools, {name: case.integers(x) for name, x in options.items()}

    return side, move_to_pages
