"""Attention in plain FP64 PyTorch, and the rule that says how close a kernel must come to it.

This shares no code with the back ends. It trusts its arguments, and runs on their device.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# How many scores are held at once.
_BLOCK_SCORES = {"cpu": 2**20, "cuda": 2**25}

_FP32_RELATIVE_ERROR = 1e-5
# A logit or an LSE passes through up to a few hundred FP32 roundings of 2^-24 each.
_LSE_RELATIVE_ERROR = 2**-17
# Twice the error of the GPU's tanh instruction, which the 16-bit kernels use for the softcap.
_TANH_RELATIVE_ERROR = 2**-10


@dataclass(frozen=True, kw_only=True)
class _Options:
    scale: float | None = None
    causal: bool = False
    window: Sequence[int | None] | None = None
    align: str = "bottom_right"
    chunk: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    key_mask: Tensor | None = None
    key_bias: Tensor | None = None
    mask: Tensor | None = None
    q_offset: int | None = None
    k_offset: int | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    # These three do not change the result.
    max_seqlen_q: int | Tensor | None = None
    max_seqlen_k: int | Tensor | None = None
    sm_margin: int | None = None


class _Result(NamedTuple):
    """Each is indexed like q, without its last axis unless it is `out`."""

    out: Tensor
    lse: Tensor
    absolute_sum: Tensor  # the largest sum of |weight * value| among the row's channels
    lse_tolerance: Tensor


class _Tokens(NamedTuple):
    """Some positions of some sequences, as [sequences, positions] once broadcast."""

    at: tuple[Tensor, ...]  # indexes the token axes of a tensor; in range even where not `used`
    position: Tensor
    length: Tensor
    used: Tensor


class _Side:
    """Where the sequences lie, among the queries or among the keys."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None, seqlens: Tensor | None) -> None:
        self.starts = None if cu_seqlens is None else cu_seqlens.long()
        if seqlens is not None:
            self.lengths = seqlens.long()
        elif self.starts is not None:
            self.lengths = self.starts.diff()
        else:
            self.lengths = torch.full(x.shape[:1], x.shape[1], device=x.device)
        self.host_lengths: list[int] = self.lengths.tolist()

    def tokens(self, sequences: Tensor, positions: range) -> _Tokens:
        position = torch.arange(positions.start, positions.stop, device=sequences.device)[None]
        sequence = sequences[:, None]
        length = self.lengths[sequence]
        used = position < length
        if self.starts is None:
            return _Tokens((sequence.expand_as(used), position * used), position, length, used)
        return _Tokens(((self.starts[sequence] + position) * used,), position, length, used)


