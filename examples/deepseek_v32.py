"""One attention layer of DeepSeek-V3.2 with random weights: prefill, then decode.

On a GPU it has the model's sizes, and each decoding step is one CUDA graph. On a CPU it is small.
The result is checked against a plain FP32 layer, which expands every head's keys and values.
"""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, rms_norm

import attentile
from attentile import indexer, mla
from attentile._library import selected_device

LATENT, ROPE, HEAD, INDEX = 512, 64, 128, 128
PAGE_TOKENS = 64
EPS = 1e-6
SCALE = (1 + 0.1 * math.log(40)) ** 2 / math.sqrt(HEAD + ROPE)

CHECKED_PROMPT_TOKENS = 16
# Both caches and the indexer's queries are FP8, which rounds a number by about 3%.
LEAST_RECALL = 0.95
MOST_ERROR = 0.08


@dataclass(frozen=True)
class Sizes:
    hidden: int
    query_rank: int
    heads: int
    index_heads: int
    topk: int
    prompts: tuple[int, ...]


REAL = Sizes(7168, 1536, heads=128, index_heads=64, topk=2048, prompts=(8192, 3000, 5555, 100))
SMALL = Sizes(256, 64, heads=8, index_heads=32, topk=32, prompts=(90, 20))

# The outputs [B, S, hidden], and the slots [B, S, topk] that each token attended to.
Result = tuple[Tensor, Tensor]


class Weights:
    def __init__(self, sizes: Sizes, positions: int, device: torch.device) -> None:
        def matrix(*shape: int) -> Tensor:
            return torch.randn(shape, device=device).div(math.sqrt(shape[-1])).bfloat16()

        def gains(size: int) -> Tensor:
            return 1 + 0.1 * torch.randn(size, device=device)

        self.sizes = sizes
        # The compressed query, the latent, the rotary key, and the indexer's key and weights.
        self.input_widths = [sizes.query_rank, LATENT, ROPE, INDEX, sizes.index_heads]
        self.input = matrix(sum(self.input_widths), sizes.hidden)
        self.query_gains, self.latent_gains = gains(sizes.query_rank).bfloat16(), gains(LATENT)
        self.index_gains, self.index_biases = gains(INDEX), gains(INDEX) - 1
        self.query = matrix(sizes.heads * (HEAD + ROPE), sizes.query_rank)
        self.index_query = matrix(sizes.index_heads * INDEX, sizes.query_rank)
        self.to_keys, self.to_values = matrix(2, sizes.heads, HEAD, LATENT)
        self.output = matrix(sizes.hidden, sizes.heads * HEAD)
        self.rotary_table = yarn_table(positions).to(device)


