"""The method of `fp8_attention`, rounding for rounding, one sequence and key head at a time.

This shares no code with the back ends. It sums in FP32 where tensor cores truncate, and it leaves
out their guards against overflow, so it serves inputs of ordinary size.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile._reference.blocks import Options, _band, _Side

E4M3 = torch.float8_e4m3fn
_LARGEST = {torch.int8: 127, E4M3: 448}
_LOG2_E = math.log2(math.e)
_MASKING_BIAS = -1e8
_SPAN_TOKENS = 128
_KEY_GROUPS = 4


@dataclass(frozen=True, kw_only=True)
class Method:
    qk_dtype: torch.dtype = torch.int8
    smooth_v: bool = True
    bit_exp: bool = False
    lazy_rescale: bool = False
    diagonal_first: bool = False
    repair_tau: float = -1.0

    def block_keys(self, width: int) -> int:
        if width > 128 or self.repair_tau >= 0:
            return 64
        return 96 if width > 64 and self.qk_dtype == torch.int8 else 128


def split_options(options: dict[str, Any]) -> tuple[Method, dict[str, Any]]:
    """The method, and the options that `attention` has too."""
    names = {field.name for field in dataclasses.fields(Method)}
    method = Method(**{name: options[name] for name in names & options.keys()})
    return method, {name: value for name, value in options.items() if name not in names}


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest number of an 8-bit type, with ties to even."""
    x = x.clamp(-_LARGEST[dtype], _LARGEST[dtype])
    return x.round() if dtype == torch.int8 else x.to(dtype).float()


def exp2_by_bit_pattern(x: Tensor) -> Tensor:
    y = 8 * x + 56
    byte = y.round().clamp(max=126).masked_fill(y < 8, 0)
    return byte.to(torch.uint8).view(E4M3).float()


