"""The gradients, and the sizes of the terms behind them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._reference.blocks import Block, Options, blocks


@dataclass(frozen=True)
class Problem:
    d_out: Tensor | None
    d_lse: Tensor | None
    q: Tensor
    k: Tensor
    v: Tensor
    options: Options

    def inputs(self) -> dict[str, Tensor]:
        """Those that have a gradient."""
        named = {"q": self.q, "k": self.k, "v": self.v}
        optional = {name: getattr(self.options, name) for name in ("sinks", "key_bias", "mask")}
        return named | {
            name: x for name, x in optional.items() if x is not None and x.is_floating_point()
        }


class _Factors(NamedTuple):
    """What a block's gradients are sums of products of."""

    d_logits: Tensor
    d_scores: Tensor  # before the softcap
    d_sink: Tensor
    weights: Tensor  # after dropout
    d_out: Tensor
    q: Tensor
    scaled_k: Tensor
    scale: float


def _factors(problem: Problem, block: Block) -> tuple[_Factors, _Factors]:
    """The factors, and for each of them the sum of its absolute terms."""
    rounded = block.rounded
    d_out = block.q.new_zeros(*block.lse.shape, block.v.shape[-1])
    if problem.d_out is not None:
        d_out = block.rows.gather(problem.d_out)
    d_lse = torch.zeros_like(block.sink_weight)
    if problem.d_lse is not None:
        d_lse = block.rows.gather(problem.d_lse.mT[..., None])
        d_lse = d_lse.masked_fill(block.lse.isneginf()[..., None], 0)

    weights = block.dropped(block.weights)
    d_weights = block.dropped(rounded(block.product(d_out, block.v.mT)))
    weighted = block.weights * d_weights
    delta = weighted.sum(-1, keepdim=True) - d_lse
    d_logits = d_scores = rounded(weighted - block.weights * delta)
    if cap := problem.options.softcap:
        d_scores = rounded(d_logits * (1 - (block.scores / cap) ** 2))
    signed = _Factors(
        d_logits, d_scores, -block.sink_weight * delta, weights, d_out, block.q, block.scaled_k,
        block.scale,
    )  # fmt: skip

    # A kernel takes delta from the output, which is a rounded sum of rounded weights.
    out = block.product(weights, block.v)
    weighted = weighted.abs()
    delta = (d_out * out).abs().sum(-1, keepdim=True) + weighted.sum(-1, keepdim=True) + d_lse.abs()
    d_logits = weighted + block.weights * delta
    absolute = _Factors(
        d_logits, d_logits, block.sink_weight * delta, weights, d_out.abs(), block.q.abs(),
        block.scaled_k.abs(), abs(block.scale),
    )  # fmt: skip
    return signed, absolute


def _add_to_mask(whole: Tensor, block: Block, d_logits: Tensor) -> None:
    whole = whole[(None,) * (4 - whole.dim())]
    at = tuple(slice(None) if n == 1 else at for n, at in zip(whole.shape, block.at, strict=True))
    whole[at] += d_logits.sum_to_size(whole[at].shape)


def _add(sums: dict[str, Tensor], block: Block, factors: _Factors) -> None:
    if "q" in sums:
        block.rows.put(sums["q"], block.product(factors.d_scores, factors.scaled_k))
    if "k" in sums:
        d_scaled_k = block.product_over_rows(factors.d_scores, factors.q)
        block.keys.put(sums["k"], factors.scale * d_scaled_k, add=True)
    if "v" in sums:
        block.keys.put(sums["v"], block.product_over_rows(factors.weights, factors.d_out), add=True)
    if "sinks" in sums:
        sums["sinks"] += factors.d_sink.sum((0, 2, 3))
    if "key_bias" in sums:
        block.keys.put(sums["key_bias"][..., None], factors.d_logits.sum((1, 2))[:, None], add=True)
    if "mask" in sums:
        _add_to_mask(sums["mask"], block, factors.d_logits)


@torch.no_grad()
def differentiate(
    problem: Problem, names: Collection[str], precision: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The named gradients, and for each element the sum of its absolute terms."""
    inputs = problem.inputs()
    signed, absolute = (
        {name: inputs[name].new_zeros(inputs[name].shape, dtype=torch.float64) for name in names}
        for _ in range(2)
    )
    for block in blocks(problem.q, problem.k, problem.v, problem.options, precision):
        for sums, factors in zip((signed, absolute), _factors(problem, block), strict=True):
            _add(sums, block, factors)
    return signed, absolute


def gradients(
    d_out: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    d_lse: Tensor | None = None,
    **options: Any,
) -> dict[str, Tensor]:
    """The FP64 gradient of every input that has one, by name."""
    problem = Problem(d_out, d_lse, q, k, v, Options(**options))
    return differentiate(problem, problem.inputs(), torch.float64)[0]
