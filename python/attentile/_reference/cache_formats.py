"""DeepSeek's quantised caches, packed and unpacked in plain PyTorch.

A cache is uint8 [pages, page_size, bytes] or [pages, page_size, 1, bytes], with any page stride.
"""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
SPARSE_TOKEN_BYTES = 656
INDEX_TOKEN_BYTES = 132
V4_TOKEN_BYTES = 584
_V4_DATA_BYTES = 576
_FLOAT32 = torch.finfo(torch.float32)


def to_e4m3(x: Tensor) -> Tensor:
    """Rounds to nearest, ties to even, and saturates."""
    return x.float().clamp(-448, 448).to(E4M3)


def quantise(x: Tensor, *, power_of_two: bool = True) -> tuple[Tensor, Tensor]:
    """E4M3 codes like `x`, and an FP32 scale for each row. Not `power_of_two` is vLLM's rule."""
    x = x.float()
    largest = x.abs().nan_to_num(nan=0, posinf=_FLOAT32.max).amax(-1)
    inverse_of_448 = torch.tensor(1 / 448, dtype=torch.float32)
    if power_of_two:
        least = largest.clamp(min=1e-4) * inverse_of_448
        fraction, exponent = torch.frexp(least)
        # From its bits, since torch.compile's division on a GPU is not exact.
        above = ((exponent + 127) << 23).view(torch.float32)
        scales = torch.where(fraction == 0.5, least, above)
    else:
        scales = (largest * inverse_of_448).clamp(min=_FLOAT32.tiny)
    return to_e4m3(x / scales[..., None]), scales


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8)


def _typed(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def pack_sparse(keys: Tensor, *, power_of_two: bool = True) -> Tensor:
    """[..., 576] keys, the latent and then the rotated part, as uint8 [..., 656]."""
    codes, scales = quantise(keys[..., :512].unflatten(-1, (4, 128)), power_of_two=power_of_two)
    parts = [_bytes(codes).flatten(-2), _bytes(scales), _bytes(keys[..., 512:].bfloat16())]
    return torch.cat(parts, -1)


def split_sparse(cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3 codes [..., 512], FP32 scales [..., 4] and the BF16 rotated part [..., 64]."""
    codes, scales, rotated = cache.view(torch.uint8).split([512, 16, 128], -1)
    return _typed(codes, E4M3), _typed(scales, torch.float32), _typed(rotated, torch.bfloat16)


def unpack_sparse(cache: Tensor) -> Tensor:
    """The FP32 keys [..., 576] that [..., 656] bytes stand for."""
    codes, scales, rotated = split_sparse(cache)
    latent = codes.float() * scales.repeat_interleave(128, -1)
    return torch.cat([latent, rotated.float()], -1)


def pack_index(codes: Tensor, scales: Tensor) -> Tensor:
    """Codes [pages, page_size, 128] and scales [pages, page_size] as [pages, page_size, 132]."""
    pages = torch.cat([_bytes(codes).flatten(1), _bytes(scales.float())], 1)
    return pages.view(*scales.shape, INDEX_TOKEN_BYTES)


def unpack_index(cache: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes [pages, page_size, 128] and FP32 scales [pages, page_size]."""
    page_size = cache.shape[1]
    codes, scales = cache.view(torch.uint8).flatten(1).split([128 * page_size, 4 * page_size], 1)
    return _typed(codes, E4M3).unflatten(1, (page_size, 128)), _typed(scales, torch.float32)


def pack_v4(entries: Tensor, *, padded: bool = False) -> Tensor:
    """Entries [pages, page_size, 512] as uint8 [pages, page_size, 584], by way of BF16.

    With `padded`, pages start at multiples of 576 bytes, as they do in serving engines.
    """
    pages, page_size, _ = entries.shape
    plain, rotated = entries.bfloat16().split([448, 64], -1)
    codes, scales = quantise(plain.unflatten(-1, (7, 64)))
    data = torch.cat([_bytes(codes).flatten(-2), _bytes(rotated)], -1)
    exponents = torch.nn.functional.pad((scales.view(torch.int32) >> 23).to(torch.uint8), (0, 1))
    page_bytes = page_size * V4_TOKEN_BYTES
    padding = data.new_zeros(pages, -page_bytes % _V4_DATA_BYTES if padded else 0)
    cache = torch.cat([data.flatten(1), exponents.flatten(1), padding], 1)
    return torch.unflatten(cache[:, :page_bytes], 1, (page_size, V4_TOKEN_BYTES))


def split_v4(cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each [pages, page_size, ...]: 448 E4M3 codes, 7 FP32 scales and 64 rotated BF16 channels."""
    page_size = cache.shape[1]
    sizes = [_V4_DATA_BYTES * page_size, 8 * page_size]
    data, exponents = cache.view(torch.uint8).flatten(1).split(sizes, 1)
    codes, rotated = data.unflatten(1, (page_size, _V4_DATA_BYTES)).split([448, 128], -1)
    scales = exponents.unflatten(1, (page_size, 8))[..., :7].int() << 23
    return _typed(codes, E4M3), _typed(scales, torch.float32), _typed(rotated, torch.bfloat16)


def unpack_v4(cache: Tensor) -> Tensor:
    """The FP32 entries [pages, page_size, 512] that a 584-byte cache stands for."""
    codes, scales, rotated = split_v4(cache)
    return torch.cat([codes.float() * scales.repeat_interleave(64, -1), rotated.float()], -1)