def _step(largest_magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    # On a GPU, PyTorch would multiply by the reciprocal of a Python number.
    return largest_magnitude.clamp(min=1e-12) / largest_magnitude.new_tensor(_LARGEST[dtype])


def _quantise_rows(x: Tensor, group: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[..., tokens, channels] as stored, and each token's step, which its whole group shares."""
    of_token = x.abs().amax(-1)
    of_group = of_token.new_zeros(*of_token.shape[:-1], int(group.max()) + 1)
    of_group.scatter_reduce_(-1, group.expand_as(of_token), of_token, "amax")
    step = _step(of_group[..., group], dtype)[..., None]
    return rounded(x / step, dtype), step


def _logits(q: Tensor, k: Tensor, block_keys: int, dtype: torch.dtype) -> Tensor:
    """q @ k.T through 8-bit numbers."""
    query, key = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    if dtype == torch.int8:
        q_group, k_group = query, key // block_keys * _KEY_GROUPS + key // 2 % _KEY_GROUPS
    else:
        q_group, k_group = query // _SPAN_TOKENS, key // _SPAN_TOKENS
    q_stored, q_step = _quantise_rows(q, q_group, dtype)
    k_stored, k_step = _quantise_rows(k, k_group, dtype)
    return q_step * k_step.mT * (q_stored @ k_stored.mT)


def _quantise_values(v: Tensor, live: Tensor, smooth: bool) -> tuple[Tensor, Tensor, Tensor]:
    """V as stored, and each channel's step and centre."""
    mean, mean_square = v[live].mean(0), v[live].square().mean(0)
    is_lopsided = 3 * mean.square() > mean_square
    centre = torch.where(is_lopsided & smooth, mean, 0)
    centred = torch.where(live[:, None], v - centre, 0)
    step = _step(centred.abs().amax(0), E4M3)
    return rounded(centred / step, E4M3), step, centre


def weigh(blocks: list[tuple[Tensor, Tensor]], method: Method) -> tuple[Tensor, Tensor]:
    """Takes (logits, values) in order. Returns the weighted mean, and the LSE to base 2."""
    peak, headroom = (0, 8) if method.lazy_rescale else (7, 1.8)
    reference = torch.full_like(blocks[0][0][..., :1], -math.inf)
    denominator = numerator = torch.zeros_like(reference)
    for logits, values in blocks:
        highest = logits.amax(-1, keepdim=True)
        moves = highest > reference + headroom
        shrink = torch.where(moves, (reference - highest).exp2(), 1)
        reference = torch.where(moves, highest, reference)

        x = (logits - reference + peak).masked_fill(logits.isneginf(), -math.inf)
        weights = exp2_by_bit_pattern(x) if method.bit_exp else rounded(x.exp2(), E4M3)
        denominator = denominator * shrink + weights.sum(-1, keepdim=True)
        numerator = numerator * shrink + weights @ values
        if method.repair_tau >= 0:
            residual = torch.where(weights >= method.repair_tau, x.exp2() - weights, 0)
            denominator = denominator + residual.sum(-1, keepdim=True)
            numerator = numerator + residual.bfloat16().float() @ values
    return numerator / denominator, reference - peak + denominator.log2()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, visible: Tensor, scale: float, method: Method
) -> tuple[Tensor, Tensor]:
    """q is [heads, queries, size], and k and v [keys, size]. A dead key's bias is -inf."""
    live = ~bias.isneginf()
    block_keys = method.block_keys(max(k.shape[-1], v.shape[-1]))
    k_mean = k[live].mean(0)
    smoothed = torch.where(live[:, None], k - k_mean, 0)
    logits = _logits(q * (q.new_tensor(scale) * _LOG2_E), smoothed, block_keys, method.qk_dtype)
    logits = (logits + bias * _LOG2_E).masked_fill(~visible, -math.inf)
    v_stored, v_step, v_centre = _quantise_values(v, live, method.smooth_v)

    spans, results = logits.split(_SPAN_TOKENS, 1), []
    for index, span in enumerate(spans):
        blocks = list(zip(span.split(block_keys, -1), v_stored.split(block_keys), strict=True))
        first = index * len(blocks) // len(spans) if method.diagonal_first else 0
        results.append(weigh(blocks[first:] + blocks[:first], method))
    mean, lse = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    out = (v_step * mean + v_centre).masked_fill(lse.isneginf(), 0)
    return out, lse[..., 0] / _LOG2_E + scale * (q @ k_mean)


def _tokens(side: _Side, sequence: int) -> tuple[int | slice, ...]:
    """Indexes a sequence's tokens in use."""
    length = side.host_lengths[sequence]
    if side.starts is None:
        return sequence, slice(length)
    start = int(side.starts[sequence])
    return (slice(start, start + length),)


def _key_biases(k: Tensor, options: Options) -> Tensor:
    bias = torch.zeros(k.shape[:-2], device=k.device)
    if options.key_bias is not None:
        bias = options.key_bias.float()
    if options.key_mask is not None:
        bias = bias.masked_fill(~options.key_mask, -math.inf)
    return bias.masked_fill(bias <= _MASKING_BIAS, -math.inf)


def _visible(queries: int, keys: int, options: Options, device: torch.device) -> Tensor:
    shift = keys - queries if options.align == "bottom_right" else 0
    p = torch.arange(queries, device=device)[:, None] + shift + (options.q_offset or 0)
    return _band(p, torch.arange(keys, device=device) + (options.k_offset or 0), options)


@torch.no_grad()
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The output, before it is rounded to 16 bits, and the LSE."""
    method, shared = split_options(options)
    settings = Options(**shared)
    scale = q.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    q, k, v = q.float(), k.float(), v.float()
    out, lse = q.new_zeros(*q.shape[:-1], v.shape[-1]), q.new_full(q.shape[:-1], -math.inf)
    queries = _Side(q, settings.cu_seqlens_q, settings.seqlens_q)
    keys = _Side(k, settings.cu_seqlens_k, settings.seqlens_k)
    biases, group = _key_biases(k, settings), q.shape[-2] // k.shape[-2]

    for sequence, query_count in enumerate(queries.host_lengths):
        rows, columns = _tokens(queries, sequence), _tokens(keys, sequence)
        bias = biases[columns]
        if query_count > 0 and not bias.isneginf().all():
            visible = _visible(query_count, len(bias), settings, q.device)
            for head in range(k.shape[-2]):
                readers, source = (*rows, slice(head * group, (head + 1) * group)), (*columns, head)
                results = _attend(
                    q[readers].transpose(0, 1), k[source], v[source], bias, visible, scale, method
                )
                out[readers], lse[readers] = (x.transpose(0, 1) for x in results)
        if settings.sinks is not None:
            with_sink = torch.logaddexp(lse[rows], settings.sinks.float())
            out[rows] *= (lse[rows] - with_sink).exp().nan_to_num(0)[..., None]
            lse[rows] = with_sink
    return out, lse.mT
