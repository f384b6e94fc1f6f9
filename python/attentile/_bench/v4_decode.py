"""The benchmark's rows of `v4.attention` in decoding, over caches of the 584-byte format."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import v4
from attentile._bench.contenders import gpu_package
from attentile._bench.operator_rows import Call, Peer, normal, shuffled_pages, spread
from attentile._bench.results import FUSED_SUFFIX, OURS
from attentile._reference.cache_formats import V4_TOKEN_BYTES, pack_v4
from attentile._reference.preparation import rotary_table
from attentile._reference.v4_attention import assert_v4_accurate

_WIDTH = 512
_RATIO = 4
_PAGE_SIZE = 64
_CHECKED_TOKENS = 4
# A cache repeats this many different pages, since packing millions of entries would take long.
_DISTINCT_PAGES = 128


class Inputs(NamedTuple):
    common: dict[str, Any]
    by_slots: dict[str, Any]  # FlashMLA's job
    fused: dict[str, Any]  # which also looks up the indices' pages, and turns the output back
    window_slots: Tensor  # for FlashMLA


@dataclass(frozen=True, kw_only=True)
class V4Decode:
    """Each of `b` sequences has `s` compressed entries, and a window, in shuffled pages."""

    id: str
    b: int
    sq: int
    s: int
    hq: int
    topk: int
    window: int
    device: str
    family: str = "v4"

    fp8 = False

    @property
    def flops(self) -> int:
        return 4 * self.b * self.sq * self.hq * (self.topk + self.window) * _WIDTH

    @property
    def input_bytes(self) -> int:
        """A sequence's tokens share most of their windows."""
        entries = self.sq * self.topk + self._recent_tokens
        return self.b * (entries * V4_TOKEN_BYTES + 4 * self.sq * self.topk) + self._query_bytes

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + self._query_bytes

    @property
    def _query_bytes(self) -> int:
        return 2 * self.b * self.sq * self.hq * _WIDTH

    @property
    def _recent_tokens(self) -> int:
        return self.window + self.sq - 1

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        tokens = _RATIO * self.s + self.sq - 1  # so that the first query sees all `s` entries
        dropped_pages = (tokens - self._recent_tokens) // _PAGE_SIZE
        kv, table = self._cache(generator, tokens - dropped_pages * _PAGE_SIZE)
        table = torch.nn.functional.pad(table, (dropped_pages, 0), value=-1)
        compressed, compressed_table = self._cache(generator, self.s + self.sq)
        scores = torch.rand(self.b, self.sq, self.s, generator=generator, device=self.device)
        indices = scores.topk(self.topk).indices.int()
        recent = torch.arange(tokens - self._recent_tokens, tokens, device=self.device)
        return Inputs(
            common={
                "q": normal(generator, self.b, self.sq, self.hq, _WIDTH),
                "kv": kv,
                "compressed": compressed,
                "ratio": _RATIO,
                "window": self.window,
                "sinks": normal(generator, self.hq, dtype=torch.float32),
                "page_table": table,
                "seqlens_k": table.new_full((self.b,), tokens),
            },
            by_slots={"indices": _slots(compressed_table, indices), "slots": True},
            fused={
                "indices": indices,
                "compressed_page_table": compressed_table,
                "rotary_table": rotary_table(tokens, self.device),
            },
            window_slots=_slots(table, recent.unfold(0, self.window, 1).expand(self.b, -1, -1)),
        )

    def contenders(self) -> dict[str, Call]:
        return {
            OURS: lambda x: v4.attention(**x.common, **x.by_slots),
            OURS + FUSED_SUFFIX: lambda x: v4.attention(**x.common, **x.fused),
        }

    def peers(self) -> dict[str, Peer]:
        def flash_mla() -> Call | None:
            package = gpu_package(self.device, "flash_mla")
            return _flash_mla(package) if package else None

        return {"flashmla": flash_mla}

    def check(self, name: str, inputs: Inputs, result: Tensor) -> None:
        options = inputs.fused if name.endswith(FUSED_SUFFIX) else inputs.by_slots
        tokens = spread(self.b * self.sq, _CHECKED_TOKENS)
        assert_v4_accurate(result, **inputs.common, **options, tokens=tokens)

    def _cache(self, generator: torch.Generator, entries_each: int) -> tuple[Tensor, Tensor]:
        """And its page table."""
        table = shuffled_pages(generator, self.b, math.ceil(entries_each / _PAGE_SIZE))
        pages = table.numel()
        distinct = pack_v4(normal(generator, min(pages, _DISTINCT_PAGES), _PAGE_SIZE, _WIDTH))
        return distinct.repeat(math.ceil(pages / len(distinct)), 1, 1)[:pages, :, None], table


def _slots(table: Tensor, entries: Tensor) -> Tensor:
    pages = table.gather(1, entries.flatten(1).long() // _PAGE_SIZE).view(entries.shape)
    return (pages * _PAGE_SIZE + entries % _PAGE_SIZE).int()


def _flash_mla(package: Any) -> Call:
    metadata, _ = package.get_mla_metadata()  # The first call, which is the check's, fills it.
    return lambda x: package.flash_mla_with_kvcache(
        x.common["q"], x.common["kv"], None, None, _WIDTH, metadata, is_fp8_kvcache=True,
        indices=x.window_slots, attn_sink=x.common["sinks"], extra_k_cache=x.common["compressed"],
        extra_indices_in_kvcache=x.by_slots["indices"],
    )[0]  # fmt: skip
