"""The benchmark's indexer rows, which run from FP8 queries to indices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import _indexer
from attentile._bench.contenders import gpu_package
from attentile._bench.operator_rows import Call, Peer, normal, shuffled_pages, spread
from attentile._bench.results import (
    DEEPGEMM_LOGITS_ONLY,
    LOGITS_ONLY_SUFFIX,
    OURS,
    OURS_LOGITS_ONLY,
)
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


class _Sample(NamedTuple):
    """One row, and the keys that it sees."""

    row: int
    codes: Tensor
    scales: Tensor


def _quantised(generator: torch.Generator, *shape: int) -> tuple[Tensor, Tensor]:
    return cache_formats.quantise(normal(generator, *shape, dtype=torch.float32))


@dataclass(frozen=True, kw_only=True)
class _Row(ABC):
    id: str
    device: str
    s: int
    hq: int
    d: int
    topk: int
    family: str = "v32"

    fp8 = True

    def contenders(self) -> dict[str, Call]:
        return {
            OURS: lambda x: _indexer.select(x.q, x.k, x.weights, self.topk, **x.options),
            OURS_LOGITS_ONLY: lambda x: _indexer.logits(
                x.q, x.k, x.weights, fill=False, **x.options
            ),
        }

    def peers(self) -> dict[str, Peer]:
        return {
            "deepgemm+torch.topk": partial(self._deep_gemm, selects=True),
            DEEPGEMM_LOGITS_ONLY: partial(self._deep_gemm, selects=False),
        }

    def check(self, name: str, inputs: Inputs, result: Tensor) -> None:
        q, weights = inputs.q.flatten(0, -3), inputs.weights.flatten(0, -2)
        for row, codes, scales in self._samples(inputs):
            operands = (q[row, None], codes, scales, weights[row, None])
            actual = result.flatten(0, -2)[row]
            if name.endswith(LOGITS_ONLY_SUFFIX):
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

    def _queries(self, generator: torch.Generator, *rows: int) -> tuple[Tensor, Tensor]:
        q, scales = _quantised(generator, *rows, self.hq, self.d)
        return q, normal(generator, *rows, self.hq, dtype=torch.float32) * scales

    def _deep_gemm(self, *, selects: bool) -> Call | None:
        if not (package := gpu_package(self.device, "deep_gemm")):
            return None
        logits = self._peer_logits(package, masked=selects)
        return (lambda x: logits(x).topk(self.topk, sorted=False).indices) if selects else logits

    @abstractmethod
    def _samples(self, inputs: Inputs) -> Iterator[_Sample]: ...

    @abstractmethod
    def _peer_logits(self, package: Any, *, masked: bool) -> Call: ...


@dataclass(frozen=True, kw_only=True)
class IndexerPrefill(_Row):
    """The last `sq` of one sequence's `s` tokens."""

    sq: int

    @property
    def flops(self) -> int:
        pairs = self.sq * (self.s - self.sq) + self.sq * (self.sq + 1) // 2
        return 2 * pairs * self.hq * self.d

    @property
    def input_bytes(self) -> int:
        return (self.sq * self.hq + self.s) * (self.d + 4)

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + 4 * self.sq * self.topk

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        q, weights = self._queries(generator, self.sq)
        k, k_scale = _quantised(generator, self.s, self.d)
        ends = torch.arange(self.s - self.sq, self.s, dtype=torch.int32, device=self.device) + 1
        options = {"k_scale": k_scale, "starts": torch.zeros_like(ends), "ends": ends}
        return Inputs(q, k, weights, options)

    def _samples(self, inputs: Inputs) -> Iterator[_Sample]:
        for row in spread(self.sq, _SAMPLES):
            end = self.s - self.sq + row + 1
            yield _Sample(row, inputs.k[:end], inputs.options["k_scale"][:end])

    def _peer_logits(self, package: Any, *, masked: bool) -> Call:
        return lambda x: package.fp8_mqa_logits(
            x.q, (x.k, x.options["k_scale"]), x.weights, x.options["starts"], x.options["ends"],
            masked,
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class IndexerDecode(_Row):
    """One token of each of `b` sequences, over `s` keys in shuffled pages."""

    b: int

    @property
    def flops(self) -> int:
        return 2 * self.b * self.s * self.hq * self.d

    @property
    def input_bytes(self) -> int:
        return self.b * (self.hq + self.s) * (self.d + 4)

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + 4 * self.b * self.topk

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        q, weights = self._queries(generator, self.b, 1)
        table = shuffled_pages(generator, self.b, math.ceil(self.s / _PAGE_SIZE))
        cache = cache_formats.pack_index(*_quantised(generator, table.numel(), _PAGE_SIZE, self.d))
        options = {"page_table": table, "seqlens_k": self._lengths()}
        return Inputs(q, cache[:, :, None], weights, options)

    def _lengths(self) -> Tensor:
        return torch.full((self.b,), self.s, dtype=torch.int32, device=self.device)

    def _samples(self, inputs: Inputs) -> Iterator[_Sample]:
        for row in spread(self.b, _SAMPLES):
            pages = inputs.k[inputs.options["page_table"][row].long()]
            codes, scales = (x.flatten(0, 1)[: self.s] for x in cache_formats.unpack_index(pages))
            yield _Sample(row, codes, scales)

    def _peer_logits(self, package: Any, *, masked: bool) -> Call:
        """Every row is full, so none needs a mask."""
        lengths = self._lengths()[:, None]
        schedule = package.get_paged_mqa_logits_metadata(lengths, _PAGE_SIZE, package.get_num_sms())
        return lambda x: package.fp8_paged_mqa_logits(
            x.q, x.k, x.weights.flatten(0, 1), lengths, x.options["page_table"], schedule, self.s
        )
