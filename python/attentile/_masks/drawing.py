"""Pictures of masks. They count keys between pixel edges, so the matrix is never written out."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from attentile import _arguments
from attentile._masks import bits, checks
from attentile._masks.block_mask import BlockMask, known_codes, words_by_code

_HIDDEN_COLOR = (235, 238, 242)
_VISIBLE_COLOR = (23, 74, 148)
_DARKEST = 255
_MAX_SIZE = 8192
_CHUNK_ENTRIES = 2**21


def draw(
    mask: BlockMask | Tensor,
    path: str | os.PathLike[str],
    *,
    keys: int | None = None,
    batch: int = 0,
    head: int = 0,
    size: int = 512,
) -> None:
    """Writes a PNG with queries down and keys across. A pixel is as dark as its share is visible.

    Args:
        mask: A BlockMask, or a `key_ranges` tensor.
        path: The file to write.
        keys: The length of `k`, for `key_ranges`. The default is the number of queries.
        batch: The sequence to draw.
        head: The head to draw.
        size: The pixels of the longer side.
    """
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("drawing a mask needs Pillow: pip install 'attentile[plot]'") from error

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path has type {type(path).__name__}; it must be a str or a Path")
    checks.count("size", size, 1, _MAX_SIZE)
    if isinstance(mask, BlockMask):
        if keys not in (None, mask.keys):
            raise ValueError(f"keys is {keys}; it must be None or the BlockMask's, {mask.keys}")
        queries, keys = mask.queries, mask.keys
        codes = _one_head(known_codes(mask), batch, head)
    else:
        ranges = _one_head(_checked_ranges(mask), batch, head)
        queries = len(ranges)
        keys = queries if keys is None else checks.count("keys", keys)
    if queries == 0 or keys == 0:
        raise ValueError(f"mask has {queries} queries and {keys} keys; a picture needs one of each")

    height, width = (max(round(size * n / max(queries, keys)), 1) for n in (queries, keys))
    row_edges, edges = _edges(queries, height), _edges(keys, width)
    if isinstance(mask, BlockMask):
        counts = _counts_in_blocks(codes, words_by_code(mask).cpu(), queries, edges)
    else:
        counts = _counts_in_ranges(ranges, edges)
    shades = (_shares(counts, row_edges, edges) * _DARKEST).round().to(torch.uint8)

    picture = Image.frombytes("P", (shades.shape[1], len(shades)), bytes(shades.flatten().tolist()))
    picture.putpalette(
        [
            round(hidden + (visible - hidden) * shade / _DARKEST)
            for shade in range(_DARKEST + 1)
            for hidden, visible in zip(_HIDDEN_COLOR, _VISIBLE_COLOR, strict=True)
        ]
    )
    picture.resize((width, height), Image.Resampling.NEAREST).save(path, "PNG", optimize=True)


def _checked_ranges(mask: object) -> Tensor:
    """[B or 1, H or 1, Sq, R, 2]."""
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"mask has type {type(mask).__name__}; it must be an attentile.masks.BlockMask or a "
            "torch.Tensor of key ranges"
        )
    if _arguments.tensor("mask", mask, mask).dtype not in (torch.int32, torch.int64):
        raise ValueError(f"mask has dtype {mask.dtype}; key ranges must be int32 or int64")
    if not 3 <= mask.dim() <= 5 or mask.shape[-1] != 2 or mask.shape[-2] == 0:
        raise ValueError(
            f"mask has shape {list(mask.shape)}; key ranges must be [Sq, R, 2], [B, Sq, R, 2] or "
            "[B, H, Sq, R, 2]"
        )
    return mask[:, None] if mask.dim() == 4 else mask[(None,) * (5 - mask.dim())]


def _one_head(x: Tensor, batch: int, head: int) -> Tensor:
    for name, index in (("batch", batch), ("head", head)):
        checks.count(name, index)
        x = x[0 if len(x) == 1 else checks.count(name, index, most=len(x) - 1)]
    return x.cpu()


def _edges(length: int, pixels: int) -> Tensor:
    cells = min(length, pixels)
    return torch.arange(cells + 1, device="cpu") * length // cells


def _shares(counts: Iterator[Tensor], row_edges: Tensor, edges: Tensor) -> Tensor:
    """`counts` gives, for runs of queries in order, how many keys each sees before each edge."""
    heights, widths = row_edges.diff(), edges.diff()
    pixel_rows = torch.repeat_interleave(heights)
    totals = edges.new_zeros(len(heights), len(edges))
    first = 0
    for run in counts:
        totals.index_add_(0, pixel_rows[first : first + len(run)], run)
        first += len(run)
    return totals.diff().double() / (heights[:, None] * widths)


def _counts_in_ranges(ranges: Tensor, edges: Tensor) -> Iterator[Tensor]:
    for run in ranges.split(max(_CHUNK_ENTRIES // (ranges.shape[1] * len(edges)), 1)):
        starts, ends = run.long().clamp(0, int(edges[-1])).unbind(-1)
        starts, order = starts.sort()
        ends = ends.gather(1, order).maximum(starts).cummax(1).values
        # Each range now starts where the earlier ones end, so that no key counts twice.
        starts[:, 1:] = starts[:, 1:].maximum(ends[:, :-1])
        yield (edges.minimum(ends[..., None]) - starts[..., None]).clamp_(min=0).sum(1)


def _counts_in_blocks(
    codes: Tensor, words: Tensor, queries: int, edges: Tensor
) -> Iterator[Tensor]:
    size = words.shape[1]
    edge_block = (edges // size).clamp(max=codes.shape[1] - 1)
    edge_place = edges - edge_block * size
    for index, row in enumerate(codes):
        distinct, kinds = row.unique(return_inverse=True)
        visible = bits.unpack(words[distinct, : queries - index * size])
        # [kind of block, place in it, query]
        before = torch.nn.functional.pad(visible.cumsum(-1, dtype=torch.int16), (1, 0)).mT
        whole = before[:, size][kinds]
        earlier = whole.cumsum(0)[edge_block] - whole[edge_block]
        yield (earlier + before[kinds[edge_block], edge_place]).T
