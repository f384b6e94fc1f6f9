"""The benchmark's rows of sparse MLA."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import mla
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
    padded_q: Tensor | None  # for FlashMLA


Contenders = dict[str, Callable[[Inputs], Any]]


@functools.cache
def _flash_mla() -> Any:
    """The real package, and not our drop-in under its name."""
    try:
        module = importlib.import_module("flash_mla")
    except ImportError:
        return None
    return None if module.__name__.startswith("attentile") else module


def _attend(inputs: Inputs) -> Any:
    return mla.sparse_attention(inputs.q, inputs.cache, inputs.indices, scale=_SCALE)


@dataclass(frozen=True, kw_only=True)
class _SparseRow:
    id: str
    sq: int
    s: int
    hq: int
    d: int
    topk: int
    device: str

    def check(self, name: str, inputs: Inputs, result: Tensor) -> None:
        q, indices = inputs.q.flatten(0, -3), inputs.indices.flatten(0, -2)
        tokens = torch.linspace(0, len(q) - 1, _CHECKED_TOKENS, device=self.device).long()
        out = result.flatten(0, -3)[tokens, : self.hq]
        assert_sparse_accurate(out, q[tokens], inputs.cache, indices[tokens], scale=_SCALE)

    def _flops(self, tokens: int) -> int:
        return 2 * tokens * self.hq * self.topk * (self.d + _VALUE_DIM)

    def _token_bytes(self) -> int:
        """Of a token's queries, output and list."""
        return 2 * self.hq * (self.d + _VALUE_DIM) + 4 * self.topk

    def _normal(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)

    def _uniform(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=self.device)

    def _random_lists(self, generator: torch.Generator, tokens: int) -> Tensor:
        """Each without repeats, and in no order."""
        return self._uniform(generator, tokens, self.s).topk(self.topk).indices

    def _has_flash_mla(self) -> bool:
        return self.device != "cpu" and _flash_mla() is not None

    def _inputs(self, q: Tensor, cache: Tensor, indices: Tensor) -> Inputs:
        padding = (0, 0, 0, -self.hq % _FLASH_MLA_HEADS)
        padded_q = torch.nn.functional.pad(q, padding) if self._has_flash_mla() else None
        return Inputs(q, cache, indices.int(), padded_q)


@dataclass(frozen=True, kw_only=True)
class SparsePrefill(_SparseRow):
    """With `overlap`, about that share of a list is also in the next, and each list ascends."""

    overlap: float = 0.0

    @property
    def flops(self) -> int:
        return self._flops(self.sq)

    @property
    def traffic_bytes(self) -> int:
        return self.sq * self._token_bytes() + 2 * self.d * min(self.s, self.sq * self.topk)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        lists = self._drifting_lists if self.overlap else self._random_lists
        return self._inputs(
            self._normal(generator, self.sq, self.hq, self.d),
            self._normal(generator, self.s, 1, self.d),
            lists(generator, self.sq),
        )

    def contenders(self) -> Contenders:
        def flash_mla(inputs: Inputs) -> Any:
            arguments = inputs.padded_q, inputs.cache, inputs.indices[:, None], _SCALE
            return _flash_mla().flash_mla_sparse_fwd(*arguments)[0]

        return {"attentile": _attend} | ({"flashmla": flash_mla} if self._has_flash_mla() else {})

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
    def traffic_bytes(self) -> int:
        return self.b * self.sq * (self._token_bytes() + self.topk * SPARSE_TOKEN_BYTES)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        pages = self.b * math.ceil(self.s / _PAGE_SIZE)
        slots = pages * _PAGE_SIZE
        keys = pack_sparse(self._normal(generator, min(slots, _DISTINCT_KEYS), self.d))
        cache = keys.repeat(math.ceil(slots / len(keys)), 1)[:slots]
        table = torch.randperm(pages, generator=generator, device=self.device).view(self.b, -1)
        positions = self._random_lists(generator, self.b * self.sq).view(self.b, -1)
        indices = table.gather(1, positions // _PAGE_SIZE) * _PAGE_SIZE + positions % _PAGE_SIZE
        return self._inputs(
            self._normal(generator, self.b, self.sq, self.hq, self.d),
            cache.view(pages, _PAGE_SIZE, 1, -1),
            indices.view(self.b, self.sq, self.topk),
        )

    def contenders(self) -> Contenders:
        if not self._has_flash_mla():
            return {"attentile": _attend}
        metadata, _ = _flash_mla().get_mla_metadata()

        def flash_mla(inputs: Inputs) -> Any:
            return _flash_mla().flash_mla_with_kvcache(
                inputs.padded_q, inputs.cache, None, None, _VALUE_DIM, metadata,
                softmax_scale=_SCALE, is_fp8_kvcache=True, indices=inputs.indices,
            )[0]  # fmt: skip

        return {"attentile": _attend, "flashmla": flash_mla}