def _blocks(queries: _Side, keys: _Side, q: Tensor) -> Iterator[tuple[range, range, range]]:
    """Splits the work into (sequences, queries, keys): short sequences together, long in parts."""
    budget = _BLOCK_SCORES.get(q.device.type, _BLOCK_SCORES["cpu"]) // max(q.shape[-2], 1)
    width = q.shape[-1]
    lengths = list(zip(queries.host_lengths, keys.host_lengths, strict=True))
    first = 0
    while first < len(lengths):
        (rows, columns), end = lengths[first], first + 1
        for m, n in itertools.islice(lengths, end, None):
            if (end + 1 - first) * max(rows, m, width) * max(columns, n, width) > budget:
                break
            rows, columns, end = max(rows, m), max(columns, n), end + 1
        step = max(budget // max(columns, 1), 16)
        for row in range(0, rows, step):
            yield range(first, end), range(row, min(row + step, rows)), range(columns)
        first = end


def _band(p: Tensor, j: Tensor, options: _Options) -> Tensor:
    """Whether the query at position p sees the key at position j."""
    left, right = options.window or (None, None)
    visible = torch.ones_like(p - j, dtype=torch.bool)
    if left is not None and left >= 0:
        visible &= p - j <= left
    if options.causal:
        visible &= j <= p
    elif right is not None and right >= 0:
        visible &= j - p <= right
    if options.chunk:
        visible &= j // options.chunk == p // options.chunk
    return visible


def _masks_and_biases(
    q: Tensor, k: Tensor, sequences: Tensor, rows: _Tokens, keys: _Tokens, options: _Options
) -> tuple[Tensor, list[Tensor]]:
    """What is visible and what is added, each broadcasting to [sequences, heads, queries, keys]."""
    p = rows.position + (options.q_offset or 0)
    if options.align == "bottom_right":
        p = p + keys.length - rows.length
    p, j = p[:, None, :, None], keys.position[:, None, None] + (options.k_offset or 0)
    visible = _band(p, j, options) & keys.used[:, None, None]
    biases = []
    if options.alibi_slopes is not None:
        slopes = options.alibi_slopes.double()
        slopes = slopes[sequences] if slopes.dim() == 2 else slopes[None]
        biases.append(-slopes[..., None, None] * (p - j).abs())
    if options.key_bias is not None:
        biases.append(options.key_bias[keys.at].double()[:, None, None])
    if options.mask is not None:
        mask = options.mask.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        mask = mask.transpose(1, 2)[..., : j.shape[-1]][rows.at].transpose(1, 2)
        if mask.dtype == torch.bool:
            visible = visible & mask
        else:
            biases.append(mask.double())
    return visible, biases


def _attend_block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Tensor,
    rows: _Tokens,
    keys: _Tokens,
    options: _Options,
    precision: torch.dtype,
) -> _Result:
    """The results of one block, as [sequences, heads, queries]. Each step rounds to `precision`."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(precision).double()

    def gathered(x: Tensor, tokens: _Tokens) -> Tensor:
        live = x[tokens.at].masked_fill(~tokens.used[..., None, None], 0)
        return live.transpose(1, 2).to(torch.float64, memory_format=torch.contiguous_format)

    def grouped_product(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
        stacked = torch.unflatten(per_query_head, 1, (k.shape[-2], -1)).flatten(2, 3)
        # A 16-bit product sums in a wider type than its inputs; an FP32 product does not.
        sum_type = torch.float32 if precision == torch.float32 else torch.float64
        with torch.autocast(q.device.type, enabled=False):
            product = stacked.to(sum_type) @ per_key_head.to(sum_type)
        return product.double().reshape(*per_query_head.shape[:3], per_key_head.shape[-1])

    if options.key_mask is not None:
        keys = keys._replace(used=keys.used & options.key_mask[keys.at])
    visible, biases = _masks_and_biases(q, k, sequences, rows, keys, options)
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    q_block, v_block = gathered(q, rows), gathered(v, keys)
    k_block = rounded(gathered(k, keys) * scale)

    scores = rounded(grouped_product(q_block, k_block.mT))
    if options.softcap:
        scores = rounded(options.softcap * rounded(torch.tanh(rounded(scores / options.softcap))))
    logits = scores
    for bias in biases:
        logits = rounded(logits + bias)
    logits = logits.masked_fill(~visible, -math.inf)

    # The sink is one more column; without one it is -inf, which also serves rows without keys.
    sink = logits.new_full((*logits.shape[:3], 1), -math.inf)
    if options.sinks is not None:
        sink[:] = options.sinks.double()[:, None, None]
    logits = torch.cat([logits, sink], -1)
    lse = logits.logsumexp(-1)
    weights = rounded(logits.softmax(-1)[..., :-1].masked_fill(lse.isneginf()[..., None], 0))

    # An error in a logit moves the LSE by that error times the logit's weight.
    key_norms = grouped_product(weights, k_block.norm(dim=-1, keepdim=True))[..., 0]
    magnitude = 1 + lse.abs().nan_to_num(posinf=0) + q_block.norm(dim=-1) * key_norms
    for bias in biases:
        magnitude += (weights * bias.abs().nan_to_num(posinf=0)).sum(-1)
    tolerance = _LSE_RELATIVE_ERROR * magnitude
    if options.softcap and q.dtype != torch.float32:
        tolerance += _TANH_RELATIVE_ERROR * (weights * scores.abs()).sum(-1)
    out = rounded(grouped_product(weights, v_block))
    return _Result(out, lse, grouped_product(weights, v_block.abs()).amax(-1), tolerance)


@torch.no_grad()
def _attend(q: Tensor, k: Tensor, v: Tensor, options: _Options, precision: torch.dtype) -> _Result:
    zeros = torch.zeros(q.shape[:-1], dtype=torch.float64, device=q.device)
    result = _Result(
        zeros.new_zeros(*q.shape[:-1], v.shape[-1]), zeros - math.inf, zeros, zeros.clone()
    )
    query_side = _Side(q, options.cu_seqlens_q, options.seqlens_q)
    key_side = _Side(k, options.cu_seqlens_k, options.seqlens_k)
    for batch, queries, columns in _blocks(query_side, key_side, q) if zeros.numel() else ():
        sequences = torch.arange(batch.start, batch.stop, device=q.device)
        rows, keys = query_side.tokens(sequences, queries), key_side.tokens(sequences, columns)
        block = _attend_block(q, k, v, sequences, rows, keys, options, precision)
        used = rows.used.nonzero(as_tuple=True)
        destination = tuple(index[used] for index in rows.at)
        for whole, part in zip(result, block, strict=True):
            whole[destination] = part.transpose(1, 2)[used]
    return result


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The FP64 output and LSE. Takes the options of `attentile.attention` that shape the result."""
    exact = _attend(q, k, v, _Options(**options), torch.float64)
    return exact.out, exact.lse.mT


