"""Attention layers of DeepSeek-V4-Flash with random weights: prefill, then decode.

On a GPU they have the model's sizes, and each decoding step is one CUDA graph. On a CPU they are
small. The results are checked against a plain FP32 layer, which has no caches and no FP8.
"""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm

import attentile
from attentile import indexer, v4
from attentile._library import selected_device

WIDTH, ROPE, INDEX = 512, 64, 128
GROUP_HEADS = 8
PAGE_ENTRIES = 64
EPS = 1e-6
# Beside its window, a layer sees no compressed entries, its indexer's choice, or all of them.
WINDOW_ONLY, SPARSE, HEAVY = RATIOS = (0, 4, 128)

CHECKED_PROMPT_TOKENS = 16
# The caches and the indexer's queries are FP8, which rounds a number by about 3%.
LEAST_RECALL = 0.95
MOST_ERROR = 0.08


@dataclass(frozen=True)
class Sizes:
    hidden: int
    rank: int  # of the query, and of each group of heads' output
    heads: int
    index_heads: int
    window: int
    topk: int
    prompts: tuple[int, ...]


REAL = Sizes(4096, 1024, 64, index_heads=64, window=128, topk=512, prompts=(8192, 3000, 5631, 100))
SMALL = Sizes(128, 32, 8, index_heads=32, window=16, topk=24, prompts=(127, 3))

# The outputs [B, S, hidden], and the compressed entries [B, S, topk or 0] that each token selected.
Result = tuple[Tensor, Tensor]


def matrix(*shape: int) -> Tensor:
    return torch.randn(shape).div(math.sqrt(shape[-1])).bfloat16()


def gains(size: int) -> Tensor:
    return 1 + 0.1 * torch.randn(size)


class CompressorWeights:
    def __init__(self, hidden: int, ratio: int, width: int) -> None:
        # At ratio 4 a token has two halves, for the next entry and for its own.
        token_width = 2 * width if ratio == SPARSE else width
        self.content_and_gate = matrix(2 * token_width, hidden)
        self.position_bias = torch.randn(ratio, token_width)
        self.gains = gains(width)


class Weights:
    def __init__(self, sizes: Sizes, ratio: int, positions: int) -> None:
        self.sizes, self.ratio = sizes, ratio
        groups = sizes.heads // GROUP_HEADS
        # The compressed query, the window's entry, and the indexer's weights.
        self.input_widths = [sizes.rank, WIDTH, sizes.index_heads if ratio == SPARSE else 0]
        self.input = matrix(sum(self.input_widths), sizes.hidden)
        self.query_gains, self.entry_gains = gains(sizes.rank).bfloat16(), gains(WIDTH)
        self.query = matrix(sizes.heads * WIDTH, sizes.rank)
        self.sinks = 2 * torch.randn(sizes.heads)
        self.group_outputs = matrix(groups, sizes.rank, GROUP_HEADS * WIDTH)
        self.output = matrix(sizes.hidden, groups * sizes.rank)
        self.rotary_table = rotary_table(positions, is_stretched=ratio != WINDOW_ONLY)
        if ratio != WINDOW_ONLY:
            self.compressor = CompressorWeights(sizes.hidden, ratio, WIDTH)
        if ratio == SPARSE:
            self.index_compressor = CompressorWeights(sizes.hidden, ratio, INDEX)
            self.index_query = matrix(sizes.index_heads * INDEX, sizes.rank)


