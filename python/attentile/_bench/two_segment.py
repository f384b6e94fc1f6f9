"""The benchmark's rows of two-segment attention."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import v4
from attentile._bench.operator_rows import Call, Peer, normal, spread
from attentile._bench.results import OURS
from attentile._reference.two_segment import assert_two_segment_accurate

_CHECKED_ITEMS = 3


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor


@dataclass(frozen=True, kw_only=True)
class TwoSegmentDecode:
    """Each of `b` sequences has `s` keys, the last `window` among them, and values apart."""

    id: str
    b: int
    s: int
    hq: int
    d: int
    window: int
    device: str
    family: str = "v4"

    fp8 = False

    @property
    def flops(self) -> int:
        return 4 * self.b * self.hq * self.s * self.d

    @property
    def input_bytes(self) -> int:
        return 2 * self.b * self.d * (self.hq + 2 * self.s)

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + self.b * self.hq * (2 * self.d + 4)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        return Inputs(
            normal(generator, self.b, self.hq, 1, self.d),
            normal(generator, self.b, self.s, self.d),
            normal(generator, self.b, self.d, self.s),
            normal(generator, self.hq, dtype=torch.float32),
        )

    def contenders(self) -> dict[str, Call]:
        return {OURS: lambda x: v4.two_segment_attention(x.q, x.k, x.v, **self._options(x))}

    def peers(self) -> dict[str, Peer]:
        return {}

    def check(self, name: str, inputs: Inputs, result: tuple[Tensor, Tensor]) -> None:
        items = spread(self.b, _CHECKED_ITEMS)
        out, lse, q, k, v = (x[items] for x in (*result, *inputs[:3]))
        assert_two_segment_accurate(out, lse, q, k, v, **self._options(inputs))

    def _options(self, inputs: Inputs) -> dict[str, Any]:
        lengths = {"n_compressed": self.s - self.window, "window_len": self.window}
        return lengths | {"causal": True, "sinks": inputs.sinks}
