"""Shapes and options for the operators that take `attention`'s."""

import math
from typing import NamedTuple

import torch

from harness import TUNED_SIZES, coin, randn

_USUAL_SCORES = 50_000


class Shape(NamedTuple):
    batch: int
    heads: int
    k_heads: int
    queries: int
    keys: int


def draw_head_sizes(case, multiple=1, least=1):
    if case.chance(0.75):
        return case.choices(TUNED_SIZES, [4, 4, 1, 1])[0]
    return tuple(multiple * case.randint(-(-least // multiple), 256 // multiple) for _ in "kv")


def draw_shape(case, width, *, most_queries=400, batch=None, least=0, heads=None):
    """The longest sequences that the reference has time for, or shorter ones."""
    batch = batch or case.pick(1, 1, 2, 2, 3, 5)
    k_heads = case.pick(1, 1, 1, 2, 3)
    heads, k_heads = heads or (k_heads * case.pick(1, 1, 2, 2, 3, 4, 7, 8, 16), k_heads)
    scores = case.budget(_USUAL_SCORES) // batch
    # A token's channels cost the reference about as much as a quarter as many scores.
    queries = case.count(min(most_queries, scores // (heads * max(width // 4, 32))), least)
    keys = case.count(min(2100, scores // (heads * queries + k_heads * width // 4 + 1)), least)
    return Shape(batch, heads, k_heads, queries, keys)


def draw_band(case, keys):
    def side():
        return case.pick(None, -1, 0, 2**31 - 1, *(case.count(keys) for _ in range(6)))

    options = case.some(0.5, causal=True) | case.some(0.25, window=(side(), side()))
    options |= case.some(0.3, sm_margin=case.sm_margin())
    return options | case.some(
        0.12, align="top_left", chunk=case.count(keys, 1), q_offset=case.randint(-40, 100),
        k_offset=case.randint(-40, 40),
    )  # fmt: skip


def draw_sinks(case, heads):
    return case.some(0.25, sinks=(3 * randn(heads)).masked_fill(coin(heads, heads=0.1), -math.inf))


def draw_key_options(case, keys):
    """Keys under a false `key_mask` join the dead, so draw k and v after this."""
    options = case.some(0.35, key_bias=keys.random(dtype=torch.float32))
    if case.chance(0.35):
        options["key_mask"] = coin(*keys.dead.shape, heads=case.pick(0.05, 0.9, 0.9))
        keys.dead = keys.dead | ~options["key_mask"]
    return options


def draw_scores(case, shape, queries, keys, dtype):
    """The options that take the general kernels, in a share of the cases."""
    options = draw_sinks(case, shape.heads) | case.some(0.2, scale=case.pick(0.02, 0.2))
    if case.chance(0.6):
        return options
    slopes = randn(*case.pick([shape.heads], [shape.batch, shape.heads])) / 50
    options |= case.some(
        0.3, softcap=case.pick(1.0, 30.0), scale=case.pick(-0.1, 0.0), alibi_slopes=slopes
    )
    if not (queries.is_packed or keys.is_packed) and case.chance(0.5):
        outer = [case.pick(n, 1) for n in (shape.batch, shape.heads, queries.dead.shape[1])]
        visible = coin(*outer, keys.dead.shape[1], heads=case.pick(0.01, 0.7, 0.7))
        kind = case.pick(torch.bool, dtype, torch.float32)
        additive = randn(*visible.shape).masked_fill(~visible, -math.inf)
        options["mask"] = visible if kind == torch.bool else additive.to(kind)
    return options | draw_key_options(case, keys)


def draw_tensors(shape, sizes, queries, keys, dtype, kv_dtype=None):
    k, v = (keys.random(shape.k_heads, size, dtype=kv_dtype or dtype) for size in sizes)
    return {"q": queries.random(shape.heads, sizes[0], dtype=dtype), "k": k, "v": v}


def draw_upstream(case, queries, heads, value_dim, dtype):
    """The gradients of the output and the LSE, of which one may be None."""
    d_out = queries.random(heads, value_dim, dtype=dtype)
    if case.chance(0.1):
        d_out = randn(1, dtype=dtype).expand(d_out.shape)
    d_lse = queries.random(heads, dtype=torch.float32).mT
    return case.choices([(d_out, None), (d_out, d_lse), (None, d_lse)], [5, 4, 1])[0]


def draw_scale(case, shape):
    """Of an FP8 tensor, in any of its forms."""
    axes = case.pick(None, (), (shape.k_heads,), (shape.batch, 1), (shape.batch, shape.k_heads))
    return case.pick(0.3, 0.5, 1.25) if axes is None else 0.3 + torch.rand(axes)
