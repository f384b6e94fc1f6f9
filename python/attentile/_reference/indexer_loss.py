"""The indexer's KL loss in plain FP64 PyTorch, and how close a kernel must come to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What FP32 arithmetic does to a sum, as a share of the root of its terms' sum of squares. The
# tensor cores truncate, so a long sum loses several ulps.
_FP32_ERROR = 2.0**-18


class Results(NamedTuple):
    loss: Tensor
    d_index_q: Tensor
    d_index_k: Tensor
    d_index_weights: Tensor


def token_keys(
    token: int, keys: int, *, indices: Tensor | None = None, lengths: Tensor | None = None,
    starts: Tensor | None = None, ends: Tensor | None = None,
) -> list[int]:  # fmt: skip
    if indices is None:
        start = 0 if starts is None else int(starts[token])
        return list(range(start, keys if ends is None else int(ends[token])))
    length = indices.shape[1] if lengths is None else max(int(lengths[token]), 0)
    return [key for key in indices[token, :length].tolist() if 0 <= key < keys]


def log_target(q: Tensor, k: Tensor, scale: float, lse: Tensor | None) -> Tensor | None:
    """Of one token, over its keys `k`. None if no head gives them any probability."""
    scores = scale * q @ k.T
    if lse is None:
        log_probabilities = scores.log_softmax(1)
    else:
        log_probabilities = (scores - lse[:, None])[~lse.isinf()]
    return log_probabilities.logsumexp(0).log_softmax(0) if log_probabilities.numel() else None


def _spread(q: Tensor, k: Tensor) -> Tensor:
    """The size against which the rounding of each q·k is measured."""
    return (q.square() @ k.square().T).sqrt() + (q @ k.T).abs()


def _token_results(
    q: Tensor, k: Tensor, weights: Tensor, target: Tensor, target_spread: Tensor, d_loss: float,
    rounding: float,
) -> tuple[Results, Results]:  # fmt: skip
    """One token's results, by autograd, and the errors that they may have."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (q, k, weights)]
        predicted = (leaves[2] @ (leaves[0] @ leaves[1].T).relu()).log_softmax(0)
        loss = (target.exp() * (target - predicted)).sum()
        gradients = torch.autograd.grad(d_loss * loss, leaves)
    predicted = predicted.detach()

    dots, dot_errors = q @ k.T, _FP32_ERROR * _spread(q, k)
    log_error = _FP32_ERROR * (1 + target_spread) + (weights.abs() @ dot_errors).max()
    loss_error = log_error * (1 + (target.exp() * (target - predicted).abs()).sum())
    d_logits = abs(d_loss) * (predicted.exp() - target.exp()).abs()
    d_logit_errors = abs(d_loss) * log_error * (predicted.exp() + target.exp())
    # A dot within its error of zero may fall on either side of the ReLU's corner.
    d_dot_errors = weights.abs()[:, None] * (
        (dots > -dot_errors) * (d_logit_errors + rounding * d_logits)
        + (dots.abs() < dot_errors) * d_logits
    )
    errors = Results(
        loss_error,
        d_dot_errors @ k.abs(),
        d_dot_errors.T @ q.abs(),
        dots.relu() @ d_logit_errors + dot_errors @ d_logits,
    )
    return Results(loss.detach(), *gradients), errors


@torch.no_grad()
def kl_loss(
    index_q: Tensor, index_k: Tensor, index_weights: Tensor, q: Tensor, k: Tensor, d_loss: Tensor,
    *, scale: float | None = None, lse: Tensor | None = None, **selection: Tensor | None,
) -> tuple[Results, Results]:  # fmt: skip
    """The exact results, and the errors of a kernel that rounds each term to the input type."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    rounding = torch.finfo(index_q.dtype).eps / 2
    likes = (d_loss, index_q, index_k, index_weights)
    totals = [Results(*(x.new_zeros(x.shape, dtype=torch.float64) for x in likes)) for _ in "ab"]
    for token in range(len(q)):
        listed = token_keys(token, len(k), **selection)
        keys = torch.tensor(listed, dtype=torch.int64, device=k.device)
        main = q[token].double(), k[keys].double()
        own_lse = None if lse is None else lse[:, token].double()
        if (target := log_target(*main, scale, own_lse)) is None:
            continue
        target_spread = scale * _spread(*main).max()
        if own_lse is not None:
            target_spread += own_lse[~own_lse.isinf()].abs().min()
        own = index_q[token].double(), index_k[keys].double(), index_weights[token].double()
        parts = _token_results(*own, target, target_spread, float(d_loss[token]), rounding)
        for total, part in zip(totals, parts, strict=True):
            total.loss[token] = part.loss
            total.d_index_q[token] = part.d_index_q
            total.d_index_k.index_add_(0, keys, part.d_index_k)
            total.d_index_weights[token] = part.d_index_weights
    return totals[0], totals[1]


def assert_accurate(results: Sequence[Tensor], *arguments: Any, **options: Any) -> None:
    """Raises AssertionError unless these are the loss and its three gradients.

    The other arguments are `kl_loss`'s. What takes no part must be exactly 0, and NaN never passes.
    """
    dtypes = (torch.float32, *(x.dtype for x in arguments[:3]))
    exact, allowed = kl_loss(*arguments, **options)
    for name, actual, dtype, expected, limits in zip(
        Results._fields, results, dtypes, exact, allowed, strict=True
    ):
        if actual.shape != expected.shape or actual.dtype != dtype:
            raise AssertionError(
                f"{name} is {actual.dtype} {list(actual.shape)}, not {dtype} {list(expected.shape)}"
            )
        info = torch.finfo(dtype)
        last_rounding = info.eps / 2 * (expected.abs() + limits).clamp(min=info.smallest_normal)
        errors = (actual.detach().double() - expected).abs()
        wrong = ~(errors <= limits + last_rounding * (limits > 0))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{name}{list(at)} is {actual[at].item():.6g}, not {expected[at].item():.6g}; "
                f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
            )
