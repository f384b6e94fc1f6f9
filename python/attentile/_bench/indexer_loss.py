"""The rows of `indexer.kl_loss`, forward and backward together, with the main attention's LSE."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attentile import indexer
from attentile._bench.operator_rows import Call, Peer, normal, spread
from attentile._bench.results import OURS
from attentile._reference import indexer_loss as reference

# The reference's tensors, and then the options.
Inputs = tuple[list[Tensor], dict[str, Tensor]]

_INDEX_HEADS = 64
_SAMPLED_TOKENS = 4


def _train(inputs: Inputs, deterministic: bool) -> tuple[Tensor, ...]:
    (index_q, index_k, weights, q, k, d_loss), options = inputs
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (index_q, index_k, weights)]
        arguments: dict[str, Any] = options | {"deterministic": deterministic}
        loss = indexer.kl_loss(leaves[0], leaves[1], leaves[2], q, k, **arguments)
        return loss.detach(), *torch.autograd.grad(loss, leaves, d_loss)


@dataclass(frozen=True)
class IndexerLoss:
    """Without `topk` it is the warm-up, on the last `sq` tokens of a causal sequence."""

    id: str
    sq: int
    s: int
    hq: int
    d: int
    device: str
    topk: int | None = None
    family: str = "v4"

    fp8 = False

    @property
    def flops(self) -> int:
        """The target's product once, and the indexer's three."""
        pairs = self.sq * (self.topk or self.s - (self.sq - 1) / 2)
        return round(2 * pairs * (self.hq * self.d + 3 * _INDEX_HEADS * 128))

    @property
    def input_bytes(self) -> int:
        per_token = 2 * self.hq * self.d + 4 * (self.hq + (self.topk or 1))
        return self.sq * per_token + 2 * self.s * self.d + self._trained_bytes

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + self._trained_bytes

    @property
    def _trained_bytes(self) -> int:
        return self.sq * _INDEX_HEADS * (2 * 128 + 4) + self.s * 2 * 128

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        draw = partial(normal, generator)
        # The work is the same for any d_loss, and with this one few tokens give the keys' gradient.
        d_loss = torch.zeros(self.sq, device=self.device)
        d_loss[spread(self.sq, _SAMPLED_TOKENS)] = 1
        tensors = [
            draw(self.sq, _INDEX_HEADS, 128),
            draw(self.s, 128),
            draw(self.sq, _INDEX_HEADS, dtype=torch.float32) * (128 * _INDEX_HEADS) ** -0.5,
            draw(self.sq, self.hq, self.d),
            draw(self.s, self.d),
            d_loss,
        ]
        options = {"lse": 10 + draw(self.hq, self.sq, dtype=torch.float32)}
        where: dict[str, Any] = {"device": self.device, "dtype": torch.int32}
        if self.topk is None:
            options["ends"] = torch.arange(self.s - self.sq + 1, self.s + 1, **where)
        else:
            shape = (self.sq, self.topk)
            options["indices"] = torch.randint(self.s, shape, generator=generator, **where)
        return tensors, options

    def contenders(self) -> dict[str, Call]:
        return {
            OURS: partial(_train, deterministic=False),
            f"{OURS}-deterministic": partial(_train, deterministic=True),
        }

    def peers(self) -> dict[str, Peer]:
        return {}

    def check(self, name: str, inputs: Inputs, result: Any) -> None:
        tokens = spread(self.sq, _SAMPLED_TOKENS)
        (index_q, index_k, weights, q, k, d_loss), options = inputs
        loss, d_index_q, d_index_k, d_weights = result
        reference.assert_accurate(
            (loss[tokens], d_index_q[tokens], d_index_k, d_weights[tokens]),
            *(index_q[tokens], index_k, weights[tokens], q[tokens], k, d_loss[tokens]),
            **{key: x[:, tokens] if key == "lse" else x[tokens] for key, x in options.items()},
        )