def _worst(errors: Tensor) -> tuple[int, ...]:
    """The index of a NaN if there is one, else of the largest entry."""
    flat = errors.nan_to_num(nan=math.inf, posinf=math.inf).argmax().cpu()
    return tuple(int(i) for i in torch.unravel_index(flat, errors.shape))


def _rounding_allowance(dtype: torch.dtype, absolute_sum: float) -> float:
    if dtype == torch.float32:
        return _FP32_RELATIVE_ERROR * absolute_sum
    if absolute_sum == 0:
        return 0.0
    info = torch.finfo(dtype)
    return 2 * info.eps * 2.0 ** math.floor(math.log2(max(absolute_sum, info.smallest_normal)))


def _check_form(name: str, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if x.shape != shape or x.dtype != dtype:
        raise AssertionError(f"{name} is {x.dtype} {list(x.shape)}, not {dtype} {list(shape)}")


def _check_lse(lse: Tensor, exact: _Result) -> None:
    expected, tolerance = exact.lse.mT, exact.lse_tolerance.mT
    errors = (lse.double() - expected).abs().masked_fill(lse == expected, 0)
    if not (errors <= tolerance).all():
        at = _worst(errors - tolerance)
        raise AssertionError(
            f"lse{list(at)} is {lse[at].item():.9g}, not {expected[at].item():.9g}: the error "
            f"{errors[at].item():.3g} exceeds {tolerance[at].item():.3g}"
        )


def assert_accurate(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, *, lse: Tensor | None = None, **options: Any
) -> None:
    """Raises AssertionError unless `out`, and `lse` if given, are attention's for these inputs.

    The output's largest error against FP64 may be twice that of plain attention computed in the
    input type, plus two ulps of that type (for FP32, 1e-5) at the largest sum of absolute terms.
    Each LSE may be off by what FP32 arithmetic does to the terms of its row's logits. A row
    without visible keys must be exactly zero, and NaN never passes.
    """
    settings = _Options(**options)
    exact = _attend(q, k, v, settings, torch.float64)
    _check_form("out", out, exact.out.shape, q.dtype)
    if lse is not None:
        _check_form("lse", lse, exact.lse.mT.shape, torch.float32)
    if out.numel() == 0:
        return
    if exact.out.isnan().any():
        raise AssertionError("the reference holds NaN, so the inputs have no defined result")

    out = out.detach()
    errors = (out.double() - exact.out).abs()
    error = errors.max().item()
    limit = _rounding_allowance(q.dtype, exact.absolute_sum.max().item())
    if error > limit:  # otherwise the plain version's error, which only adds, is not needed
        plain_errors = (_attend(q, k, v, settings, q.dtype).out - exact.out).abs()
        limit += 2 * plain_errors.nan_to_num(nan=0, posinf=0).max().item()
    if not error <= limit:
        at = _worst(errors)
        raise AssertionError(
            f"out{list(at)} is {out[at].item():.6g}, not {exact.out[at].item():.6g}: the error "
            f"{error:.3g} exceeds {limit:.3g}, as {int((~(errors <= limit)).sum())} of "
            f"{errors.numel()} elements do"
        )
    stray = errors * exact.lse.isneginf()[..., None]
    if stray.any():
        at = _worst(stray)
        raise AssertionError(f"out{list(at)} is {out[at].item():.6g}; a row without keys must be 0")
    if lse is not None:
        _check_lse(lse.detach(), exact)
