"""The benchmark's rows of sparse attention's backward pass, with all its helper kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attentile import _sparse
from attentile._bench.operator_rows import Call, Peer, normal, spread
from attentile._bench.results import OURS
from attentile._library import ops
from attentile._reference.sparse import written_out
from attentile._reference.sparse_backward import assert_listed_gradients_accurate

_CHECKED_TOKENS = 4


class Inputs(NamedTuple):
    call: _sparse.Call
    out: Tensor
    lse: Tensor
    d_out: Tensor


@dataclass(frozen=True, kw_only=True)
class SparseBackward:
    """Each list is uniformly random, without repeats."""

    id: str
    sq: int
    s: int
    hq: int
    d: int
    topk: int
    device: str
    family: str
    deterministic: bool = False

    fp8 = False

    @property
    def flops(self) -> int:
        """Of five products: three as wide as a key, and two as wide as a value."""
        return 2 * self.sq * self.hq * self.topk * (3 * self.d + 2 * _sparse.VALUE_DIM)

    @property
    def input_bytes(self) -> int:
        rows = self.sq * self.hq * (2 * self.d + 4 * _sparse.VALUE_DIM + 4)
        return rows + 4 * self.sq * self.topk + 2 * self.d * min(self.s, self.sq * self.topk)

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + 2 * self.d * (self.sq * self.hq + self.s)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        scores = torch.rand(self.sq, self.s, generator=generator, device=self.device)
        call = _sparse.make_call(
            normal(generator, self.sq, self.hq, self.d), normal(generator, self.s, self.d),
            scores.topk(self.topk).indices.int(), return_lse=True, deterministic=self.deterministic,
        )  # fmt: skip
        out, lse, _ = _sparse.run(call)
        return Inputs(call, out, lse, normal(generator, *out.shape))

    def contenders(self) -> dict[str, Call]:
        # Autograd would run it on the forward's stream, which no graph captures.
        backward = torch.no_grad()(ops.sparse_attention_backward.default)
        return {OURS: lambda x: backward(x.d_out, None, x.out, x.lse, *x.call)}

    def peers(self) -> dict[str, Peer]:
        return {}

    def check(self, name: str, inputs: Inputs, result: tuple[Tensor, ...]) -> None:
        """A few tokens, and one slot with all the tokens that list it."""
        q, cache, indices = inputs.call[:3]
        slot = indices[0, :1].long()
        is_checked = (indices == slot).any(1)
        is_checked[spread(self.sq, _CHECKED_TOKENS)] = True
        assert_listed_gradients_accurate(
            written_out, {"q": result[0][is_checked], "cache": result[1]}, inputs.d_out[is_checked],
            q=q[is_checked], cache=cache, indices=indices[is_checked], checked_pages=slot,
        )  # fmt: skip
