"""The rows of `mla.prepare_query`: an FP8 query of 576 channels, and the indexer's."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from attentile import mla
from attentile._bench.operator_rows import Call, Peer, normal, spread
from attentile._bench.results import OURS
from attentile._reference import preparation

# The arguments of one call.
Inputs = dict[str, Any]

_TABLE_POSITIONS = 16384
_SAMPLED_TOKENS = 16
# Compiled division is exact only by a power of two, and an error would flip the codes of ties.
_Q_SCALE = 1 / 64


@cache
def _shared_table(device: str) -> Tensor:
    """A model's layers share one."""
    return preparation.rotary_table(_TABLE_POSITIONS, device)


def _compiled() -> Call:
    call = torch.compile(preparation.prepare_query, fullgraph=True, dynamic=False)
    return lambda inputs: call(**inputs, dtype=torch.float32)


@dataclass(frozen=True)
class PrepareQuery:
    id: str
    tokens: int
    hq: int
    indexer_heads: int
    device: str
    family: str = "v32"

    fp8 = False

    @property
    def flops(self) -> int:
        """Nothing is a matrix product."""
        return 0

    @property
    def input_bytes(self) -> int:
        return 2 * self.tokens * (self._channels + self.indexer_heads)

    @property
    def traffic_bytes(self) -> int:
        """Each channel is written in FP8, and each weight in FP32."""
        return self.input_bytes + self.tokens * (self._channels + 4 * self.indexer_heads)

    @property
    def _channels(self) -> int:
        return 576 * self.hq + 128 * self.indexer_heads

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        where: dict[str, Any] = {"generator": generator, "device": self.device}
        per_token = partial(normal, generator, self.tokens)
        return {
            "q_rope": per_token(self.hq, 64),
            "q_latent": per_token(self.hq, 512),
            "q_scale": torch.full((1,), _Q_SCALE, device=self.device),
            "positions": torch.randint(_TABLE_POSITIONS, (self.tokens,), **where),
            "rotary_table": _shared_table(self.device),
            "index_q": per_token(self.indexer_heads, 128),
            "index_weights": per_token(self.indexer_heads),
        }

    def contenders(self) -> dict[str, Call]:
        return {OURS: lambda inputs: mla.prepare_query(**inputs)}

    def peers(self) -> dict[str, Peer]:
        return {"torch.compile": _compiled}

    def check(self, name: str, inputs: Inputs, result: Any) -> None:
        tokens = spread(self.tokens, _SAMPLED_TOKENS)
        whole = ("q_scale", "rotary_table")
        sample = {key: x if key in whole else x[tokens] for key, x in inputs.items()}
        for actual, expected in zip(result, preparation.prepare_query(**sample), strict=True):
            preparation.assert_same_codes(actual[tokens], expected)
