"""The preparation of DeepSeek's queries and keys, in plain PyTorch.

`dtype` is that of the arithmetic. Results are rounded to FP32 before they are stored.
"""

import torch
from torch import Tensor

from attentile._reference.cache_formats import E4M3, quantise, to_e4m3


def rotary_table(positions: int, device: torch.device | str = "cpu") -> Tensor:
    """FP32 [positions, 64] for a base of 10000: 32 cosines, then 32 sines."""
    steps = torch.arange(positions, dtype=torch.float64, device=device)
    angles = steps[:, None] * 1e4 ** -(torch.arange(32, dtype=torch.float64, device=device) / 32)
    return torch.cat([angles.cos(), angles.sin()], -1).float()


def rotate(x: Tensor, angles: Tensor, *, interleaved: bool) -> Tensor:
    """Turns the first 64 channels of x [T, ..., D] by rows [T, 64] of a table, in x's dtype."""
    cos, sin = angles.to(x.dtype).view(len(angles), *[1] * (x.dim() - 2), 64).chunk(2, -1)
    a, b = (x[..., 0:64:2], x[..., 1:64:2]) if interleaved else (x[..., :32], x[..., 32:64])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., 64:]], -1)


def rotate_last(x: Tensor, angles: Tensor) -> Tensor:
    """V4's RoPE: the last 64 channels, in pairs of neighbours."""
    return torch.cat([x[..., :-64], rotate(x[..., -64:], angles, interleaved=True)], -1)


def prepare_query(
    q_rope: Tensor,
    *,
    positions: Tensor,
    rotary_table: Tensor,
    q_latent: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    index_q: Tensor | None = None,
    index_weights: Tensor | None = None,
    index_rotary_table: Tensor | None = None,
    index_interleaved: bool = False,
    index_weight_scale: float | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, ...]:
    """As `mla.prepare_query`, but the result is always a tuple."""
    q = rotate(q_rope.to(dtype), rotary_table[positions], interleaved=True).float()
    if q_latent is not None:
        q = torch.cat([q_latent.float(), q], -1)
    if q_scale is None:
        q = q.to(q_rope.dtype)
    else:
        q = to_e4m3(q * torch.as_tensor(q_scale, dtype=torch.float32).reciprocal())
    if index_q is None or index_weights is None:
        return (q,)
    table = rotary_table if index_rotary_table is None else index_rotary_table
    turned = rotate(index_q.to(dtype), table[positions], interleaved=index_interleaved)
    codes, scales = quantise(turned)
    if index_weight_scale is None:
        index_weight_scale = (128 * max(index_q.shape[1], 1)) ** -0.5
    return q, codes, index_weights.float() * scales * index_weight_scale


def mla_keys(
    latent: Tensor,
    k_rope: Tensor,
    *,
    positions: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor:
    """FP32 [T, 576]: what `mla.write_cache` quantises."""
    latent = latent.double()
    if norm_weight is not None:
        latent = torch.nn.functional.rms_norm(latent, [512], norm_weight.double(), norm_eps)
    turned = rotate(k_rope.double(), rotary_table[positions], interleaved=True)
    return torch.cat([latent, turned], -1).float()


def index_keys(
    k: Tensor,
    *,
    positions: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm_eps: float = 1e-6,
    interleaved: bool = False,
) -> Tensor:
    """FP32 [T, 128]: what `indexer.write_cache` quantises."""
    k = k.double()
    if norm_weight is not None:
        bias = None if norm_bias is None else norm_bias.double()
        k = torch.nn.functional.layer_norm(k, [128], norm_weight.double(), bias, norm_eps)
    return rotate(k, rotary_table[positions], interleaved=interleaved).float()


def prepare_v4_query(
    q: Tensor,
    *,
    positions: Tensor,
    rotary_table: Tensor,
    norm_eps: float = 1e-6,
    index_q: Tensor | None = None,
    index_weights: Tensor | None = None,
    index_weight_scale: float | None = None,
) -> tuple[Tensor, ...]:
    """As `v4.prepare_query`, but the result is always a tuple."""
    angles = rotary_table[positions]
    normalised = torch.nn.functional.rms_norm(q.double(), [512], eps=norm_eps)
    q = rotate_last(normalised, angles).float().to(q.dtype)
    if index_q is None or index_weights is None:
        return (q,)
    codes, scales = quantise(rotate_last(index_q.double(), angles))
    if index_weight_scale is None:
        index_weight_scale = (128 * max(index_q.shape[1], 1)) ** -0.5
    return q, codes, index_weights.float() * scales * index_weight_scale


def v4_keys(
    k: Tensor,
    *,
    positions: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor:
    """FP32 [T, 512]: what `v4.write_cache` stores."""
    k = k.double()
    if norm_weight is not None:
        k = torch.nn.functional.rms_norm(k, [512], norm_weight.double(), norm_eps)
    return rotate_last(k, rotary_table[positions]).float()


def assert_same_codes(actual: Tensor, expected: Tensor) -> None:
    """Equal, but for the few elements that FP32's rounding takes to the adjacent code.

    An FP32 result has no coarser rounding to hide that, so it may be off by a few of its own steps.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(
            f"{actual.dtype} {actual.shape} is not {expected.dtype} {expected.shape}"
        )
    if actual.dtype == torch.float32:
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
        return
    actual_nans, expected_nans = actual.float().isnan(), expected.float().isnan()
    steps = (_code_numbers(actual) - _code_numbers(expected)).abs().masked_fill(expected_nans, 0)
    # FP32 has 20 bits more than E4M3 and 13 more than FP16, less what a rotation cancels.
    allowed = 2 + actual.numel() // (10_000 if actual.dtype == E4M3 else 500)
    # Where it cancels nearly all of them, 16-bit codes are closer together than FP32's error.
    steps = torch.where(
        (actual.float() - expected.float()).abs() < 2**-21, steps.clamp(max=1), steps
    )
    if not torch.equal(actual_nans, expected_nans):
        raise AssertionError("the NaNs are in other places")
    if (steps > 1).any() or steps.sum() > allowed:
        raise AssertionError(
            f"{int((steps > 0).sum())} of {steps.numel()} codes differ, by up to {int(steps.max())}"
        )


def _code_numbers(x: Tensor) -> Tensor:
    """Each element's place among the numbers of its type, with both zeros at 0."""
    integers = torch.int8 if x.element_size() == 1 else torch.int16
    bits = x.view(integers).int()
    magnitudes = bits & torch.iinfo(integers).max
    return torch.where(bits < 0, -magnitudes, magnitudes)
