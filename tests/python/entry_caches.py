"""Caches of V4's entries, inside buffers of random bytes, so that every stray write shows."""

import torch

from attentile._reference import cache_formats
from attentile._reference.preparation import assert_same_codes
from harness import DEVICE
from preparing import assert_same_bits, random_bytes


class EntryCache:
    """`width` is 584 or 132 bytes, or else counts numbers of `dtype`. Pages are padded."""

    def __init__(self, pages, page_size, width, dtype=torch.bfloat16):
        self.shape = (page_size, width)
        self.dtype = torch.uint8 if width in (584, 132) else dtype
        self.buffer = random_bytes(pages + 2, (page_size * width + 32) * self.dtype.itemsize)
        self.before = self.buffer.clone()
        self.tensor = self._inside(self.buffer)

    def _inside(self, buffer):
        return buffer.view(self.dtype)[1:-1, 16:-16].unflatten(1, self.shape)

    def _parts(self, cache):
        """Codes and scales, each with a row for every slot."""
        split = {584: cache_formats.split_v4, 132: cache_formats.unpack_index}
        return [x.flatten(0, 1) for x in split.get(self.shape[1], lambda x: [x])(cache)]

    def _stored(self, entries):
        if self.shape[1] == 584:
            return self._parts(cache_formats.pack_v4(entries[:, None]))
        if self.shape[1] == 132:
            return cache_formats.quantise(entries.bfloat16())
        return [entries.to(self.dtype)]

    def check(self, slots, entries, same=assert_same_codes):
        """Those slots hold `entries`, and no other byte has changed."""
        slots = torch.as_tensor(slots, dtype=torch.int64, device=DEVICE)
        parts, old_parts = self._parts(self.tensor), self._parts(self._inside(self.before))
        others = torch.ones(len(parts[0]), dtype=torch.bool, device=DEVICE)
        others[slots] = False
        for part, old, expected in zip(parts, old_parts, self._stored(entries), strict=True):
            same(part[slots], expected)
            assert_same_bits(part[others], old[others])
        margins = self.before.clone()
        self._inside(margins).copy_(self.tensor)
        assert_same_bits(self.buffer, margins)
