"""Building and drawing masks, against dense masks that are written another way."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from attentile import masks
from attentile.masks import BlockMask
from harness import DEVICE, assert_same, coin, compiled, gpu_only

ROOT = Path(__file__).parents[2]
every_block_size = pytest.mark.parametrize("size", [64, 128])


def by_rule(queries, keys, sees):
    rows = [[bool(sees(q, k)) for k in range(keys)] for q in range(queries)]
    return torch.tensor(rows, dtype=torch.bool, device=DEVICE).view(queries, keys)


def from_ranges(ranges, keys):
    key = torch.arange(keys, device=ranges.device)
    return ((ranges[..., :1] <= key) & (key < ranges[..., 1:])).any(-2)


def assert_ranges(ranges, tokens, sees):
    assert ranges.dtype == torch.int32 and ranges.shape[::2] == (tokens, 2)
    assert_same(from_ranges(ranges, tokens), by_rule(tokens, tokens, sees))


def enlarged(grid, height, width):
    return grid.repeat_interleave(height, -2).repeat_interleave(width, -1)


def of_matrix(dense, **options):
    batch, heads, queries, keys = dense.shape
    sizes = {"batch": batch, "heads": heads, "queries": queries, "keys": keys}
    return BlockMask.from_function(
        lambda b, h, q, k: dense[b, h, q, k], device=DEVICE, **sizes, **options
    )


def causal(b, h, q, k):
    return q >= k


@pytest.mark.parametrize("lengths", [[], [0], [5, 0, 1, 9]], ids=str)
def test_documents(lengths):
    owner = [index for index, length in enumerate(lengths) for _ in range(length)]
    place = [place for length in lengths for place in range(length)]
    prefixes = [(length + 1) // 2 for length in lengths]
    for options, sees in (
        ({}, lambda q, k: k <= q),
        ({"causal": False}, lambda q, k: True),
        ({"prefixes": prefixes}, lambda q, k: k <= q or place[k] < prefixes[owner[k]]),
    ):
        for given in (lengths, torch.tensor(lengths, dtype=torch.int32)):
            ranges = masks.documents(given, device=DEVICE, **options)
            assert_ranges(ranges, len(owner), lambda q, k, f=sees: owner[q] == owner[k] and f(q, k))


@pytest.mark.parametrize("spans", [[], [(0, 20)], [(8, 15), (2, 10), (3, 5), (17, 17)]], ids=str)
def test_causal_with_spans(spans):
    def sees(q, k):
        return k <= q or any(q in range(*span) and k in range(*span) for span in spans)

    assert_ranges(masks.causal_with_spans(20, spans, device=DEVICE), 20, sees)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("first", "window"), [(0, 0), (3, 2), (20, 1), (2, 2**31 - 1)])
def test_global_and_window(first, window, is_causal):
    def sees(q, k):
        return (min(q, k) < first or abs(q - k) <= window) and (k <= q or not is_causal)

    ranges = masks.global_and_window(20, first, window, causal=is_causal, device=DEVICE)
    assert_ranges(ranges, 20, sees)


@pytest.mark.parametrize(("prompt", "lengths"), [(4, [3, 0, 5]), (0, [2, 2]), (3, [])], ids=str)
def test_shared_prompt(prompt, lengths):
    owner = [None] * prompt + [index for index, n in enumerate(lengths) for _ in range(n)]
    ranges = masks.shared_prompt(prompt, lengths, device=DEVICE)
    assert_ranges(ranges, len(owner), lambda q, k: k <= q and owner[k] in (None, owner[q]))


@every_block_size
@pytest.mark.parametrize("leading", [(), (3,), (2, 3)], ids=str)
def test_from_grid(leading, size):
    grid = coin(*leading, 3, 2).mT
    dense = enlarged(grid, size, size).view(*(1, 1, *leading)[-2:], 2 * size, 3 * size)
    assert_same(BlockMask.from_grid(grid, block_size=size).to_dense(), dense)
    cut = BlockMask.from_grid(grid, block_size=size, queries=size + 1, keys=3 * size - 1)
    assert_same(cut.to_dense(), dense[..., : size + 1, :-1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_from_grid_compiles(dynamic, fresh_compiler):
    build = compiled(lambda x, n: BlockMask.from_grid(x, block_size=64, keys=n), dynamic=dynamic)
    for columns, keys in ((3, 150), (4, 256)):
        grid = coin(2, columns)
        assert_same(build(grid, keys).to_dense()[0, 0], enlarged(grid, 64, 64)[:, :keys])


@gpu_only
def test_from_grid_in_a_cuda_graph():
    grid, graph = coin(3, 4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = BlockMask.from_grid(grid)
    grid.logical_not_()
    graph.replay()
    assert_same(mask.to_dense()[0, 0], enlarged(grid, 128, 128))


@every_block_size
def test_from_function_stays_in_range(size):
    """An index out of range would fail in the matrix."""
    dense = coin(2, 3, 150, 257)
    dense[0, 1], dense[1, 0, :128] = True, False
    mask = of_matrix(dense, block_size=size)
    assert_same(mask.to_dense(), dense)
    assert (mask.blocks[0, 1] == 1).all() and not mask.blocks[1, 0, 0].any()


def test_bits_lie_as_documented():
    dense = torch.zeros(1, 1, 64, 128, dtype=torch.bool, device=DEVICE)
    dense[0, 0, 5, 64 + 33] = dense[0, 0, 6, 64 + 31] = True
    mask = of_matrix(dense, block_size=64)
    words = torch.zeros(1, 64, 2, dtype=torch.int32, device=DEVICE)
    words[0, 5, 1], words[0, 6, 0] = 2, -(2**31)
    assert_same((mask.blocks, mask.patterns), (words.new_tensor([[[[0, 2]]]]), words))


def test_chunks_share_their_patterns(monkeypatch):
    for name in ("_CPU_CHUNK_ENTRIES", "_GPU_CHUNK_ENTRIES"):
        monkeypatch.setattr(f"attentile._masks.evaluation.{name}", 3 * 64 * 64)
    band = flex.and_masks(causal, lambda b, h, q, k: q - k < 128)
    mask = BlockMask.from_function(band, queries=320, keys=320, block_size=64, device=DEVICE)
    ones = torch.ones(1, 1, 320, 320, dtype=torch.bool, device=DEVICE)
    assert_same(mask.to_dense(), ones.tril().triu(-127))
    expected = "BlockMask(shape=[1, 1, 320, 320], block_size=64, patterns=2, density=48.0%)"
    assert repr(mask) == expected


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0), (1, 1), (130, 70)], ids=str)
def test_function_that_ignores_its_indices(lengths):
    queries, keys = lengths
    mask = BlockMask.from_function(flex.noop_mask, queries=queries, keys=keys, device=DEVICE)
    assert_same(mask.to_dense()[0, 0], by_rule(queries, keys, lambda q, k: True))


def test_unknown_codes_hide():
    blocks = torch.tensor([[[[-1, 1, 2, 3]]]], dtype=torch.int32, device=DEVICE)
    mask = BlockMask(blocks, blocks.new_full((1, 64, 2), -1), 2, 256)
    assert_same(mask.to_dense()[0, 0], by_rule(2, 256, lambda q, k: 64 <= k < 192))


def test_to_moves_both_tensors():
    mask = of_matrix(coin(1, 1, 9, 7)).to("meta")
    assert mask.blocks.is_meta and mask.patterns.is_meta and (mask.queries, mask.keys) == (9, 7)


@pytest.mark.parametrize("size", [64, 128, 256, (128, 64), (192, 128)], ids=str)
def test_from_flex(size):
    def function(b, h, q, k):
        return q + 100 * b >= k + 30 * h

    theirs = flex.create_block_mask(function, 2, 2, 300, 410, DEVICE, BLOCK_SIZE=size)
    expected = flex.create_mask(function, 2, 2, 300, 410, DEVICE)
    assert_same(BlockMask.from_flex(theirs).to_dense(), expected)


@pytest.mark.parametrize("has_full", [False, True])
@pytest.mark.parametrize("has_function", [False, True])
def test_from_flex_follows_the_lists(has_full, has_function):
    lists = [[1, 1], [[2, 0, 0], [0, 1, 1]], [1, 0], [[1, 0, 0], [2, 2, 2]]]
    lists = [torch.tensor([[x]], dtype=torch.int32, device=DEVICE) for x in lists]
    # It has no entry for the keys of the full block, so asking about them would fail.
    column = torch.tensor([0, 99, 1], device=DEVICE)
    table = coin(2, 128, 2, 64)
    function = (lambda b, h, q, k: table[h, q, column[k // 64], k % 64]) if has_function else None
    theirs = flex.BlockMask.from_kv_blocks(
        *lists[: 4 if has_full else 2], BLOCK_SIZE=64, mask_mod=function
    )
    expected = torch.zeros(1, 2, 128, 192, dtype=torch.bool, device=DEVICE)
    expected[0, :, :64, 64:128] = has_full
    expected[0, :, :64, 128:] = table[:, :64, 1] if has_function else True
    expected[0, :, 64:, :64] = table[:, 64:, 0] if has_function else True
    assert_same(BlockMask.from_flex(theirs, heads=2).to_dense(), expected)


def shades(path):
    with pytest.importorskip("PIL.Image").open(path) as picture:
        return torch.tensor(list(picture.tobytes())).view(picture.height, picture.width)


@pytest.fixture
def png(tmp_path):
    pytest.importorskip("PIL")
    return tmp_path / "mask.png"


@pytest.mark.parametrize("pixels", [20, 100, 300, 600])
def test_pixels_are_the_share_visible(pixels, png):
    ranges = torch.randint(-40, 340, (2, 2, 150, 4, 2), device=DEVICE)
    dense = from_ranges(ranges, 300)
    cell = 600 // pixels
    sums = enlarged(dense[1, 0].cpu(), 2, 2).view(-1, cell, pixels, cell).sum((1, 3))
    expected = (sums.double() / cell**2 * 255).round().long()
    for mask in (ranges, ranges[:, 0], ranges[1, 0], of_matrix(dense, block_size=64)):
        masks.draw(mask, png, keys=300, batch=1, size=pixels)
        assert_same(shades(png), expected)


def test_drawing_a_mask_too_large_to_write_out(png):
    half = 2**16
    expected = torch.block_diag(*[torch.full((8, 8), 255)] * 2)
    masks.draw(masks.documents([half, half], causal=False, device=DEVICE), png, size=16)
    assert_same(shades(png), expected)
    BlockMask.from_grid(enlarged(expected > 0, 64, 64).to(DEVICE)).draw(png, size=16)
    assert_same(shades(png), expected)


def test_drawing_without_pillow(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r"attentile\[plot\]"):
        masks.draw(masks.documents([4]), tmp_path / "mask.png")


def test_gallery_lines_give_their_pictures(png):
    gallery = (ROOT / "docs/masks.md").read_text().split("## Gallery")[1].split("\n## ")[0]
    imports, *snippets = re.findall(r"```python\n(.*?)```", gallery, re.DOTALL)
    pictures = [ROOT / "docs" / name for name in re.findall(r'<img src="(.*?)"', gallery)]
    example = runpy.run_path(str(ROOT / "examples/mask_gallery.py"))
    drawn = png.parent / "gallery"
    example["draw_all"](drawn)
    assert {path.name for path in drawn.iterdir()} == {path.name for path in pictures}
    for picture, snippet in zip(pictures, snippets, strict=True):
        names = {}
        exec(imports + snippet, names)
        masks.draw(names["mask"], png, size=example["PIXELS"])
        assert_same([shades(png), shades(drawn / picture.name)], [shades(picture)] * 2)


GRID = torch.ones(2, 2, dtype=torch.bool)
RANGES = torch.zeros(2, 4, 1, 2, dtype=torch.int32)


def with_function(function=causal, **options):
    return BlockMask.from_function(function, **{"queries": 4, "keys": 4} | options)


def with_flex(size=128, **options):
    theirs = flex.create_block_mask(causal, 2, None, 4, 4, "cpu", BLOCK_SIZE=size)
    return BlockMask.from_flex(theirs, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BlockMask.from_grid([[True]]), TypeError, "grid has type list"),
        (lambda: BlockMask.from_grid(GRID.int()), ValueError, "grid has dtype"),
        (lambda: BlockMask.from_grid(GRID[0]), ValueError, "grid has shape"),
        (lambda: BlockMask.from_grid(GRID, block_size=32), ValueError, "block_size is 32"),
        (lambda: BlockMask.from_grid(GRID, keys=128), ValueError, "keys is 128.*129 to 256"),
        (lambda: BlockMask.from_grid(GRID, queries=200.0), TypeError, "queries has type"),
        (lambda: BlockMask.from_grid(GRID).to(torch.half), TypeError, "device has type"),
        (lambda: with_function(GRID), TypeError, "function has type"),
        (lambda: with_function(lambda b, h, q, k: True), TypeError, "returned bool"),
        (lambda: with_function(lambda b, h, q, k: q - k), ValueError, "returned a torch.int64"),
        (lambda: with_function(heads=0), ValueError, "heads is 0"),
        (lambda: with_function(keys=-1), ValueError, "keys is -1"),
        (lambda: BlockMask.from_flex(GRID), TypeError, "mask has type"),
        (lambda: with_flex(32), ValueError, "BLOCK_SIZE"),
        (lambda: with_flex(batch=3), ValueError, "batch is 3"),
        (lambda: masks.documents(4), TypeError, "lengths has type"),
        (lambda: masks.documents([4, -1]), ValueError, r"lengths\[1\] is -1"),
        (lambda: masks.documents([2**30] * 2), ValueError, "sum of lengths"),
        (lambda: masks.documents([4], prefixes=[5]), ValueError, r"prefixes\[0\] is 5"),
        (lambda: masks.documents([4], prefixes=[]), ValueError, "prefixes has 0"),
        (lambda: masks.documents([4], prefixes=[1], causal=False), ValueError, "prefixes was"),
        (lambda: masks.causal_with_spans(4, [(2, 5)]), ValueError, r"spans\[0\] is"),
        (lambda: masks.causal_with_spans(4, (1, 2)), TypeError, r"spans\[0\] has type"),
        (lambda: masks.global_and_window(4, 5, 1), ValueError, "global_tokens is 5"),
        (lambda: masks.global_and_window(4, 1, (1, 1)), TypeError, "window has type"),
        (lambda: masks.shared_prompt(-1, [2]), ValueError, "prompt is -1"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": None}, TypeError, "mask has type"),
        ({"mask": GRID}, ValueError, "mask has dtype"),
        ({"mask": GRID.int()}, ValueError, "mask has shape"),
        ({"mask": BlockMask.from_grid(GRID), "keys": 4}, ValueError, "keys is 4"),
        ({"keys": 0}, ValueError, "0 keys"),
        ({"batch": 2}, ValueError, "batch is 2"),
        ({"head": -1}, ValueError, "head is -1"),
        ({"size": 0}, ValueError, "size is 0"),
        ({"path": 3}, TypeError, "path has type"),
    ],
)
def test_bad_input_to_draw_is_named(options, error, message, png):
    with pytest.raises(error, match=message):
        masks.draw(**{"mask": RANGES, "path": png} | options)