def yarn_table(positions: int) -> Tensor:
    """YaRN slows the pairs that turn less than once in 4096 tokens by 40, and blends up to 32."""
    pairs = torch.arange(ROPE // 2, dtype=torch.float64)
    low, high = (32 * math.log(4096 / (2 * math.pi * turns), 1e4) for turns in (32, 1))
    blend = ((pairs - math.floor(low)) / (math.ceil(high) - math.floor(low))).clamp(0, 1)
    angles = torch.arange(positions)[:, None] * 1e4 ** (-pairs / 32) * (1 - blend + blend / 40)
    return torch.cat([angles.cos(), angles.sin()], -1).float()


class Layer:
    """The layer on attentile, with its two paged caches."""

    def __init__(self, weights: Weights, pages: int) -> None:
        self.weights = weights
        self.cache, self.index_cache = (
            weights.input.new_empty(pages, PAGE_TOKENS, token_bytes, dtype=torch.uint8)
            for token_bytes in (656, 132)
        )

    def __call__(self, x: Tensor, page_table: Tensor, lengths: Tensor) -> Result:
        """Takes each sequence's next tokens [B, S, hidden], and advances `lengths`."""
        w, tokens = self.weights, x.shape[:2]
        positions = lengths[:, None] + torch.arange(tokens[1], device=x.device)
        slots = slots_of(positions, page_table).flatten()
        lengths += tokens[1]
        rope: dict[str, Any] = {"positions": positions.flatten(), "rotary_table": w.rotary_table}

        projected = linear(x.flatten(0, 1), w.input)
        compressed, latent, k_rope, index_k, index_weights = projected.split(w.input_widths, -1)
        mla.write_cache(self.cache, latent, k_rope, slots=slots, norm_weight=w.latent_gains, **rope)
        indexer.write_cache(
            self.index_cache, index_k, slots=slots, norm_weight=w.index_gains,
            norm_bias=w.index_biases, **rope,
        )  # fmt: skip

        compressed = rms_norm(compressed, [w.sizes.query_rank], w.query_gains, EPS)
        heads = linear(compressed, w.query).unflatten(1, (-1, HEAD + ROPE))
        # The absorbed query is written where attention reads it, so it needs no copy.
        q = x.new_empty(len(heads), w.sizes.heads, LATENT + ROPE)
        torch.bmm(heads[..., :HEAD].transpose(0, 1), w.to_keys, out=q[..., :LATENT].transpose(0, 1))
        _, index_q, index_weights = mla.prepare_query(
            heads[..., HEAD:],
            index_q=linear(compressed, w.index_query).unflatten(1, (-1, INDEX)),
            index_weights=index_weights,
            out=q[..., LATENT:],
            **rope,
        )

        chosen = indexer.select(
            index_q.unflatten(0, tokens), self.index_cache, index_weights.unflatten(0, tokens),
            w.sizes.topk, page_table=page_table, seqlens_k=lengths, slots=True,
        )  # fmt: skip
        out = mla.sparse_attention(q, self.cache, chosen.flatten(0, 1), scale=SCALE)
        values = torch.einsum("thc,hdc->thd", out, w.to_values)
        return linear(values.flatten(1), w.output).unflatten(0, tokens), chosen


def slots_of(positions: Tensor, page_table: Tensor) -> Tensor:
    return page_table.gather(-1, positions // PAGE_TOKENS) * PAGE_TOKENS + positions % PAGE_TOKENS


def decoding_step(layer: Layer, page_table: Tensor, lengths: Tensor) -> Callable[[Tensor], Result]:
    """A function of each sequence's next token. On a GPU it replays one graph."""
    if not lengths.is_cuda:
        return lambda x: layer(x, page_table, lengths)
    token = layer.weights.input.new_zeros(len(lengths), 1, layer.weights.sizes.hidden)
    # Libraries set themselves up in a first call. The first real step overwrites its keys.
    layer(token, page_table, lengths.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, chosen = layer(token, page_table, lengths)

    def replay(x: Tensor) -> Result:
        token.copy_(x)
        graph.replay()
        return out.clone(), chosen.clone()

    return replay


def plain_layer(w: Weights, x: Tensor, rows: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
    """For these rows of one sequence [N, hidden], the outputs and the layer's own selection.

    Near ties flip a selection, so attention is over `attended`. Both are boolean [rows, N].
    """

    def rotate(x: Tensor, angles: Tensor, *, interleaved: bool) -> Tensor:
        """Of [tokens, heads, D]. Queries and keys are reordered alike, which keeps products."""
        cos, sin = angles[:, None].chunk(2, -1)
        a, b = (x[..., :ROPE:2], x[..., 1:ROPE:2]) if interleaved else x[..., :ROPE].chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., ROPE:]], -1)

    key_angles, query_angles = w.rotary_table[: len(x)], w.rotary_table[rows]
    projected = linear(x.float(), w.input.float())
    compressed, latent, k_rope, index_k, index_weights = projected.split(w.input_widths, -1)
    compressed = rms_norm(compressed[rows], [w.sizes.query_rank], w.query_gains.float(), EPS)

    index_q = linear(compressed, w.index_query.float()).unflatten(1, (-1, INDEX))
    index_q = rotate(index_q, query_angles, interleaved=False)
    index_k = layer_norm(index_k, [INDEX], w.index_gains, w.index_biases, EPS)
    index_k = rotate(index_k[:, None], key_angles, interleaved=False)[:, 0]
    ranks = torch.einsum("tg,tgn->tn", index_weights[rows], (index_q @ index_k.T).relu())
    visible = torch.arange(len(x), device=x.device) <= rows[:, None]
    best = ranks.masked_fill(~visible, -torch.inf).topk(min(w.sizes.topk, len(x))).indices
    selected = torch.zeros_like(visible).scatter(1, best, True) & visible

    latent = rms_norm(latent, [LATENT], w.latent_gains, EPS)
    k, v = (torch.einsum("nc,hdc->nhd", latent, up.float()) for up in (w.to_keys, w.to_values))
    k_rope = rotate(k_rope[:, None], key_angles, interleaved=True)[:, 0]
    q = linear(compressed, w.query.float()).unflatten(1, (-1, HEAD + ROPE))
    q_rope = rotate(q[..., HEAD:], query_angles, interleaved=True)
    logits = SCALE * (torch.einsum("thd,nhd->thn", q[..., :HEAD], k) + q_rope @ k_rope.T)
    weights = logits.masked_fill(~(attended & visible)[:, None], -torch.inf).softmax(-1)
    return linear(torch.einsum("thn,nhd->thd", weights, v).flatten(1), w.output.float()), selected


def compare(
    w: Weights, x: Tensor, pages: Tensor, rows: Tensor, out: Tensor, chosen: Tensor
) -> tuple[float, float]:
    """The recall of the selection, and the worst relative error of a row."""
    slots = slots_of(torch.arange(len(x), device=x.device), pages)
    attended = torch.stack([torch.isin(slots, listed) for listed in chosen[rows]])
    expected, selected = plain_layer(w, x, rows, attended)
    errors = (out[rows] - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float((attended & selected).sum() / selected.sum()), float(errors.max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="tokens to decode (default: 8)")
    parser.add_argument("--small", action="store_true", help="use the small sizes on a GPU too")
    arguments = parser.parse_args()
    if (steps := arguments.steps) < 1:
        parser.error(f"--steps got {steps}; it takes 1 or more")
    device = selected_device()
    sizes = REAL if device.type == "cuda" and not arguments.small else SMALL
    print(f"{sizes} on {device}")

    torch.manual_seed(0)
    batch, room = len(sizes.prompts), max(sizes.prompts) + steps
    pages = batch * math.ceil(room / PAGE_TOKENS)
    weights = Weights(sizes, room, device)
    layer = Layer(weights, pages)
    page_table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    prompts = [torch.randn(n, sizes.hidden, device=device).bfloat16() for n in sizes.prompts]
    answers = torch.randn(batch, steps, sizes.hidden, device=device).bfloat16()

    prefilled = [
        layer(prompt[None], page_table[b : b + 1], lengths[b : b + 1])
        for b, prompt in enumerate(prompts)
    ]
    step = decoding_step(layer, page_table, lengths)
    decoded = [step(x) for x in answers.split(1, dim=1)]
    attentile.check_errors()

    wrong = 0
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
            recall, error = compare(weights, x, page_table[b], rows.to(device), out, chosen)
            is_right = recall >= LEAST_RECALL and error <= MOST_ERROR
            wrong += not is_right
            print(
                f"{len(prompt):5} tokens, {phase:7}: recall {recall:.3f}, error {error:.3f}"
                f" [{'right' if is_right else 'wrong'}]"
            )
    if wrong:
        sys.exit(f"{wrong} of {2 * batch} results differ from the plain layer's")


if __name__ == "__main__":
    main()
