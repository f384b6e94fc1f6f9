"""The random choices of one case. Only float32 and `sm_margin` depend on the back end."""

import os
import random

import torch

from harness import BACKEND, ON_GPU

INT32_MAX, INT32_MIN = 2**31 - 1, -(2**31)
_TILE_EDGES = (16, 32, 48, 64, 80, 96, 112, 128, 144, 192, 208, 256, 384, 512, 1024, 2048)


class Case(random.Random):
    def __init__(self, number):
        super().__init__(number)
        self.last_call = ""
        self.is_hostile = False
        self.guarded_allocations = 0

    def chance(self, probability):
        return self.random() < probability

    def pick(self, *choices):
        return self.choice(choices)

    def some(self, probability, **options):
        """Each of the options, with that probability."""
        return {name: value for name, value in options.items() if self.chance(probability)}

    def count(self, most, least=0):
        """Often small, or beside the edge of a tile."""
        most = max(most, least)
        kind = self.random()
        edges = [edge for edge in _TILE_EDGES if least < edge < most]
        if kind < 0.2:
            return self.randint(least, min(most, least + 9))
        if kind < 0.5 and edges:
            return self.choice(edges) + self.randint(-1, 1)
        return self.randint(least, most)

    def budget(self, usual):
        """A bound on a problem's size. The reference's time allows only a few large problems."""
        return usual * (8 if self.chance(0.1) else 1)

    def dtype(self):
        dtype = self.choices([torch.bfloat16, torch.float16, torch.float32], [6, 3, 1])[0]
        return dtype if dtype in BACKEND.dtypes else torch.bfloat16

    def sm_margin(self):
        """It leaves few multiprocessors, so that each takes several tiles of a small problem."""
        total = int(os.environ.get("ATTENTILE_EMULATOR_SMS", 2))
        if ON_GPU:
            total = torch.cuda.get_device_properties(BACKEND.device).multi_processor_count
        return max(total - self.pick(1, 2, 3, 8, 32), 1)

    def integers(self, values):
        """As int32 or int64, where both can hold them."""
        wide = torch.as_tensor(values, dtype=torch.int64)
        return wide if self.chance(0.25) or (wide != wide.int()).any() else wide.int()

    def outside(self, end, good=0):
        """A number that is not in range(end). Cut to 32 bits, one of them would be `good`."""
        return self.pick(-1, -7, end, end + 1, INT32_MAX, INT32_MIN, 2**32 + good)

    def scrambled(self, x):
        """A copy of the integers `x` in which some are misplaced, near misses, or far off."""
        others = x.flatten()[torch.randint(x.numel(), x.shape)].long()
        others += torch.randint(-1, 2, x.shape) * self.pick(0, 1, 50)
        others[torch.rand(x.shape) < self.pick(0, 0.3)] = self.outside(int(x.max()) + 1)
        return others.where(torch.rand(x.shape) < self.pick(0.2, 0.7), x).to(x.dtype)

    def spoiled(self, x, at, value):
        """A copy of the integers `x` with another value at one place."""
        wide = x.to(torch.int64, copy=True)
        wide[at] = value
        return self.integers(wide)
