"""The rows of custom masks. Each mask is made once, outside the timed call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

import attentile
from attentile import masks
from attentile._bench.operator_rows import Call, Peer
from attentile._bench.results import OURS
from attentile._bench.training_rows import Forward, Inputs, TrainingRow, flex, flex_with
from attentile._reference import nsa as reference

_BLOCK = 128


@dataclass(frozen=True, kw_only=True)
class BlockSparse(TrainingRow):
    """Each head keeps the diagonal, and a random share of its other blocks."""

    density: float

    def contenders(self) -> dict[str, Call]:
        mask = masks.BlockMask.from_grid(self._grid.to(self.device), block_size=_BLOCK)
        return {OURS: self._timed(partial(attentile.attention, block_mask=mask))}

    def peers(self) -> dict[str, Peer]:
        return {"flex": self._flex}

    @cached_property
    def _grid(self) -> Tensor:
        blocks = self.s // _BLOCK
        draws = torch.rand(self.hq, blocks, blocks, generator=torch.Generator().manual_seed(0))
        return (draws < self.density) | torch.eye(blocks, dtype=torch.bool)

    @property
    def _keys(self) -> int:
        return self.s

    @property
    def _visible_pairs(self) -> int:
        return int(self._grid.sum()) * _BLOCK**2 // self.hq

    def _reference(self, name: str, inputs: Inputs, tokens: Tensor) -> Forward:
        rows = self._grid.to(self.device)[None, :, tokens // _BLOCK]
        return partial(reference.attend, mask=rows.repeat_interleave(_BLOCK, -1))

    def _flex(self) -> Call | None:
        if self.device != "cuda":
            return None
        from torch.nn.attention.flex_attention import BlockMask

        grid = self._grid.to(self.device)[None].int()
        counts = grid.sum(-1, dtype=torch.int32)
        indices = grid.argsort(dim=-1, descending=True, stable=True).int()
        # All its blocks are full ones, which it runs without a mask.
        mask = BlockMask.from_kv_blocks(0 * counts, 0 * indices, counts, indices, _BLOCK)
        return self._timed(flex_with(mask))


@dataclass(frozen=True, kw_only=True)
class PrefixLm(TrainingRow):
    """Causal within each document, whose first `prefix` share is visible to all of it."""

    lengths: Sequence[int]
    prefix: float

    def contenders(self) -> dict[str, Call]:
        ranges = masks.documents(self.lengths, prefixes=self._prefixes, device=self.device)
        return {OURS: self._timed(partial(attentile.attention, key_ranges=ranges))}

    def peers(self) -> dict[str, Peer]:
        if len(self.lengths) > 1 or self.prefix > 0:
            return {"flex": self._flex}
        return {"attentile-dense": lambda: self._timed(partial(attentile.attention, causal=True))}

    @property
    def _prefixes(self) -> list[int]:
        return [int(length * self.prefix) for length in self.lengths]

    @property
    def _keys(self) -> int:
        return self.s

    @property
    def _visible_pairs(self) -> int:
        pairs = zip(self.lengths, self._prefixes, strict=True)
        return sum(n * (n + 1) + prefix * (prefix - 1) for n, prefix in pairs) // 2

    def _rule(self) -> Forward:
        lengths, prefixes = (torch.tensor(x) for x in (self.lengths, self._prefixes))
        document = torch.repeat_interleave(lengths)
        in_prefix = torch.arange(self.s) < (lengths.cumsum(0) - lengths + prefixes)[document]
        document, in_prefix = document.to(self.device), in_prefix.to(self.device)
        return lambda _b, _h, query, key: (
            (document[query] == document[key]) & ((key <= query) | in_prefix[key])
        )

    def _reference(self, name: str, inputs: Inputs, tokens: Tensor) -> Forward:
        keys = torch.arange(self.s, device=self.device)
        return partial(reference.attend, mask=self._rule()(0, 0, tokens[:, None], keys))

    def _flex(self) -> Call | None:
        return self._timed(flex(self._rule(), self.s, self.s)) if self.device == "cuda" else None