def rotary_table(positions: int, *, is_stretched: bool) -> Tensor:
    """YaRN slows the pairs that turn less than once in 65536 tokens by 16, and blends up to 32."""
    pairs = torch.arange(ROPE // 2, dtype=torch.float64)
    base = 16e4 if is_stretched else 1e4
    speeds = base ** (-pairs / 32)
    if is_stretched:
        low, high = (32 * math.log(65536 / (2 * math.pi * turns), base) for turns in (32, 1))
        blend = ((pairs - math.floor(low)) / (math.ceil(high) - math.floor(low))).clamp(0, 1)
        speeds *= 1 - blend + blend / 16
    angles = torch.arange(positions)[:, None] * speeds
    return torch.cat([angles.cos(), angles.sin()], -1).float()


class PagedCache:
    """Room for `entries` of each sequence, in shuffled pages."""

    def __init__(self, batch: int, entries: int, entry_bytes: int) -> None:
        pages = batch * (entries // PAGE_ENTRIES + 1)
        self.pages = torch.empty(pages, PAGE_ENTRIES, entry_bytes, dtype=torch.uint8)
        self.table = torch.randperm(pages, dtype=torch.int32).view(batch, -1)


class Compressor(PagedCache):
    def __init__(self, weights: CompressorWeights, batch: int, room: int, entry_bytes: int) -> None:
        ratio, token_width = weights.position_bias.shape
        super().__init__(batch, room // ratio, entry_bytes)
        self.weights = weights
        # One token more than an entry pools lets a step be taken back.
        kept_tokens = (8 if ratio == SPARSE else ratio) + 1
        self.state = torch.empty(batch, kept_tokens, 2, token_width, dtype=torch.bfloat16)

    def append(self, x: Tensor, sequences: slice, past: Tensor, table: Tensor) -> None:
        w = self.weights
        v4.compress(
            *linear(x, w.content_and_gate).chunk(2, -1), position_bias=w.position_bias,
            rotary_table=table, norm_weight=w.gains, cache=self.pages,
            page_table=self.table[sequences], state=self.state[sequences], past_seqlens=past,
        )  # fmt: skip


class Layer:
    """The layer on attentile. A server would also reuse the pages that the window has left."""

    def __init__(self, weights: Weights, batch: int, room: int) -> None:
        self.weights = weights
        self.lengths = torch.zeros(batch, dtype=torch.int32)
        self.window = PagedCache(batch, room, 584)
        if weights.ratio != WINDOW_ONLY:
            self.compressed = Compressor(weights.compressor, batch, room, 584)
        if weights.ratio == SPARSE:
            self.index_keys = Compressor(weights.index_compressor, batch, room, 132)

    def __call__(self, x: Tensor, sequences: slice = slice(None)) -> Result:
        """Takes the next tokens [B, S, hidden] of these sequences, and advances their lengths."""
        w, tokens = self.weights, x.shape[:2]
        lengths, page_table = self.lengths[sequences], self.window.table[sequences]
        positions = lengths[:, None] + torch.arange(tokens[1])
        pages = page_table.gather(-1, positions // PAGE_ENTRIES)
        slots = (pages * PAGE_ENTRIES + positions % PAGE_ENTRIES).flatten()
        rope: dict[str, Any] = {"positions": positions.flatten(), "rotary_table": w.rotary_table}

        low_rank, entry, index_weights = linear(x.flatten(0, 1), w.input).split(w.input_widths, -1)
        v4.write_cache(self.window.pages, entry, slots=slots, norm_weight=w.entry_gains, **rope)
        low_rank = rms_norm(low_rank, [w.sizes.rank], w.query_gains, EPS)
        q = linear(low_rank, w.query).unflatten(1, (-1, WIDTH))

        compressed: dict[str, Any] = {}
        if w.ratio != WINDOW_ONLY:
            self.compressed.append(x, sequences, lengths, w.rotary_table)
            compressed = {
                "compressed": self.compressed.pages,
                "compressed_page_table": self.compressed.table[sequences],
                "ratio": w.ratio,
            }
        if w.ratio == SPARSE:
            self.index_keys.append(x, sequences, lengths, w.rotary_table)
            index_q = linear(low_rank, w.index_query).unflatten(1, (-1, INDEX))
            _, index_q, index_weights = v4.prepare_query(
                q, index_q=index_q, index_weights=index_weights, out=q, **rope
            )
            chosen = compressed["indices"] = indexer.select(
                index_q.unflatten(0, tokens), self.index_keys.pages,
                index_weights.unflatten(0, tokens), w.sizes.topk,
                page_table=self.index_keys.table[sequences], ends=(positions + 1) // SPARSE,
            )  # fmt: skip
        else:
            v4.prepare_query(q, out=q, **rope)
            chosen = lengths.new_empty(*tokens, 0)

        lengths += tokens[1]
        out = v4.attention(
            q.unflatten(0, tokens), self.window.pages, window=w.sizes.window, sinks=w.sinks,
            rotary_table=w.rotary_table, page_table=page_table, seqlens_k=lengths, **compressed,
        )  # fmt: skip
        groups = out.view(*tokens, -1, GROUP_HEADS * WIDTH)
        mixed = torch.einsum("bsgc,grc->bsgr", groups, w.group_outputs)
        return linear(mixed.flatten(2), w.output), chosen


def decoding_step(layer: Layer) -> Callable[[Tensor], Result]:
    """A function of each sequence's next token. On a GPU it replays one graph."""
    token = torch.zeros(len(layer.lengths), 1, layer.weights.sizes.hidden, dtype=torch.bfloat16)
    # Libraries set themselves up in a first call. The first real step overwrites what it stored.
    layer(token)
    layer.lengths -= 1
    if not token.is_cuda:
        return layer
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, chosen = layer(token)

    def replay(x: Tensor) -> Result:
        token.copy_(x)
        graph.replay()
        return out.clone(), chosen.clone()

    return replay


def rotate(x: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    """Turns the last 64 channels of [tokens, heads, D], in pairs of neighbours."""
    cos, sin = angles[:, None].chunk(2, -1)
    pairs = torch.complex(x[..., -ROPE::2], x[..., 1 - ROPE :: 2])
    turned = torch.view_as_real(pairs * torch.complex(cos, direction * sin))
    return torch.cat([x[..., :-ROPE], turned.flatten(-2)], -1)


def plain_entries(w: CompressorWeights, x: Tensor, table: Tensor) -> Tensor:
    """One for each whole group of tokens."""
    ratio, width = len(w.position_bias), len(w.gains)
    groups = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
    content, gate = linear(groups, w.content_and_gate.float()).chunk(2, -1)
    gate = gate + w.position_bias
    if ratio == SPARSE:

        def overlap(x: Tensor, absent: float) -> Tensor:
            earlier = pad(x[..., :width], (0, 0, 0, 0, 1, 0), value=absent)[:-1]
            return torch.cat([earlier, x[..., width:]], 1)

        content, gate = overlap(content, 0), overlap(gate, -torch.inf)
    entries = rms_norm((gate.softmax(1) * content).sum(1), [width], w.gains, EPS)
    return rotate(entries[:, None], table[::ratio][: len(entries)])[:, 0]


def plain_layer(w: Weights, x: Tensor, rows: Tensor, chosen: Tensor) -> tuple[Tensor, float]:
    """For these rows of one sequence [N, hidden], the outputs and the recall of `chosen`.

    Near ties flip a selection, so attention is over `chosen`, and not over the layer's own.
    """
    x, angles, recall = x.float(), w.rotary_table[rows], 1.0
    low_rank, keys, index_weights = linear(x, w.input.float()).split(w.input_widths, -1)
    low_rank = rms_norm(low_rank[rows], [w.sizes.rank], w.query_gains.float(), EPS)
    q = linear(low_rank, w.query.float()).unflatten(1, (-1, WIDTH))
    q = rotate(rms_norm(q, [WIDTH], eps=EPS), angles)
    keys = rms_norm(keys, [WIDTH], w.entry_gains, EPS)
    keys = rotate(keys[:, None], w.rotary_table[: len(x)])[:, 0]
    distances = rows[:, None] - torch.arange(len(x))
    visible = (distances >= 0) & (distances < w.sizes.window)

    if w.ratio != WINDOW_ONLY:
        entries = plain_entries(w.compressor, x, w.rotary_table)
        seen = torch.arange(len(entries)) < (rows[:, None] + 1) // w.ratio
        if w.ratio == SPARSE and seen.any():
            index_q = linear(low_rank, w.index_query.float()).unflatten(1, (-1, INDEX))
            dots = rotate(index_q, angles) @ plain_entries(w.index_compressor, x, w.rotary_table).T
            ranks = torch.einsum("tg,tgn->tn", index_weights[rows], dots.relu())
            best = ranks.masked_fill(~seen, -torch.inf).topk(min(w.sizes.topk, len(entries)))
            selected = torch.zeros_like(seen).scatter(1, best.indices, True) & seen
            seen &= (chosen[..., None] == torch.arange(len(entries))).any(1)
            recall = float((seen & selected).sum() / selected.sum())
        keys, visible = torch.cat([keys, entries]), torch.cat([visible, seen], 1)

    logits = (q @ keys.T / math.sqrt(WIDTH)).masked_fill(~visible[:, None], -torch.inf)
    weights = torch.cat([logits, w.sinks.expand(len(rows), -1)[..., None]], -1).softmax(-1)
    groups = rotate(weights[..., :-1] @ keys, angles, -1).view(len(rows), -1, GROUP_HEADS * WIDTH)
    mixed = torch.einsum("tgc,grc->tgr", groups, w.group_outputs.float())
    return linear(mixed.flatten(1), w.output.float()), recall


def run_and_check(sizes: Sizes, ratio: int, steps: int) -> list[bool]:
    """Whether each sequence's prefill, and its decoding, were right."""
    batch, room = len(sizes.prompts), max(sizes.prompts) + steps
    weights = Weights(sizes, ratio, room)
    layer = Layer(weights, batch, room)
    prompts = [torch.randn(n, sizes.hidden).bfloat16() for n in sizes.prompts]
    answers = torch.randn(batch, steps, sizes.hidden).bfloat16()

    prefilled = [layer(prompt[None], slice(b, b + 1)) for b, prompt in enumerate(prompts)]
    step = decoding_step(layer)
    decoded = [step(x) for x in answers.split(1, dim=1)]
    attentile.check_errors()

    verdicts = []
    for b, prompt in enumerate(prompts):
        x = torch.cat([prompt, answers[b]])
        out, chosen = (
            torch.cat([prefilled[b][part][0], *(result[part][b] for result in decoded)])
            for part in range(2)
        )
        sampled = (
            torch.arange(CHECKED_PROMPT_TOKENS) * (len(prompt) - 1) // (CHECKED_PROMPT_TOKENS - 1)
        )
        for phase, rows in (("prefill", sampled), ("decode", torch.arange(len(prompt), len(x)))):
            expected, recall = plain_layer(weights, x, rows, chosen[rows])
            error = float(((out[rows] - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
            verdicts.append(recall >= LEAST_RECALL and error <= MOST_ERROR)
            selection = f", recall {recall:.3f}" if ratio == SPARSE else ""
            print(
                f"ratio {ratio:3}, {len(prompt):5} tokens, {phase:7}: error {error:.3f}{selection}"
                f" [{'right' if verdicts[-1] else 'wrong'}]"
            )
    return verdicts


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratio", type=int, choices=RATIOS, help="only this kind of layer")
    parser.add_argument("--steps", type=int, default=8, help="tokens to decode (default: 8)")
    parser.add_argument("--small", action="store_true", help="use the small sizes on a GPU too")
    arguments = parser.parse_args()
    if (steps := arguments.steps) < 1:
        parser.error(f"--steps got {steps}; it takes 1 or more")
    device = selected_device()
    sizes = REAL if device.type == "cuda" and not arguments.small else SMALL
    print(f"{sizes} on {device}")

    verdicts = []
    for ratio in RATIOS if arguments.ratio is None else [arguments.ratio]:
        torch.manual_seed(0)
        with device:  # Every tensor is made there.
            verdicts += run_and_check(sizes, ratio, steps)
    if wrong := verdicts.count(False):
        sys.exit(f"{wrong} of {len(verdicts)} results differ from the plain layer's")


if __name__ == "__main__":
    main()
