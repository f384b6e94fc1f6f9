"""The benchmark's rows of sparse MLA."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import mla
from attentile._bench.contenders import gpu_package
from attentile._bench.operator_rows import Call, Peer, normal, shuffled_pages, spread
from attentile._bench.results import OURS
from attentile._reference.cache_formats import SPARSE_TOKEN_BYTES, pack_sparse
from attentile._reference.sparse import assert_sparse_accurate

_VALUE_DIM = 512
_PAGE_SIZE = 64
_SCALE = 0.135234  # V3.2's
_CHECKED_TOKENS = 4
# FlashMLA takes multiples of this many heads.
_FLASH_MLA_HEADS = 64
# A decoding batch repeats this many different keys, since packing millions would take long.
_DISTINCT_KEYS = 1 << 15


class Inputs(NamedTuple):
    q: Tensor
    cache: Tensor
    indices: Tensor
    padded_q: Tensor  # for FlashMLA


@dataclass(frozen=True, kw_only=True)
class _SparseRow(ABC):
    id: str
    sq: int
    s: int
    hq: int
    d: int
    topk: int
    device: str
    family: str = "v32"

    fp8 = False

    def contenders(self) -> dict[str, Call]:
        return {OURS: lambda x: mla.sparse_attention(x.q, x.cache, x.indices, scale=_SCALE)}

    def peers(self) -> dict[str, Peer]:
        def flash_mla() -> Call | None:
            package = gpu_package(self.device, "flash_mla")
            return self._flash_mla(package) if package else None

        return {"flashmla": flash_mla}

    def check(self, name: str, inputs: Inputs, result: Tensor) -> None:
        q, indices = inputs.q.flatten(0, -3), inputs.indices.flatten(0, -2)
        tokens = spread(len(q), _CHECKED_TOKENS)
        out = result.flatten(0, -3)[tokens, : self.hq]
        assert_sparse_accurate(out, q[tokens], inputs.cache, indices[tokens], scale=_SCALE)

    def _flops(self, tokens: int) -> int:
        return 2 * tokens * self.hq * self.topk * (self.d + _VALUE_DIM)

    def _query_bytes(self, tokens: int) -> int:
        """With their lists."""
        return tokens * (2 * self.hq * self.d + 4 * self.topk)

    def _output_bytes(self, tokens: int) -> int:
        return tokens * 2 * self.hq * _VALUE_DIM

    def _uniform(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=self.device)

    def _random_lists(self, generator: torch.Generator, tokens: int) -> Tensor:
        """Each without repeats, and in no order."""
        return self._uniform(generator, tokens, self.s).topk(self.topk).indices

    def _inputs(self, q: Tensor, cache: Tensor, indices: Tensor) -> Inputs:
        missing_heads = -self.hq % _FLASH_MLA_HEADS
        padded_q = torch.nn.functional.pad(q, (0, 0, 0, missing_heads)) if missing_heads else q
        return Inputs(q, cache, indices.int(), padded_q)

    @abstractmethod
    def _flash_mla(self, package: Any) -> Call: ...


@dataclass(frozen=True, kw_only=True)
class SparsePrefill(_SparseRow):
    """With `overlap`, about that share of a list is also in the next, and each list ascends."""

    overlap: float = 0.0

    @property
    def flops(self) -> int:
        return self._flops(self.sq)

    @property
    def input_bytes(self) -> int:
        return self._query_bytes(self.sq) + 2 * self.d * min(self.s, self.sq * self.topk)

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + self._output_bytes(self.sq)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        lists = self._drifting_lists if self.overlap else self._random_lists
        return self._inputs(
            normal(generator, self.sq, self.hq, self.d),
            normal(generator, self.s, 1, self.d),
            lists(generator, self.sq),
        )

    def _flash_mla(self, package: Any) -> Call:
        attend = package.flash_mla_sparse_fwd
        return lambda x: attend(x.padded_q, x.cache, x.indices[:, None], _SCALE)[0]

    def _drifting_lists(self, generator: torch.Generator, tokens: int) -> Tensor:
        """From one token to the next, a key keeps its score with the chance `overlap`."""
        is_redrawn = self._uniform(generator, tokens, self.s) >= self.overlap
        token = torch.arange(tokens, device=self.device)[:, None]
        last_drawn = (token * is_redrawn).cummax(0).values
        scores = self._uniform(generator, tokens, self.s).gather(0, last_drawn)
        return scores.topk(self.topk).indices.sort().values


@dataclass(frozen=True, kw_only=True)
class SparseDecode(_SparseRow):
    """Each of `b` sequences has `s` keys of its own, in shuffled pages of the 656-byte format."""

    b: int

    @property
    def flops(self) -> int:
        return self._flops(self.b * self.sq)

    @property
    def input_bytes(self) -> int:
        tokens = self.b * self.sq
        return self._query_bytes(tokens) + tokens * self.topk * SPARSE_TOKEN_BYTES

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + self._output_bytes(self.b * self.sq)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        table = shuffled_pages(generator, self.b, math.ceil(self.s / _PAGE_SIZE))
        slots = table.numel() * _PAGE_SIZE
        keys = pack_sparse(normal(generator, min(slots, _DISTINCT_KEYS), self.d))
        cache = keys.repeat(math.ceil(slots / len(keys)), 1)[:slots]
        positions = self._random_lists(generator, self.b * self.sq).view(self.b, -1)
        indices = table.gather(1, positions // _PAGE_SIZE) * _PAGE_SIZE + positions % _PAGE_SIZE
        return self._inputs(
            normal(generator, self.b, self.sq, self.hq, self.d),
            cache.view(table.numel(), _PAGE_SIZE, 1, -1),
            indices.view(self.b, self.sq, self.topk),
        )

    def _flash_mla(self, package: Any) -> Call:
        metadata, _ = package.get_mla_metadata()  # The first call, which is the check's, fills it.
        return lambda x: package.flash_mla_with_kvcache(
            x.padded_q, x.cache, None, None, _VALUE_DIM, metadata,
            softmax_scale=_SCALE, is_fp8_kvcache=True, indices=x.indices,
        )[0]  # fmt: skip
