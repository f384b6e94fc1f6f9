"""Seeded random combinations of shapes, layouts and options."""

import math

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

from gradients import check_gradients, random_d_lse
from harness import (
    BACKEND,
    ON_EMULATOR,
    TUNED_SIZES,
    check,
    coin,
    lengths,
    randn,
    seed_everything,
    starts,
)
from layouts import LAYOUTS

token_counts = st.one_of(
    st.integers(0, 20),
    st.integers(0, 450),
    st.builds(lambda edge, step: edge + step, st.sampled_from([64, 128, 192, 256, 384]),
              st.integers(-1, 1)),
)  # fmt: skip
head_sizes = st.one_of(
    st.just((64, 64)),
    st.sampled_from(TUNED_SIZES),
    st.tuples(st.integers(1, 256), st.integers(1, 256)),
)
window_sides = st.one_of(st.none(), st.integers(-1, 300))
band_options = st.fixed_dictionaries(
    {"causal": st.booleans()},
    optional={
        "align": st.just("top_left"),
        "window": st.tuples(window_sides, window_sides),
        "chunk": st.integers(1, 300),
        "q_offset": st.integers(-100, 100),
        "k_offset": st.integers(-40, 40),
        "scale": st.sampled_from([0.02, 0.3]),
        "sm_margin": st.just(1),
    },
)


def draw_side(draw, side, batch, tokens, is_packed):
    """The leading axes of q or k, the options that describe them, and which tokens are dead."""
    options = {}
    index_type = draw(st.sampled_from([torch.int32, torch.int64]))
    owned = [draw(tokens) for _ in range(batch)] if is_packed else [draw(tokens)] * batch
    used = owned
    if draw(st.booleans()):
        used = [size - draw(st.integers(0, size)) for size in owned]
        options[f"seqlens_{side}"] = lengths(used, index_type)
    if draw(st.booleans()):
        options[f"max_seqlen_{side}"] = max(used) + draw(st.sampled_from([0, 1000]))
    dead = torch.cat([torch.arange(size) >= n for size, n in zip(owned, used, strict=True)])
    if is_packed:
        before, after = draw(st.integers(0, 3)), draw(st.integers(0, 3))
        options[f"cu_seqlens_{side}"] = starts(owned, before, index_type)
        dead = torch.nn.functional.pad(dead, (before, after), value=True)
    else:
        dead = dead.view(batch, owned[0])
    return dead.to(BACKEND.device), options


def draw_score_options(draw, batch, heads, dead_queries, dead_keys, dtype):
    options = {}
    if draw(st.booleans()):
        options["softcap"] = draw(st.sampled_from([1.0, 30.0]))
    if draw(st.booleans()):
        options["scale"] = draw(st.sampled_from([-0.1, 0.0, 0.1]))
    if draw(st.booleans()):
        options["alibi_slopes"] = randn(*draw(st.sampled_from([[heads], [batch, heads]]))) / 50
    if draw(st.booleans()):
        options["key_mask"] = coin(*dead_keys.shape, heads=draw(st.sampled_from([0.02, 0.9])))
    if draw(st.booleans()):
        options["key_bias"] = randn(*dead_keys.shape).masked_fill(dead_keys, math.nan)
    if dead_queries.dim() == dead_keys.dim() == 2 and draw(st.booleans()):
        outer = [draw(st.sampled_from([n, 1])) for n in (batch, heads, dead_queries.shape[1])]
        visible = coin(*outer, dead_keys.shape[1], heads=draw(st.sampled_from([0.002, 0.7])))
        kind = draw(st.sampled_from([torch.bool, dtype, torch.float32]))
        additive = randn(*visible.shape).masked_fill(~visible, -math.inf)
        options["mask"] = visible if kind == torch.bool else additive.to(kind)
    return options


def draw_tensor(draw, dead, heads, size, dtype):
    x = randn(*dead.shape, heads, size, dtype=dtype).masked_fill(dead[..., None, None], math.nan)
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](x)


def draw_problem(draw, packing, scores, key_counts=token_counts, sizes=head_sizes):
    """q, k and v with NaN in all their dead memory, the options, and which queries are dead."""
    seed_everything((packing, scores, draw(st.integers(0, 2**16))))
    dtype = draw(st.sampled_from(BACKEND.dtypes))
    head_dim, value_dim = draw(sizes)
    batch, k_heads = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    group = draw(st.sampled_from([1, 2, 3, 4, 7, 8, 16]))
    heads = k_heads * group

    query_counts = (
        token_counts.map(lambda count: -(-count // group)) if ON_EMULATOR else token_counts
    )
    dead_queries, q_options = draw_side(draw, "q", batch, query_counts, "q" in packing)
    dead_keys, k_options = draw_side(draw, "k", batch, key_counts, "k" in packing)
    options = draw(band_options) | q_options | k_options
    if draw(st.booleans()):
        options["sinks"] = 3 * randn(heads)
    if scores == "general":
        options |= draw_score_options(draw, batch, heads, dead_queries, dead_keys, dtype)
    if "key_mask" in options:
        dead_keys = dead_keys | ~options["key_mask"]

    q = draw_tensor(draw, dead_queries, heads, head_dim, dtype)
    k, v = (draw_tensor(draw, dead_keys, k_heads, size, dtype) for size in (head_dim, value_dim))
    note(f"q {q.shape}, k {k.shape}, v {v.shape}, {dtype}, {options}")
    return q, k, v, options, dead_queries


def check_drawn_gradients(draw, q, k, v, options, dead_queries):
    d_out = draw_tensor(draw, dead_queries, q.shape[-2], v.shape[-1], q.dtype)
    d_lse = random_d_lse(q).masked_fill(dead_queries[..., None, :], math.nan)
    d_out, d_lse = draw(st.sampled_from([(d_out, None), (d_out, d_lse), (None, d_lse)]))
    check_gradients(q, k, v, d_out=d_out, d_lse=d_lse, **options)


every_packing = pytest.mark.parametrize("packing", ["none", "qk", "q", "k"])
both_kinds_of_scores = pytest.mark.parametrize("scores", ["plain", "general"])


@both_kinds_of_scores
@every_packing
@settings(max_examples=100)
@given(data=st.data())
def test_random_problems(packing, scores, data):
    q, k, v, options, _ = draw_problem(data.draw, packing, scores)
    check(q, k, v, **options)


@both_kinds_of_scores
@every_packing
@settings(max_examples=40)
@given(data=st.data())
def test_random_gradients(packing, scores, data):
    q, k, v, options, dead_queries = draw_problem(data.draw, packing, scores)
    if scores == "general":
        options["dropout"] = data.draw(st.sampled_from([0.0, 0.25]))
    check_drawn_gradients(data.draw, q, k, v, options, dead_queries)


@every_packing
@settings(max_examples=12)
@given(data=st.data())
def test_random_gradients_of_long_rows(packing, data):
    sizes = st.sampled_from([(64, 64), (128, 128), (96, 40)])
    problem = draw_problem(data.draw, packing, "plain", st.integers(900, 1700), sizes)
    check_drawn_gradients(data.draw, *problem)
