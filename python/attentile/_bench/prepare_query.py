"""The rows of `mla.prepare_query`: an FP8 query of 576 channels, and the indexer's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attentile import mla
from attentile._reference import preparation

# The arguments of one call.
Inputs = dict[str, Any]

_TABLE_POSITIONS = 16384
_SAMPLED_TOKENS = 16


@cache
def _shared_table(device: str) -> Tensor:
    """A model's layers share one."""
    return preparation.rotary_table(_TABLE_POSITIONS, device)


@dataclass(frozen=True)
class PrepareQuery:
    id: str
    tokens: int
    hq: int
    indexer_heads: int
    device: str

    @property
    def flops(self) -> int:
        """Nothing is a matrix product."""
        return 0

    @property
    def traffic_bytes(self) -> int:
        """Each channel is read in BF16 and written in FP8; each weight is written in FP32."""
        channels = 576 * self.hq + 128 * self.indexer_heads
        return self.tokens * (3 * channels + 6 * self.indexer_heads)

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        where: dict[str, Any] = {"generator": generator, "device": self.device}

        def normal(*shape: int) -> Tensor:
            return torch.randn(self.tokens, *shape, dtype=torch.bfloat16, **where)

        return {
            "q_rope": normal(self.hq, 64),
            "q_latent": normal(self.hq, 512),
            "q_scale": torch.full((1,), 0.02, device=self.device),
            "positions": torch.randint(_TABLE_POSITIONS, (self.tokens,), **where),
            "rotary_table": _shared_table(self.device),
            "index_q": normal(self.indexer_heads, 128),
            "index_weights": normal(self.indexer_heads),
        }

    def contenders(self) -> dict[str, Callable[[Inputs], Any]]:
        compiled = torch.compile(preparation.prepare_query, fullgraph=True, dynamic=False)
        return {
            "attentile": lambda inputs: mla.prepare_query(**inputs),
            "torch.compile": lambda inputs: compiled(**inputs, dtype=torch.float32),
        }

    def check(self, name: str, inputs: Inputs, result: Any) -> None:
        tokens = torch.linspace(0, self.tokens - 1, _SAMPLED_TOKENS, device=self.device).long()
        whole = ("q_scale", "rotary_table")
        sample = {key: x if key in whole else x[tokens] for key, x in inputs.items()}
        for actual, expected in zip(result, preparation.prepare_query(**sample), strict=True):
            preparation.assert_same_codes(actual[tokens], expected)
