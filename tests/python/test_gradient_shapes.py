"""Gradients over head sizes, lengths, groups and bands, in both modes."""

import math

import pytest
import torch

import attentile
from gradients import both_modes, check_gradients, differentiate, random_d_lse, random_d_out
from harness import (
    ON_EMULATOR,
    ON_GPU,
    assert_same,
    batched,
    every_dtype,
    every_tuned_size,
    gpu_only,
    lengths,
    not_emulated,
    packed,
    randn,
)

both_maskings = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@every_dtype
@every_tuned_size
@both_maskings
def test_tuned_sizes(dtype, sizes, causal):
    check_gradients(*batched(1, 397, 413, sizes=sizes, dtype=dtype), causal=causal)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "sizes", [(1, 1), (20, 12), (40, 40), (72, 64), (64, 96), (100, 100), (136, 136), (255, 9)],
    ids=str,
)  # fmt: skip
def test_other_sizes(sizes):
    check_gradients(*batched(2, 70, 135, sizes=sizes), causal=True)


@both_maskings
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (1, 300), (300, 1), (2, 3), (64, 64), (127, 129), (128, 128), (129, 127), (192, 80),
     (193, 257), (400, 47)],
)  # fmt: skip
def test_lengths_round_the_tile_edges(queries, keys, causal):
    check_gradients(*batched(2, queries, keys), causal=causal)


@pytest.mark.parametrize("heads", [(3, 3), (4, 2), (6, 2), (7, 1), (16, 2), (33, 1)], ids=str)
@pytest.mark.parametrize("queries", [1, 75])
def test_groups(heads, queries):
    check_gradients(*batched(2, queries, 140, heads=heads), causal=True)


BANDS = [
    {"causal": True},
    {"causal": True, "window": (127, 0)},
    {"window": (0, 0)},
    {"window": (70, 9)},
    {"window": (None, 33), "q_offset": -50},
    {"window": (140, None), "k_offset": -37},
    {"chunk": 100},
    {"chunk": 48, "causal": True, "q_offset": 1000, "k_offset": 983},
    {"chunk": 150, "window": (60, 60), "q_offset": -70, "k_offset": -200},
    {"causal": True, "q_offset": -(2**40)},
]


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("queries", "keys"), [(200, 330), (330, 200)])
def test_bands(band, align, queries, keys):
    check_gradients(*batched(1, queries, keys), align=align, **band)


def test_window_wider_than_the_keys():
    check_gradients(*batched(1, 8, 2), window=(1, 1000))


@pytest.mark.memcheck
@every_tuned_size
def test_packed_and_used_lengths(sizes):
    q, k, v, layout = packed([200, 1, 0, 45, 70], [200, 150, 9, 0, 130], sizes=sizes)
    check_gradients(q, k, v, causal=True, **layout)
    used = {"seqlens_q": lengths([131, 1, 0, 45, 0]), "seqlens_k": lengths([199, 3, 9, 0, 130])}
    check_gradients(q, k, v, d_lse=random_d_lse(q), **layout, **used)


@pytest.mark.parametrize("side", ["q", "k"])
def test_one_side_packed(side):
    q, k, v = batched(3, 70, 150)
    *flat, layout = packed([100, 0, 131], [140, 20, 0])
    q, k, v = (flat[0], k, v) if side == "q" else (q, *flat[1:])
    check_gradients(q, k, v, causal=True, **{f"cu_seqlens_{side}": layout[f"cu_seqlens_{side}"]})


# On Hopper, the default mode has a kernel of its own for rows that see this many keys.
LONG_ROWS = {
    "full": ((1, 270, 1100), {}),
    "few queries": ((2, 3, 1030), {}),
    "causal": ((1, 390, 1290), {"causal": True}),
    "window": ((1, 330, 1500), {"window": (900, 70), "align": "top_left", "q_offset": 1000}),
    "chunk": ((1, 330, 1500), {"chunk": 1300}),
}


@both_modes
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("case", LONG_ROWS)
def test_long_rows(case, size, deterministic):
    shape, options = LONG_ROWS[case]
    inputs = batched(*shape, sizes=(size, size))
    check_gradients(*inputs, deterministic=deterministic, **options)


@both_modes
@every_dtype
def test_long_causal_self_attention(dtype, deterministic):
    q, k, v = batched(1, 1700, 1700, heads=(1, 1), dtype=dtype)
    options = {"causal": True, "sinks": randn(1), "deterministic": deterministic}
    check_gradients(q, k, v, d_lse=random_d_lse(q), **options)


@pytest.mark.memcheck
@both_modes
@both_maskings
@pytest.mark.parametrize("size", [40, 128])
def test_long_packed_rows(size, causal, deterministic):
    q, k, v, layout = packed([150, 0, 3, 77], [2700, 900, 1800, 2000], sizes=(size, size))
    used = {"seqlens_q": lengths([131, 0, 3, 77]), "seqlens_k": lengths([1111, 900, 0, 1900])}
    check_gradients(q, k, v, causal=causal, deterministic=deterministic, **layout, **used)


