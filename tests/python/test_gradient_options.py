"""Gradients under each option that changes the scores, and of sinks, biases and masks."""

import math

import pytest
import torch

from gradients import (
    DIFFERENTIABLE,
    check_gradients,
    differentiate,
    random_d_lse,
    random_d_out,
)
from harness import (
    assert_same,
    batched,
    coin,
    every_dtype,
    every_tuned_size,
    lengths,
    packed,
    randn,
    run,
)

OPTIONS = {
    "scale": lambda: {"scale": 0.3},
    "negative scale": lambda: {"scale": -0.1},
    "zero scale": lambda: {"scale": 0.0},
    "tight softcap": lambda: {"softcap": 1.0},
    "loose softcap": lambda: {"softcap": 30.0, "scale": 0.5},
    "sinks": lambda: {"sinks": 3 * randn(4), "window": (9, 9)},
    "alibi": lambda: {"alibi_slopes": randn(4).abs() / 10, "causal": True},
    "alibi for each sequence": lambda: {"alibi_slopes": randn(2, 4) / 50, "q_offset": 17},
    "key mask": lambda: {"key_mask": coin(2, 150)},
    "key bias": lambda: {"key_bias": randn(2, 150).masked_fill(coin(2, 150, heads=0.1), -math.inf)},
    "boolean mask": lambda: {"mask": coin(4, 70, 150)},
    "sparse mask": lambda: {"mask": coin(70, 150, heads=0.005)},
    "sm margin": lambda: {"sm_margin": 1},
}


@every_dtype
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(option, dtype):
    check_gradients(*batched(2, 70, 150, heads=(4, 2), dtype=dtype), **OPTIONS[option]())


