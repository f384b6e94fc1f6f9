"""DeepSeek-V3.2's quantised caches, packed and unpacked in plain PyTorch.

A cache is uint8 [pages, page_size, bytes] or [pages, page_size, 1, bytes], with any page stride.
"""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
SPARSE_TOKEN_BYTES = 656
INDEX_TOKEN_BYTES = 132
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
