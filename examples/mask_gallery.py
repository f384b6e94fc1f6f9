"""Draws the masks of docs/masks.md: python examples/mask_gallery.py [directory]"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from attentile import masks

PIXELS = 256


def documents() -> Tensor:
    """Packed causal documents."""
    return masks.documents([300, 150, 400, 174])


def prefixes() -> Tensor:
    """Documents, each with a prefix that all of it sees."""
    return masks.documents([400, 624], prefixes=[150, 300])


def spans() -> Tensor:
    """Images in causal text."""
    return masks.causal_with_spans(1024, [(100, 356), (600, 856)])


def global_and_window() -> Tensor:
    """Global tokens and a sliding window."""
    return masks.global_and_window(1024, 48, 128, causal=False)


def shared_prompt() -> Tensor:
    """Three continuations of one prompt."""
    return masks.shared_prompt(400, [200, 250, 174])


def frames() -> masks.BlockMask:
    """Video frames that see their neighbors and the first frame."""
    frame = torch.arange(32) // 4
    grid = ((frame[:, None] - frame).abs() <= 1) | (frame == 0)
    return masks.BlockMask.from_grid(grid)


def neighborhood() -> masks.BlockMask:
    """A 7 × 7 neighborhood in a 16 × 16 image."""

    def near(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        rows, columns = q // 16 - k // 16, q % 16 - k % 16
        return (rows.abs() <= 3) & (columns.abs() <= 3)

    return masks.BlockMask.from_function(near, queries=256, keys=256)


def flex() -> masks.BlockMask:
    """A dilated causal mask from FlexAttention."""

    def dilated(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & ((q - k) // 32 % 4 == 0)

    flex = create_block_mask(dilated, None, None, 1024, 1024, "cpu")
    return masks.BlockMask.from_flex(flex)


def draw_all(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for build in (
        documents,
        prefixes,
        spans,
        global_and_window,
        shared_prompt,
        frames,
        neighborhood,
        flex,
    ):
        path = directory / f"{build.__name__}.png"
        masks.draw(build(), path, size=PIXELS)
        print(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[1] / "docs" / "images" / "masks"
    parser.add_argument("directory", nargs="?", type=Path, default=default)
    draw_all(parser.parse_args().directory)