@pytest.mark.memcheck
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", ["batched", "packed", "with options"])
def test_large_groups_over_few_keys(kind, deterministic, monkeypatch):
    """A GPU cuts such a group into parts, and adds their dK and dV up."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "24")
    if kind == "packed":
        q, k, v, options = packed([130, 0, 41], [400, 9, 0], heads=(16, 2))
    else:
        q, k, v = batched(2, 130, 400, heads=(16, 2))
        options = {"seqlens_q": lengths([130, 67]), "seqlens_k": lengths([133, 400])}
    if kind == "with options":
        options |= {
            "softcap": 4.0, "sinks": randn(16), "alibi_slopes": randn(16) / 50, "dropout": 0.1,
            "key_mask": coin(2, 400, heads=0.9), "mask": coin(16, 130, 400, heads=0.9),
        }  # fmt: skip
    check_gradients(q, k, v, causal=True, deterministic=deterministic, **options)


@every_dtype
@every_tuned_size
def test_every_option_at_once(dtype, sizes):
    q, k, v = batched(2, 140, 270, sizes=sizes, dtype=dtype)
    check_gradients(
        q, k, v, d_lse=random_d_lse(q), scale=0.1, window=(200, 30), chunk=256, softcap=4.0,
        sinks=randn(2), alibi_slopes=randn(2) / 50, key_mask=coin(2, 270, heads=0.9),
        key_bias=randn(2, 270), mask=randn(2, 140, 270), dropout=0.1, q_offset=3, k_offset=1,
        seqlens_q=lengths([140, 67]), seqlens_k=lengths([270, 133]),
    )  # fmt: skip


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 70, 150), (1, 4, 70, 150), (2, 1, 70, 150), (2, 4, 1, 150), (2, 1, 1, 150),
     (4, 1, 150), (70, 150), (150,), (2, 4, 70, 1), (70, 1), ()],
    ids=str,
)  # fmt: skip
def test_every_broadcast_of_the_mask(shape):
    q, k, v = batched(2, 70, 150, heads=(4, 2), dtype=torch.float16)
    check_gradients(q, k, v, d_lse=random_d_lse(q), mask=randn(*shape), causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_gradients_have_their_inputs_dtype(dtype):
    learned = {"sinks": randn(2), "key_bias": randn(2, 50), "mask": randn(2, 20, 50)}
    check_gradients(*batched(2, 20, 50), **{name: x.to(dtype) for name, x in learned.items()})


def test_each_entry_of_an_expanded_input_has_its_own_gradient():
    q, k, v = (x.expand(3, *x.shape[1:]) for x in batched(1, 40, 150, dtype=torch.float16))
    check_gradients(
        q, k, v, sinks=randn(1).expand(2), key_bias=randn(150).expand(3, 150),
        mask=randn(150).expand(3, 2, 40, 150),
    )  # fmt: skip


def test_mask_that_hides_whole_tiles():
    q, k, v = batched(1, 400, 400, dtype=torch.float16)
    mask = torch.block_diag(*(1 + randn(size, size).abs() for size in (130, 10, 260))).log()
    mask[135] = -math.inf
    check_gradients(q, k, v, mask=mask)
    check_gradients(q, k, v, mask=mask.isfinite())


@pytest.mark.memcheck
def test_biases_of_packed_keys():
    q, k, v, layout = packed([70, 0, 131], [140, 20, 131], dtype=torch.float16)
    options = {"key_bias": randn(291), "key_mask": coin(291, heads=0.9), "sinks": randn(2)}
    check_gradients(q, k, v, causal=True, **options, **layout)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_gradient_alone_is_as_it_is_among_all(name):
    q, k, v = batched(2, 20, 50)
    options = {"sinks": randn(2), "key_bias": randn(2, 50), "mask": randn(20, 50)}
    d_out = random_d_out(q, v)
    among_all = differentiate(d_out, q, k, v, **options)
    alone = check_gradients(q, k, v, d_out=d_out, wanted=[name], **options)
    torch.testing.assert_close(alone, {name: among_all[name]})


@every_dtype
@pytest.mark.parametrize("d_out", [..., None], ids=["with the output", "alone"])
def test_gradient_through_the_lse(d_out, dtype):
    q, k, v = batched(2, 150, 70, dtype=dtype)
    check_gradients(q, k, v, d_out=d_out, d_lse=random_d_lse(q), causal=True, sinks=randn(2))


def test_sinks_gradient_counts_every_row():
    """The usual rule allows for the rounding of each row's output, which would hide a lost row."""
    q, k, v, layout = packed([700, 3, 150], [30, 0, 9], heads=(4, 2))
    options = {"sinks": randn(4), "seqlens_q": lengths([700, 3, 140])} | layout
    d_out, d_lse = random_d_out(q, v), random_d_lse(q)
    out, lse = run(q, k, v, **options)
    delta = (d_out.double() * out.double()).sum(-1).T - d_lse
    terms = (-(options["sinks"][:, None] - lse).exp() * delta)[:, :843]
    gradient = differentiate(d_out, q, k, v, d_lse=d_lse, **options)["sinks"]
    limit = 1e-5 * terms.abs().sum(-1).max().item()
    torch.testing.assert_close(gradient.double(), terms.sum(-1), rtol=0, atol=limit)


def test_biases_gradients_are_sums_of_the_full_masks():
    q, k, v = batched(2, 270, 150, heads=(4, 2))
    d_out, shared = random_d_out(q, v), randn(1, 150)
    options = {"key_bias": randn(2, 150), "causal": True}
    full = differentiate(d_out, q, k, v, mask=shared.repeat(2, 4, 270, 1), **options)["mask"]
    summed = differentiate(d_out, q, k, v, mask=shared, **options)
    limit = {"rtol": 0, "atol": 1e-5 * full.abs().sum((0, 1, 2)).max().item()}
    torch.testing.assert_close(summed["key_bias"], full.sum((1, 2)), **limit)
    torch.testing.assert_close(summed["mask"], full.sum_to_size(1, 150), **limit)


