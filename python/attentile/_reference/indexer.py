"""The lightning indexer and top-k in plain PyTorch."""

import torch
from torch import Tensor

# Hopper's tensor cores keep 13 fraction bits of each term of an FP8 sum, after aligning it to the
# largest. Errors of either sign meet, so on random inputs a logit's stays under this share of the
# logit that the terms' magnitudes would give.
_TRUNCATION = 2.0**-12


def logits(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor) -> Tensor:
    """FP64 [T, N], for q [T, H, D], k [N, D], k_scale [N] and weights [T, H]."""
    keys = k.double().T
    rows = [
        w.double() @ (heads.double() @ keys).relu() for heads, w in zip(q, weights, strict=True)
    ]
    return torch.stack(rows) * k_scale.double() if rows else keys.new_empty(0, len(k))


def assert_logits_close(
    actual: Tensor, q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, visible: Tensor
) -> None:
    """Where `visible` [T, N] is true."""
    error = (actual.double() - logits(q, k, k_scale, weights)).abs()
    magnitudes = (x.double().abs() for x in (q, k, k_scale, weights))
    wrong = visible & ~(error <= _TRUNCATION * logits(*magnitudes))
    if wrong.any():
        token, key = wrong.nonzero()[0].tolist()
        raise AssertionError(
            f"{int(wrong.sum())} logits are wrong; the first is token {token}'s for key {key}, "
            f"{actual[token, key]:.6g}, off by {error[token, key]:.3g}"
        )


def topk(scores: Tensor, k: int) -> Tensor:
    """Int32 [k]: where one row's largest scores are, in ascending order, and then -1."""
    places = torch.arange(len(scores), device=scores.device)
    nan = scores.isnan()
    # Adding zero makes the two zeros one, whatever the sort compares.
    falling = (scores[~nan].double() + 0.0).argsort(descending=True, stable=True)
    chosen = torch.cat([places[~nan][falling], places[nan]])[:k].sort().values
    return torch.cat([chosen, chosen.new_full((k - len(chosen),), -1)]).int()
