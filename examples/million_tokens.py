"""A million tokens through dense attention in both passes, a decoding step, and indexer.select.

It checks sampled rows and keys against FP64, and prints a Markdown table of time and peak memory.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import attentile
from attentile import indexer
from attentile._library import selected_backend, selected_device
from attentile._reference import indexer as plain_indexer

DEVICE = selected_device()
HEAD_SIZE, PAGE_TOKENS = 128, 64
SCALE = HEAD_SIZE**-0.5
# The work of dense attention grows with the square, so it gets few heads.
DENSE_HEADS = 2
DECODE_HEADS, DECODE_KEY_HEADS = 32, 8
INDEX_HEADS, TOPK = 64, 2048

SAMPLES = 32
LEAST_TOKENS = 4 * SAMPLES
# Of a row, relative to its own size. Rounding the weights and the result to BF16 costs about 0.3%.
MOST_ERROR = 0.02
MOST_LSE_ERROR = 1e-3

Result = TypeVar("Result")


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int | None  # with the inputs; only a GPU's allocator keeps count


class Row(NamedTuple):
    operator: str
    cost: Cost
    error: float
    is_right: bool


def measure(run: Callable[[], Result]) -> tuple[Result, Cost]:
    """The fastest of up to ten runs that start within a second."""
    on_gpu = DEVICE.type == "cuda"
    times: list[float] = []
    while True:
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        result = run()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
        if len(times) == 10 or sum(times) > 1:
            return result, Cost(min(times), torch.cuda.max_memory_allocated() if on_gpu else None)
        del result


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def sampled(count: int) -> Tensor:
    """Spread over all, and with the last."""
    indices = {(part * count - 1) // SAMPLES for part in range(1, SAMPLES + 1)}
    return torch.tensor(sorted(indices), device=DEVICE)


def worst_error(*pairs: tuple[Tensor, Tensor]) -> float:
    """Of any row of any (result, exact). Late rows are small, so each is held to its own size."""
    errors = [((x - exact).norm(dim=-1) / exact.norm(dim=-1)).max() for x, exact in pairs]
    return float(torch.stack(errors).max())


def plain_rows(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and d_q of some queries, each as [rows, heads, ...]."""
    queries, keys = q[rows].double().requires_grad_(), k.double()
    is_later = torch.arange(len(k), device=DEVICE) > rows[:, None, None]
    logits = (SCALE * queries @ keys.T).masked_fill_(is_later, -math.inf)
    out = logits.softmax(-1) @ v.double()
    (d_q,) = torch.autograd.grad(out, queries, d_out[rows].double())
    return out.detach(), logits.detach().logsumexp(-1), d_q


def plain_key_gradients(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, out: Tensor, lse: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor]:
    """d_k and d_v of some keys.

    They depend on every query's output and LSE, which would take too long in FP64. So those are
    attentile's, of which `plain_rows` checks a sample.
    """
    is_later = keys[:, None] > torch.arange(len(q), device=DEVICE)
    d_k, d_v = torch.zeros(2, len(keys), HEAD_SIZE, dtype=torch.float64, device=DEVICE)
    for head in range(q.shape[1]):
        queries, d_rows = q[:, head].double(), d_out[:, head].double()
        weights = (SCALE * k[keys].double() @ queries.T - lse[head]).exp().masked_fill(is_later, 0)
        d_weights = v[keys].double() @ d_rows.T - (d_rows * out[:, head]).sum(-1)
        d_k = d_k + SCALE * (weights * d_weights) @ queries
        d_v = d_v + weights @ d_rows
    return d_k, d_v


def dense(tokens: int) -> list[Row]:
    heads = (DENSE_HEADS, 1, 1)
    leaves = [normal(1, tokens, count, HEAD_SIZE).requires_grad_() for count in heads]
    (out, lse), forward = measure(
        lambda: attentile.attention(leaves[0], leaves[1], leaves[2], causal=True, return_lse=True)
    )
    d_out = normal(*out.shape)
    (d_q, d_k, d_v), backward = measure(
        lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)
    )

    q, k, v = (x.detach()[0] for x in leaves)
    inputs, results = (q, k[:, 0], v[:, 0], d_out[0]), (out.detach()[0], lse.detach()[0])
    rows = sampled(tokens)
    keys = torch.cat([rows.new_zeros(1), rows])
    exact_out, exact_lse, exact_d_q = plain_rows(*inputs, rows)
    exact_d_k, exact_d_v = plain_key_gradients(*inputs, *results, keys)
    error = worst_error((results[0][rows], exact_out))
    lse_error = float((results[1].T[rows] - exact_lse).abs().max())
    gradient_error = worst_error(
        (d_q[0, rows], exact_d_q), (d_k[0, keys, 0], exact_d_k), (d_v[0, keys, 0], exact_d_v)
    )
    return [
        Row("Dense forward", forward, error, error <= MOST_ERROR and lse_error <= MOST_LSE_ERROR),
        Row("Dense backward", backward, gradient_error, gradient_error <= MOST_ERROR),
    ]