def test_merged_halves_have_the_gradients_of_the_whole():
    q, k, v = (x.requires_grad_() for x in batched(1, 40, 150, dtype=torch.float16))
    d_out = random_d_out(q, v)
    outs, lses = zip(
        *(run(q, k[:, at], v[:, at]) for at in (slice(60), slice(60, None))), strict=True
    )
    merged = (torch.stack(lses).softmax(0).mT[..., None] * torch.stack(outs)).sum(0)
    gradients = dict(zip("qkv", torch.autograd.grad(merged, (q, k, v), d_out.float()), strict=True))
    torch.testing.assert_close(gradients, differentiate(d_out, q, k, v), rtol=0, atol=4e-3)


@every_dtype
@pytest.mark.parametrize("factor", [3, 8])
def test_large_random_scores(dtype, factor):
    q, k, v = batched(1, 70, 300, dtype=dtype)
    check_gradients(q * factor, k * factor, v, causal=True)


@pytest.mark.parametrize("level", [-3000, 3000])
def test_scores_far_from_zero(level):
    q, k, v = batched(1, 70, 300)
    q[..., 0], k[..., 0] = 8, level
    check_gradients(q, k, v)


@every_tuned_size
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"scale": -1.0}], ids=str)
def test_huge_equal_scores_have_finite_gradients(sizes, options):
    q, k, v = (x.fill_(133120) for x in batched(1, 70, 150, sizes=sizes))
    gradients = differentiate(random_d_out(q, v), q, k, v, **options)
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
def test_huge_scores_that_pick_one_key_pass_it_the_whole_gradient(with_bias, deterministic):
    _, k, v = batched(1, 300, 300, heads=(2, 2), sizes=(64, 64), dtype=torch.bfloat16)
    q = k.flip(1) * 2**20
    options = {"key_bias": torch.zeros(1, 300, device=k.device)} if with_bias else {}
    d_out = random_d_out(q, v)
    gradients = differentiate(d_out, q, k, v, scale=0.11, deterministic=deterministic, **options)
    assert torch.equal(gradients["v"], d_out.flip(1))


@pytest.mark.parametrize("with_bias", [False, True])
def test_huge_scores_of_split_keys_pass_their_key_the_whole_gradient(with_bias):
    """On Hopper the decode kernel makes the LSE, which must match the backward pass's scores."""
    _, k, v = batched(1, 16, 700, heads=(2, 2), sizes=(64, 64), dtype=torch.bfloat16)
    q = k[:, ::44] * 2**20
    options = {"key_bias": torch.zeros(1, 700, device=k.device)} if with_bias else {}
    d_out = random_d_out(q, v)
    gradients = differentiate(d_out, q, k, v, scale=0.11, **options)
    assert torch.equal(gradients["v"][:, ::44], d_out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mask_of_the_lowest_finite_number(dtype):
    q, k, v = batched(1, 70, 150)
    mask = randn(70, 150, dtype=dtype).masked_fill(coin(70, 150), torch.finfo(dtype).min)
    check_gradients(q, k, v, mask=mask)
    mask[:9] = torch.finfo(dtype).min
    d_out = random_d_out(q, v)
    assert all(x.isfinite().all() for x in differentiate(d_out, q, k, v, mask=mask).values())
    d_out[:, :9] = 0  # as for padding, which no loss counts
    check_gradients(q, k, v, d_out=d_out, mask=mask)


@pytest.mark.parametrize("keys", [150, 1100])
def test_nan_in_d_out_reaches_the_gradients(keys):
    """A gradient scaler finds an overflow this way."""
    q, k, v = batched(1, 70, keys, dtype=torch.float16)
    d_out = random_d_out(q, v)
    d_out[0, 33, 0, 7] = math.nan
    assert all(gradient.isnan().any() for gradient in differentiate(d_out, q, k, v).values())


def test_one_key_gives_its_value_the_whole_gradient():
    q, k, v = batched(1, 200, 200, heads=(2, 2))
    d_out = random_d_out(q, v)
    assert_same(check_gradients(q, k, v, d_out=d_out, window=(0, 0))["v"], d_out)