@gpu_only
@both_modes
@every_tuned_size
@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "dtype", "options"),
    [
        (1, 2051, (20, 20), torch.float16, {}),
        (1, 4099, (16, 2), torch.bfloat16, {"causal": True}),
        (2, 2048, (16, 2), torch.bfloat16, {"causal": True, "window": (127, 0)}),
        (1, 2321, (21, 3), torch.float16, {"causal": True, "softcap": 20.0}),
        (48, 197, (12, 12), torch.bfloat16, {}),
    ],
    ids=["full", "causal", "window", "softcap", "short"],
)
def test_several_tiles_on_every_multiprocessor(
    batch, tokens, heads, dtype, options, sizes, deterministic
):
    inputs = batched(batch, tokens, tokens, heads=heads, sizes=sizes, dtype=dtype)
    check_gradients(*inputs, deterministic=deterministic, **options)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"),
    [(0, 5, 5, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 0, 0, 2), (2, 5, 5, 0)],
)
@pytest.mark.parametrize("sizes", [(64, 64), (20, 12)], ids=str)
def test_empty_axes(batch, queries, keys, heads, sizes):
    q, k, v = batched(batch, queries, keys, heads=(heads, 1), sizes=sizes)
    assert not any(gradient.any() for gradient in check_gradients(q, k, v).values())
    learned = {"sinks": randn(heads), "mask": randn(queries, keys), "key_bias": randn(batch, keys)}
    check_gradients(q, k, v, d_lse=random_d_lse(q), **learned)


@pytest.mark.memcheck
@pytest.mark.parametrize(("queries", "heads"), [(0, 2), (5, 0)])
def test_many_keys_and_no_rows(queries, heads):
    gradients = check_gradients(*batched(2, queries, 1500, heads=(heads, 1)))
    assert not any(gradient.any() for gradient in gradients.values())


def test_keys_of_sequences_without_queries():
    q_lengths = [0, 151, 105, 0] if ON_EMULATOR else [0, 1208, 840, 0]
    k_lengths = [317, 217, 105, 384] if ON_EMULATOR else [2538, 1742, 840, 3072]
    q, k, v, layout = packed(q_lengths, k_lengths, heads=(1, 1), sizes=(256, 256))
    gradients = check_gradients(q, k, v, causal=True, **layout)
    for name in "kv":
        first, second, third, last = gradients[name].split(k_lengths)
        assert second.any() and third.any() and not first.any() and not last.any()


def test_last_of_a_large_batch_is_as_it_is_alone():
    batch, heads = (150, (16, 1)) if ON_EMULATOR else (8300, (16, 16))
    q, k, v = batched(batch, 1, 1, heads=heads, sizes=(128, 128))
    d_out, d_lse = random_d_out(q, v), random_d_lse(q)  # with one key, only the LSE depends on q
    last = {name: x[-1:] for name, x in differentiate(d_out, q, k, v, d_lse=d_lse).items()}
    assert_same(last, check_gradients(q[-1:], k[-1:], v[-1:], d_out=d_out[-1:], d_lse=d_lse[-1:]))


@not_emulated
@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(batch, heads):
    check_gradients(*batched(batch, 2, 3, heads=(heads, heads), sizes=(8, 8)), causal=True)


@gpu_only
@pytest.mark.usefixtures("much_memory")
def test_gradient_of_more_elements_than_32_bits_count():
    one = batched(1, 512, 1024, heads=(16, 1), sizes=(128, 128))
    d_out = random_d_out(one[0], one[2])
    expected = check_gradients(*one, d_out=d_out)
    many = [x.expand(2100, *x.shape[1:]).requires_grad_() for x in one]
    assert many[0].numel() > 2**31
    for deterministic in (False, True):
        out = attentile.attention(*many, deterministic=deterministic)
        last = [x[-1:].clone() for x in torch.autograd.grad(out, many, d_out.expand_as(out))]
        del out
        torch.cuda.empty_cache()
        for name, gradient in zip("qkv", last, strict=True):
            limit = 2**-6 * expected[name].abs().max().item()
            torch.testing.assert_close(gradient, expected[name], rtol=0, atol=limit)


@every_tuned_size
@pytest.mark.parametrize("case", ["causal", "window", "packed", "biases"])
def test_deterministic_gradients_have_the_same_bits(case, sizes, monkeypatch):
    queries, keys, heads, repeats = (2000, 2000, (16, 4), 10) if ON_GPU else (70, 900, (2, 1), 1)
    q, k, v = batched(1, queries, keys, heads=heads, sizes=sizes)
    options = {"causal": True, "sinks": randn(heads[0]), "deterministic": True}
    if case == "window":
        options["window"] = (300, 0)
    elif case == "packed":
        q, k, v, layout = packed([queries, 31], [keys, 300], heads=heads, sizes=sizes)
        options |= layout
    elif case == "biases":
        options |= {"key_bias": randn(1, keys), "mask": randn(queries, keys)}
    d_out = random_d_out(q, v)
    expected = differentiate(d_out, q, k, v, **options)
    for repeat in range(repeats):
        monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", str(repeat))
        assert_same(differentiate(d_out, q, k, v, **options), expected)


@gpu_only
@both_modes
@pytest.mark.parametrize(
    "sizes", [(16, 16), (64, 64), (72, 72), (128, 128), (192, 128), (256, 256)]
)
def test_peak_memory_is_an_fp32_copy_of_the_gradients_at_most(sizes, deterministic):
    inputs = [x.requires_grad_() for x in batched(1, 16384, 16384, heads=(8, 2), sizes=sizes)]
    out = attentile.attention(*inputs, causal=True, deterministic=deterministic)
    d_out = torch.randn_like(out)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.autograd.grad(out, inputs, d_out)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    gradient_bytes, rows = sum(x.nbytes for x in inputs), math.prod(out.shape[:-1])
    assert gradient_bytes <= peak <= 3 * gradient_bytes + 32 * rows
