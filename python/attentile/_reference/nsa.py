"""Native Sparse Attention in plain PyTorch, for batched tensors and any sample of queries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Of an importance: its weights' exponents are FP32 sums of 16-bit products.
_IMPORTANCE_ERROR = 2e-4


@dataclass(frozen=True, kw_only=True)
class Sizes:
    length: int = 32
    stride: int = 16
    block_size: int = 64
    count: int = 16
    first_blocks: int = 1
    local_blocks: int = 2
    window: int = 512


def compress(x: Tensor, length: int, stride: int) -> Tensor:
    if x.shape[1] < length:
        return x[:, :0]
    return x.unfold(1, length, stride).mean(-1)


def entry_mask(positions: Tensor, entries: int, length: int, stride: int) -> Tensor:
    """[queries, entries]."""
    last_tokens = torch.arange(entries, device=positions.device) * stride + length - 1
    return last_tokens <= positions[:, None]


def block_mask(
    blocks: Tensor, positions: Tensor | None, keys: int, block_size: int, heads: int
) -> Tensor:
    """[batch, heads, queries, keys]. Without positions it is not causal."""
    key = torch.arange(keys, device=blocks.device)
    starts = torch.arange(-(-keys // block_size), device=blocks.device)
    mask = (blocks[..., None] == starts).any(-2)[..., key // block_size].transpose(1, 2)
    if positions is not None:
        mask = mask & (key <= positions[:, None])
    return mask.repeat_interleave(heads // blocks.shape[2], 1)


def weights(q: Tensor, k: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """[batch, key heads, group, queries, keys]. `mask` has all four axes, or the last two."""
    logits = torch.einsum("bmhgd,bnhd->bhgmn", q.unflatten(2, (k.shape[2], -1)), k)
    logits = logits * (q.shape[-1] ** -0.5 if scale is None else scale)
    mask = mask.unflatten(1, (k.shape[2], -1)) if mask.dim() == 4 else mask
    sees_any = mask.any(-1, keepdim=True)
    return logits.masked_fill(~mask & sees_any, -math.inf).softmax(-1) * sees_any


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    return torch.einsum("bhgmn,bnhd->bmhgd", weights(q, k, mask, scale), v).flatten(2, 3)


def attention(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, *others: Tensor, blocks: Tensor,
    positions: Tensor, sizes: Sizes, scale: float | None = None,
) -> Tensor:  # fmt: skip
    """In the inputs' dtype. `others` are the entries' keys and values, and then the window's."""
    rule = (sizes.length, sizes.stride)
    entries = others[:2] or [compress(x, *rule) for x in (k, v)]
    behind = positions[:, None] - torch.arange(k.shape[1], device=q.device)
    branches = (
        (*entries, entry_mask(positions, entries[0].shape[1], *rule)),
        (k, v, block_mask(blocks, positions, k.shape[1], sizes.block_size, q.shape[2])),
        (*(others[2:] or (k, v)), (behind >= 0) & (behind < sizes.window)),
    )
    outs = [attend(q, keys, values, mask, scale) for keys, values, mask in branches]
    return (torch.stack(outs, -1) * gates[..., None, :]).sum(-1)


def importances(
    q: Tensor, entries: Tensor, positions: Tensor, sizes: Sizes, scale: float | None = None
) -> Tensor:
    """FP64 [batch, queries, key heads, blocks], up to the last position's block."""
    mask = entry_mask(positions, entries.shape[1], sizes.length, sizes.stride)
    summed = weights(q.double(), entries.double(), mask, scale).sum(2).transpose(1, 2)
    first = torch.arange(entries.shape[1], device=q.device)[:, None] * sizes.stride
    block_count = max(int(positions.max()), 0) // sizes.block_size + 1
    begin = torch.arange(block_count, device=q.device) * sizes.block_size
    shared = torch.minimum(first + sizes.length, begin + sizes.block_size) - first.maximum(begin)
    return summed @ shared.clamp(min=0).double() / sizes.stride


def assert_best_blocks(blocks: Tensor, exact: Tensor, positions: Tensor, sizes: Sizes) -> None:
    """Raises AssertionError unless the lists are right. Nearly equal blocks may change places."""
    index = torch.arange(exact.shape[-1], device=blocks.device)
    own = (positions // sizes.block_size)[:, None, None]
    is_used = torch.arange(sizes.count, device=blocks.device) <= own
    ascends = (blocks.diff() > 0) | ~is_used[..., 1:]
    in_range = torch.where(is_used, (blocks >= 0) & (blocks <= own), blocks == -1)
    if not (ascends.all() and in_range.all()):
        raise AssertionError("a list is not min(count, blocks so far) ascending blocks, then -1")
    is_chosen = (blocks[..., None] == index).any(-2)
    is_forced = (index <= own) & ((index < sizes.first_blocks) | (index > own - sizes.local_blocks))
    if (is_forced & ~is_chosen).any():
        raise AssertionError("a list lacks a forced block")
    worst = exact.masked_fill(~is_chosen | is_forced, math.inf).amin(-1)
    best_other = exact.masked_fill(is_chosen | (index > own), 0).amax(-1)
    if (worst < best_other * (1 - _IMPORTANCE_ERROR) - 1e-30).any():
        raise AssertionError("a list lacks one of the most important blocks")


def assert_like_plain(
    results: Sequence[Tensor],
    compute: Callable[[torch.dtype], Sequence[Tensor]],
    dtype: torch.dtype,
) -> None:
    """Raises AssertionError unless each result is near `compute(torch.float64)`'s.

    The first, an output, may err twice as far as `compute(dtype)`'s, and the rest, its gradients,
    three times; each plus two ulps (for FP32, 1e-5) of its largest element. Where a gradient's
    terms cancel exactly, FP32 leaves 1e-6 of the output's.
    """
    allowance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    exact_results = compute(torch.float64)
    rows = zip(results, exact_results, compute(dtype), strict=True)
    for index, (result, exact, plain) in enumerate(rows):
        if result.shape != exact.shape:
            raise AssertionError(f"result {index} has shape {result.shape}, not {exact.shape}")
        if result.numel() == 0:
            continue
        error, plain_error = ((x.double() - exact).abs().max().item() for x in (result, plain))
        limit = (3 if index else 2) * plain_error + allowance * exact.abs().max().item()
        if not error <= max(limit, 1e-6 * exact_results[0].abs().max().item()):
            raise AssertionError(f"result {index} errs by {error:.3g}, which exceeds {limit:.3g}")


def with_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], d_out: Tensor | None
) -> Callable[[torch.dtype], Sequence[Tensor]]:
    """What `assert_like_plain` takes: the output, and with `d_out` each input's gradient."""

    @torch.enable_grad()
    def compute(dtype: torch.dtype) -> Sequence[Tensor]:
        leaves = [x.detach().to(dtype).requires_grad_(d_out is not None) for x in inputs]
        out = function(*leaves)
        if d_out is None:
            return [out]
        gradients = torch.autograd.grad(out, leaves, d_out.to(dtype), materialize_grads=True)
        return [out.detach(), *gradients]

    return compute
