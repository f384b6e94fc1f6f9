"""The benchmark's indexer rows, which run from FP8 queries to indices."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import _indexer
from attentile._reference import cache_formats
from attentile._reference import indexer as reference

_PAGE_SIZE = 64
_SAMPLES = 4
# Keys that score within this share of a row's spread of its k-th may be chosen either way.
_NEAR_TIE = 0.01


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    options: dict[str, Any]
    # What DeepGEMM needs besides, made outside the timed call.
    peer_options: dict[str, Tensor]


class _Sample(NamedTuple):
    """One row, and the keys that it sees."""

    row: int
    codes: Tensor
    scales: Tensor


Contenders = dict[str, Callable[[Inputs], Any]]


def _deep_gemm() -> ModuleType | None:
    try:
        module = importlib.import_module("deep_gemm")
    except ImportError:
        return None
    return None if module.__name__.startswith("attentile") else module


@dataclass(frozen=True)
class _Row:
    id: str
    device: str
    s: int
    hq: int
    d: int
    topk: int

    def contenders(self) -> Contenders:
        found: Contenders = {
            "attentile": lambda x: _indexer.select(x.q, x.k, x.weights, self.topk, **x.options),
            "attentile-logits-only": lambda x: _indexer.logits(
                x.q, x.k, x.weights, fill=False, **x.options
            ),
        }
        if self.device != "cpu" and (peer := _deep_gemm()) is not None:
            found["deepgemm+torch.topk"] = lambda x: (
                self._peer_logits(peer, x, masked=True).topk(self.topk, sorted=False).indices
            )
            found["deepgemm-logits-only"] = lambda x: self._peer_logits(peer, x, masked=False)
        return found

    def check(self, name: str, inputs: Inputs, result: Tensor) -> None:
        q, weights = inputs.q.flatten(0, -3), inputs.weights.flatten(0, -2)
        for row, codes, scales in self._samples(inputs):
            operands = (q[row, None], codes, scales, weights[row, None])
            actual = result.flatten(0, -2)[row]
            if name.endswith("logits-only"):
                seen = actual[None, : len(codes)]
                reference.assert_logits_close(seen, *operands, torch.ones_like(seen).bool())
            else:
                self._check_choice(row, actual, reference.logits(*operands)[0])

    def _check_choice(self, row: int, indices: Tensor, exact: Tensor) -> None:
        count = min(self.topk, len(exact))
        chosen = indices[(indices >= 0) & (indices < len(exact))].long().unique()
        if len(chosen) != count:
            raise AssertionError(f"row {row} lists {len(chosen)} of its keys, not {count}")
        margin = _NEAR_TIE * exact.std(correction=0)
        kth = exact.topk(count).values[-1]
        if (
            exact[chosen].min() < kth - margin
            or exact.index_fill(0, chosen, kth).max() > kth + margin
        ):
            raise AssertionError(f"row {row} does not list its {count} best keys")

    def _normal(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=self.device)

    def _queries(self, generator: torch.Generator, *rows: int) -> tuple[Tensor, Tensor]:
        q, scales = cache_formats.quantise(self._normal(generator, *rows, self.hq, self.d))
        return q, self._normal(generator, *rows, self.hq) * scales

    def _samples(self, inputs: Inputs) -> Iterator[_Sample]:
        raise NotImplementedError

    def _peer_logits(self, peer: ModuleType, inputs: Inputs, *, masked: bool) -> Any:
        raise NotImplementedError


def _spread(rows: int) -> list[int]:
    return sorted({(rows - 1) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)})


@dataclass(frozen=True)
class IndexerPrefill(_Row):
    """The last `sq` of one sequence's `s` tokens."""

    sq: int

    @property
    def flops(self) -> int:
        pairs = self.sq * (self.s - self.sq) + self.sq * (self.sq + 1) // 2
        return 2 * pairs * self.hq * self.d

    @property
    def traffic_bytes(self) -> int:
        return (self.sq * self.hq + self.s) * (self.d + 4) + 4 * self.sq * self.topk

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        q, weights = self._queries(generator, self.sq)
        k, k_scale = cache_formats.quantise(self._normal(generator, self.s, self.d))
        ends = torch.arange(self.s - self.sq, self.s, dtype=torch.int32, device=self.device) + 1
        options = {"k_scale": k_scale, "starts": torch.zeros_like(ends), "ends": ends}
        return Inputs(q, k, weights, options, {})

    def _samples(self, inputs: Inputs) -> Iterator[_Sample]:
        for row in _spread(self.sq):
            end = self.s - self.sq + row + 1
            yield _Sample(row, inputs.k[:end], inputs.options["k_scale"][:end])

    def _peer_logits(self, peer: ModuleType, inputs: Inputs, *, masked: bool) -> Any:
        q, k, weights, options, _ = inputs
        keys = (k, options["k_scale"])
        return peer.fp8_mqa_logits(q, keys, weights, options["starts"], options["ends"], masked)


@dataclass(frozen=True)
class IndexerDecode(_Row):
    """One token of each of `b` sequences, over `s` keys in shuffled pages."""

    b: int

    @property
    def flops(self) -> int:
        return 2 * self.b * self.s * self.hq * self.d

    @property
    def traffic_bytes(self) -> int:
        return self.b * ((self.hq + self.s) * (self.d + 4) + 4 * self.topk)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        q, weights = self._queries(generator, self.b, 1)
        pages = self.b * -(-self.s // _PAGE_SIZE)
        keys = self._normal(generator, pages, _PAGE_SIZE, self.d)
        cache = cache_formats.pack_index(*cache_formats.quantise(keys))[:, :, None]
        table = torch.randperm(pages, generator=generator, device=self.device).int()
        seqlens_k = torch.full((self.b,), self.s, dtype=torch.int32, device=self.device)
        peer_options = {}
        if self.device != "cpu" and (peer := _deep_gemm()) is not None:
            peer_options["schedule"] = peer.get_paged_mqa_logits_metadata(
                seqlens_k[:, None], _PAGE_SIZE, peer.get_num_sms()
            )
        options = {"page_table": table.view(self.b, -1), "seqlens_k": seqlens_k}
        return Inputs(q, cache, weights, options, peer_options)

    def _samples(self, inputs: Inputs) -> Iterator[_Sample]:
        for row in _spread(self.b):
            pages = inputs.k[inputs.options["page_table"][row].long()]
            codes, scales = (x.flatten(0, 1)[: self.s] for x in cache_formats.unpack_index(pages))
            yield _Sample(row, codes, scales)

    def _peer_logits(self, peer: ModuleType, inputs: Inputs, *, masked: bool) -> Any:
        """Every row is full, so none needs a mask."""
        q, cache, weights, options, peer_options = inputs
        return peer.fp8_paged_mqa_logits(
            q, cache, weights.flatten(0, 1), options["seqlens_k"][:, None], options["page_table"],
            peer_options["schedule"], self.s,
        )  # fmt: skip
