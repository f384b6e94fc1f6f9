"""The rows of Native Sparse Attention: its compression branch, the whole, and a decoding step."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attentile
from attentile import nsa
from attentile._bench.contenders import gpu_package
from attentile._bench.operator_rows import Call, Peer, normal, shuffled_pages
from attentile._bench.results import OURS
from attentile._bench.training_rows import Forward, Inputs, TrainingRow, flex
from attentile._nsa.pooling import entry_count
from attentile._reference import nsa as reference

_PAGE_TOKENS = 64
_DENSE = "attentile-dense"
_CUDNN_DENSE = "cudnn-dense"


def _sum_of_counts(tokens: int, count: Callable[[Tensor], Tensor]) -> int:
    """`count` gives each position's visible keys."""
    return int(count(torch.arange(tokens)).sum())


@dataclass(frozen=True, kw_only=True)
class NsaCompression(TrainingRow):
    ratio: int

    def contenders(self) -> dict[str, Call]:
        attend = partial(nsa.compression_attention, length=self.ratio, stride=self.ratio)
        return {OURS: self._timed(attend)}

    def peers(self) -> dict[str, Peer]:
        return {"flex": self._flex}

    @property
    def _keys(self) -> int:
        return self.s // self.ratio

    @property
    def _visible_pairs(self) -> int:
        return _sum_of_counts(self.s, lambda position: (position + 1) // self.ratio)

    def _reference(self, name: str, inputs: Inputs, tokens: Tensor) -> Forward:
        mask = reference.entry_mask(tokens, self._keys, self.ratio, self.ratio)
        return partial(reference.attend, mask=mask)

    def _flex(self) -> Call | None:
        if self.device != "cuda":
            return None
        ratio = self.ratio
        attend = flex(lambda _b, _h, query, key: (key + 1) * ratio - 1 <= query, self.s, self._keys)
        return self._timed(attend)


@dataclass(frozen=True, kw_only=True)
class _Sized:
    block: int
    topk: int
    window: int
    length: int | None = None  # of an entry; by default the block's, and likewise the stride
    stride: int | None = None

    @property
    def _sizes(self) -> reference.Sizes:
        return reference.Sizes(
            length=self.length or self.block, stride=self.stride or self.block,
            block_size=self.block, count=self.topk, window=self.window,
        )  # fmt: skip

    def _visible_keys(self, position: Tensor) -> Tensor:
        sizes = self._sizes
        entries = (position + 1 - sizes.length + sizes.stride).clamp(min=0) // sizes.stride
        whole_blocks = (position // self.block).clamp(max=self.topk - 1)
        selected = whole_blocks * self.block + position % self.block + 1
        return entries + selected + (position + 1).clamp(max=self.window)

    def _plain(self, name: str, blocks: Tensor, positions: Tensor) -> Forward:
        if name not in (_DENSE, _CUDNN_DENSE):
            return partial(
                reference.attention, blocks=blocks, positions=positions, sizes=self._sizes
            )

        def dense(q: Tensor, k: Tensor, v: Tensor, _gates: Tensor) -> Tensor:
            keys = torch.arange(k.shape[1], device=k.device)
            return reference.attend(q, k, v, keys <= positions[:, None])

        return dense

    def _check_blocks(self, blocks: Tensor, q: Tensor, entries: Tensor, positions: Tensor) -> None:
        exact = reference.importances(q, entries, positions, self._sizes)
        reference.assert_best_blocks(blocks, exact, positions, self._sizes)


@dataclass(frozen=True, kw_only=True)
class Nsa(_Sized, TrainingRow):
    """With mean pooling, and one K and V for all branches."""

    def contenders(self) -> dict[str, Call]:
        return {OURS: self._timed(partial(nsa.attention, **asdict(self._sizes)))}

    def peers(self) -> dict[str, Peer]:
        if self.length is None:
            return {_CUDNN_DENSE: self._cudnn_dense, "fla": self._fla}
        dense = self._timed(lambda q, k, v, _gates: attentile.attention(q, k, v, causal=True))
        return {_DENSE: lambda: dense}

    @property
    def _keys(self) -> int:
        return self.s

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [*super()._shapes, (self.s, self.hq, 3)]

    @property
    def _visible_pairs(self) -> int:
        return _sum_of_counts(self.s, self._visible_keys)

    @torch.no_grad()
    def _reference(self, name: str, inputs: Inputs, tokens: Tensor) -> Forward:
        sizes = self._sizes
        q, k = inputs.tensors[:2]
        blocks = nsa.attention(*inputs.tensors, **asdict(sizes), return_blocks=True)[1][:, tokens]
        entries = nsa.compress(k, length=sizes.length, stride=sizes.stride)
        self._check_blocks(blocks, q[:, tokens], entries, tokens)
        return self._plain(name, blocks, tokens)

    def _cudnn_dense(self) -> Call | None:
        def attend(*tensors: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in tensors[:3])
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return out.transpose(1, 2)

        return self._timed(attend) if self.device == "cuda" else None

    def _fla(self) -> Call | None:
        if not gpu_package(self.device, "fla"):
            return None
        package = import_module("fla.ops.nsa")
        sizes = {"block_counts": self.topk, "block_size": self.block, "window_size": self.window}
        return self._timed(
            lambda q, k, v, gates: package.parallel_nsa(q, k, v, *gates.unbind(-1), **sizes)
        )


@dataclass
class Caches:
    q: Tensor
    gates: Tensor
    pools: Sequence[Tensor]  # of keys and values
    entries: Sequence[Tensor]
    page_table: Tensor
    entry_page_table: Tensor
    lengths: Tensor


@dataclass(frozen=True, kw_only=True)
class NsaDecode(_Sized):
    """A step that completes an entry of every sequence, and so also writes those."""

    id: str
    b: int
    s: int
    hq: int
    hk: int
    d: int
    dv: int
    device: str
    family: str = "nsa"

    fp8 = False

    @property
    def flops(self) -> int:
        return 2 * self.b * self.hq * self._read_keys * (self.d + self.dv)

    @property
    def input_bytes(self) -> int:
        return 2 * self.b * self.hk * self._read_keys * (self.d + self.dv)

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + 2 * self.b * self.hq * (self.d + self.dv)

    def make_inputs(self, generator: torch.Generator) -> Caches:
        entries = entry_count(self.s, self._sizes.length, self._sizes.stride)
        tables = [
            shuffled_pages(generator, self.b, -(-rows // _PAGE_TOKENS))
            for rows in (self.s, entries)
        ]
        pools, entry_pools = (
            [
                normal(generator, table.numel(), _PAGE_TOKENS, self.hk, size)
                for size in (self.d, self.dv)
            ]
            for table in tables
        )
        q, gates = (normal(generator, self.b, 1, self.hq, size) for size in (self.d, 3))
        lengths = torch.full((self.b,), self.s, dtype=torch.int32, device=self.device)
        caches = Caches(q, gates.float(), pools, entry_pools, tables[0], tables[1], lengths)
        self._compress(caches, self.s)
        return caches

    def contenders(self) -> dict[str, Call]:
        return {OURS: self._step}

    def peers(self) -> dict[str, Peer]:
        def dense(x: Caches) -> Any:
            return attentile.attention(x.q, *x.pools, seqlens_k=x.lengths, page_table=x.page_table)

        return {_DENSE: lambda: dense}

    def check(self, name: str, inputs: Caches, result: Any) -> None:
        """Of the last sequence."""
        out, blocks = (x[-1:] for x in (result if name == OURS else (result, result)))
        k, v = (x[inputs.page_table[-1:]].flatten(1, 2)[:, : self.s] for x in inputs.pools)
        q, position = inputs.q[-1:], inputs.lengths[-1:] - 1
        if name == OURS:
            entries = nsa.compress(k, length=self._sizes.length, stride=self._sizes.stride)
            self._check_blocks(blocks, q, entries, position)
        plain = self._plain(name, blocks, position)
        compute = reference.with_gradients(plain, [q, k, v, inputs.gates[-1:]], None)
        reference.assert_like_plain([out], compute, q.dtype)

    @property
    def _read_keys(self) -> int:
        return int(self._visible_keys(torch.tensor(self.s - 1)))

    def _compress(self, x: Caches, new_tokens: int) -> None:
        for pool, entries in zip(x.pools, x.entries, strict=True):
            nsa.compress(
                pool, length=self._sizes.length, stride=self._sizes.stride, seqlens=x.lengths,
                page_table=x.page_table, out=entries, out_page_table=x.entry_page_table,
                new_tokens=new_tokens,
            )  # fmt: skip

    def _step(self, x: Caches) -> Any:
        self._compress(x, 1)
        return nsa.attention(
            x.q, x.pools[0], x.pools[1], x.gates, entries=x.entries, seqlens_k=x.lengths,
            page_table=x.page_table, entry_page_table=x.entry_page_table, return_blocks=True,
            **asdict(self._sizes),
        )  # fmt: skip