def decode(tokens: int) -> Row:
    pages = -(-tokens // PAGE_TOKENS)
    table = torch.randperm(pages, dtype=torch.int32, device=DEVICE)[None]
    lengths = torch.tensor([tokens], dtype=torch.int32, device=DEVICE)
    q = normal(1, 1, DECODE_HEADS, HEAD_SIZE)
    k, v = (normal(pages, PAGE_TOKENS, DECODE_KEY_HEADS, HEAD_SIZE) for _ in "kv")
    out, cost = measure(lambda: attentile.attention(q, k, v, page_table=table, seqlens_k=lengths))

    exact = []
    for head, queries in enumerate(q[0, 0].double().chunk(DECODE_KEY_HEADS)):
        keys, values = (x[:, :, head][table[0]].flatten(0, 1)[:tokens].double() for x in (k, v))
        exact.append((SCALE * queries @ keys.T).softmax(-1) @ values)
    error = worst_error((out[0, 0], torch.cat(exact)))
    return Row("Decode", cost, error, error <= MOST_ERROR)


def select(tokens: int, queries: int) -> Row:
    """Small whole numbers leave nothing to round, so the lists must be exactly right."""

    def whole(*shape: int) -> Tensor:
        return torch.randint(-3, 4, shape, dtype=torch.float32, device=DEVICE)

    queries, topk = min(queries, tokens), min(TOPK, tokens // 4)
    q = whole(queries, INDEX_HEADS, HEAD_SIZE).to(torch.float8_e4m3fn)
    k = whole(tokens, HEAD_SIZE).to(torch.float8_e4m3fn)
    weights, k_scale = whole(queries, INDEX_HEADS), torch.ones(tokens, device=DEVICE)
    ends = torch.arange(tokens - queries + 1, tokens + 1, dtype=torch.int32, device=DEVICE)
    chosen, cost = measure(lambda: indexer.select(q, k, weights, topk, k_scale=k_scale, ends=ends))

    rows = sampled(queries)
    logits = plain_indexer.logits(q.float()[rows], k, k_scale, weights[rows])
    pairs = zip(logits, ends[rows].tolist(), strict=True)
    exact = torch.stack([plain_indexer.topk(row[:end], topk) for row, end in pairs])
    error = float((chosen[rows] != exact).float().mean())
    return Row("`indexer.select`", cost, error, error == 0)


def run_all(tokens: int, index_queries: int) -> list[Row]:
    rows = [*dense(tokens), decode(tokens), select(tokens, index_queries)]
    attentile.check_errors()
    return rows


def cells(row: Row) -> str:
    seconds, peak_bytes = row.cost
    memory = "–" if peak_bytes is None else f"{peak_bytes / 1e9:.2f}"
    return f"{seconds * 1e3:,.2f} | {memory} | {row.error:.4f}{'' if row.is_right else ' (wrong)'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="+", help="the lengths; default: 100000 and 1000000 on a GPU"
    )
    parser.add_argument(
        "--index-queries", type=int, help="how many of the last tokens choose keys; 16384 on a GPU"
    )
    on_gpu = DEVICE.type == "cuda"
    parser.set_defaults(
        tokens=[100_000, 1_000_000] if on_gpu else [1000, 10_000],
        index_queries=16384 if on_gpu else 64,
    )
    options = parser.parse_args()
    if min(options.tokens) < LEAST_TOKENS:
        parser.error(f"--tokens got {min(options.tokens)}; each must be {LEAST_TOKENS} or more")
    if options.index_queries < 1:
        parser.error(f"--index-queries got {options.index_queries}; it must be 1 or more")

    torch.manual_seed(0)
    if on_gpu:
        run_all(LEAST_TOKENS, 1)  # so that no time includes CUDA's start
    columns = [run_all(tokens, options.index_queries) for tokens in options.tokens]

    print(f"{selected_backend()}, on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}\n")
    headings = (f"{tokens:,} tokens: ms | Peak GB | Error" for tokens in options.tokens)
    print(f"| Operator | {' | '.join(headings)} |")
    print("|---|" + "--:|" * 3 * len(columns))
    for rows in zip(*columns, strict=True):
        print(f"| {rows[0].operator} | {' | '.join(cells(row) for row in rows)} |")
    if wrong := sum(not row.is_right for rows in columns for row in rows):
        sys.exit(f"{wrong} results differ from the reference")


if __name__ == "__main__":
    main()
