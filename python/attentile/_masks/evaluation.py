"""Turns a mask function into blocks and patterns."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from attentile._masks import bits, checks
from attentile._masks.block_mask import FIRST_PATTERN, BlockMask, MaskFunction, blocks_in

# A function's intermediate values take up to 8 bytes an entry. A GPU waits for the host once a
# chunk, so its chunks are larger.
_CPU_CHUNK_ENTRIES = 2**21
_GPU_CHUNK_ENTRIES = 2**25


def from_function(
    function: MaskFunction, queries: int, keys: int, batch: int | None, heads: int | None,
    block_size: int, device: checks.Device | None,
) -> BlockMask:  # fmt: skip
    if not callable(function):
        raise TypeError(f"function has type {type(function).__name__}; it must be callable")
    size = checks.block_size(block_size)
    shape = (
        1 if batch is None else checks.count("batch", batch, 1),
        1 if heads is None else checks.count("heads", heads, 1),
        blocks_in(checks.count("queries", queries), size),
        blocks_in(checks.count("keys", keys), size),
    )
    undecided = torch.ones(shape, dtype=torch.bool, device=device)
    return evaluate(function, ~undecided, undecided, queries, keys, size)


def evaluate(
    function: MaskFunction, full: Tensor, undecided: Tensor, queries: int, keys: int, size: int
) -> BlockMask:
    """Shows the `full` blocks, asks `function` about the `undecided` ones, and hides the rest."""
    blocks = full.int().contiguous()
    codes = blocks.view(-1)
    stored = [blocks.new_empty(0, size, size // bits.WORD_BITS)]
    next_code = FIRST_PATTERN
    inside = torch.arange(size, device=blocks.device)
    chunk = (_CPU_CHUNK_ENTRIES if blocks.is_cpu else _GPU_CHUNK_ENTRIES) // size**2
    pending = undecided.flatten().nonzero()[:, 0]

    for first in range(0, len(pending), chunk):
        places = pending[first : first + chunk]
        b, h, row, column = torch.unravel_index(places, blocks.shape)
        q, k = row[:, None] * size + inside, column[:, None] * size + inside
        # Repeating the last query and key changes neither any() nor all() of an edge block.
        visible = _ask(function, b, h, q.clamp(max=queries - 1), k.clamp(max=keys - 1))
        entries = visible.flatten(1).view(torch.uint8)
        least, most = entries.amin(1), entries.amax(1)
        codes[places] = least.int()
        partial = (least != most).nonzero()[:, 0]
        if len(partial):
            in_range = (q[partial, :, None] < queries) & (k[partial, None, :] < keys)
            patterns, numbers = bits.pack(visible[partial] & in_range).unique(
                dim=0, return_inverse=True
            )
            codes[places[partial]] = numbers.int() + next_code
            stored.append(patterns)
            next_code += len(patterns)

    patterns = torch.cat(stored)
    if len(stored) > 2:  # Several chunks may have met the same pattern.
        patterns, numbers = patterns.unique(dim=0, return_inverse=True)
        blocks = torch.cat([inside[:FIRST_PATTERN], numbers + FIRST_PATTERN]).int()[blocks]
    return BlockMask(blocks, patterns.contiguous(), queries, keys)


def _ask(function: MaskFunction, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Boolean [n, size, size] for n blocks, from b and h [n], and q and k [n, size]."""

    def in_block(block: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
        answer = function(b[block], h[block], q[block, i], k[block, j])
        if not isinstance(answer, Tensor):
            raise TypeError(
                f"the mask function returned {type(answer).__name__}; it must return a torch.Tensor"
            )
        if answer.dtype != torch.bool or answer.numel() != 1:
            raise ValueError(
                f"the mask function returned a {answer.dtype} tensor of shape "
                f"{list(answer.shape)}; it must return one torch.bool for a query and a key"
            )
        return answer.reshape(())

    # FlexAttention's own evaluator, so that the same functions are accepted.
    return create_mask(in_block, len(b), 1, q.shape[1], k.shape[1], b.device)[:, 0].contiguous()
