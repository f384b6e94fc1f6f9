"""The reference against the formula written out, and the accuracy rule against planted faults."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attentile import _reference
from attentile._reference import assert_accurate, assert_gradients_accurate, blocks
from harness import batched, coin, cpu_only, lengths, packed, randn

pytestmark = cpu_only  # no back end takes part, so once is enough


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize("block_scores", [2**20, 1])
def test_reference_is_the_formula(align, block_scores, monkeypatch):
    monkeypatch.setitem(blocks._BLOCK_SCORES, "cpu", block_scores)
    q, k, v = batched(2, 20, 24, heads=(4, 2), sizes=(3, 2), dtype=torch.float64)
    used_q, used_k = [20, 17], [24, 19]
    sinks, slopes, key_bias, mask = randn(4), randn(2, 4), randn(2, 24), randn(4, 20, 24)
    key_mask = coin(2, 24, heads=0.8)
    out, lse = _reference.attention(
        q, k, v, scale=0.7, window=(5, 2), align=align, chunk=7, softcap=1.5, sinks=sinks,
        alibi_slopes=slopes, key_mask=key_mask, key_bias=key_bias, mask=mask, q_offset=-3,
        k_offset=-1, seqlens_q=lengths(used_q), seqlens_k=lengths(used_k),
    )  # fmt: skip

    for b, h, i in itertools.product(range(2), range(4), range(20)):
        if i >= used_q[b]:
            assert not out[b, i, h].any() and lse[b, h, i] == -math.inf
            continue
        p = i - 3 + (used_k[b] - used_q[b] if align == "bottom_right" else 0)
        total, weighted = math.exp(sinks[h]), torch.zeros(2, dtype=torch.float64)
        for key in range(used_k[b]):
            j = key - 1
            if key_mask[b, key] and p - 5 <= j <= p + 2 and j // 7 == p // 7:
                logit = 1.5 * math.tanh(0.7 * float(q[b, i, h] @ k[b, key, h // 2]) / 1.5)
                logit += float(key_bias[b, key]) + float(mask[h, i, key])
                weight = math.exp(logit - float(slopes[b, h]) * abs(p - j))
                total += weight
                weighted += weight * v[b, key, h // 2]
        assert out[b, i, h].tolist() == pytest.approx((weighted / total).tolist(), abs=1e-12)
        assert lse[b, h, i].item() == pytest.approx(math.log(total), abs=1e-12)


def test_reference_agrees_with_pytorch():
    q, k, v = batched(2, 30, 50, heads=(6, 2), dtype=torch.float64)
    expected = scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True
    )
    out, _ = _reference.attention(q, k, v, causal=True, align="top_left")
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_packed_reference_is_each_sequence_alone():
    q_lengths, k_lengths = [3, 0, 9, 4], [5, 2, 6, 0]
    q, k, v, layout = packed(q_lengths, k_lengths)
    out, lse = _reference.attention(q, k, v, causal=True, **layout)
    alone = [
        _reference.attention(*(x[None] for x in sequence), causal=True)
        for sequence in zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), strict=True)
    ]
    torch.testing.assert_close(out, torch.cat([part[0] for part, _ in alone]))
    torch.testing.assert_close(lse, torch.cat([part[0] for _, part in alone], -1))


@pytest.mark.parametrize(
    ("dtype", "nudge"), [(torch.bfloat16, 0.1), (torch.float16, 0.02), (torch.float32, 1e-4)]
)
def test_rule_accepts_rounding_and_nothing_more(dtype, nudge):
    q, k, v = batched(1, 60, 50, dtype=dtype)
    exact_out, exact_lse = _reference.attention(q, k, v, causal=True)

    def judge(out_error=0.0, lse_error=0.0, row=59):
        out, lse = exact_out.clone(), exact_lse.clone()
        out[0, row, 1, 5] += out_error
        lse[0, 1, row] += lse_error
        assert_accurate(out.to(dtype), q, k, v, lse=lse.float(), causal=True)

    judge()
    for error in (nudge, math.nan, math.inf):
        with pytest.raises(AssertionError, match=r"out\[0, 59, 1, 5\]"):
            judge(out_error=error)
    for error in (1e-3, math.nan, -math.inf):
        with pytest.raises(AssertionError, match=r"lse\[0, 1, 59\]"):
            judge(lse_error=error)
    with pytest.raises(AssertionError, match="a row without keys"):
        judge(out_error=1e-6, row=0)
    with pytest.raises(AssertionError, match=r"out is torch\.float64"):
        assert_accurate(exact_out, q, k, v, causal=True)


def test_rule_notices_one_key_missing_from_a_thousand():
    q, k, v = batched(1, 16, 1000)
    out, lse = _reference.attention(q, k[:, 1:], v[:, 1:])
    with pytest.raises(AssertionError):
        assert_accurate(out.bfloat16(), q, k, v, lse=lse.float())


@pytest.mark.parametrize("mask_shape", [(4, 20, 24), (2, 1, 1, 24), (20, 1), None], ids=str)
@pytest.mark.parametrize("block_scores", [2**20, 1])
def test_gradients_match_finite_differences(mask_shape, block_scores, monkeypatch):
    monkeypatch.setitem(blocks._BLOCK_SCORES, "cpu", block_scores)
    shape = {"heads": (4, 2), "sizes": (3, 2), "dtype": torch.float64}
    if mask_shape is None:
        q, k, v, options = packed([20, 18], [24, 21], **shape)
    else:
        (q, k, v), options = batched(2, 20, 24, **shape), {}
    inputs = {"q": q, "k": k, "v": v, "sinks": randn(4), "key_bias": randn(*k.shape[:-2])}
    if mask_shape is not None:
        inputs["mask"] = randn(*mask_shape)
    inputs = {name: x.double() for name, x in inputs.items()}
    options |= {
        "scale": -0.7, "window": (5, 2), "softcap": 1.5, "alibi_slopes": randn(4),
        "key_mask": coin(*k.shape[:-2], heads=0.8), "dropout": 0.3, "keep": coin(2, 4, 20, 24),
        "seqlens_q": lengths([20, 17]), "seqlens_k": lengths([24, 19]),
    }  # fmt: skip
    d_out, d_lse = (torch.randn_like(x) for x in _reference.attention(**inputs, **options))

    def loss(name, step):
        out, lse = _reference.attention(**inputs | {name: inputs[name] + step}, **options)
        return (out * d_out).sum() + (lse.nan_to_num(neginf=0) * d_lse).sum()

    gradients = _reference.gradients(d_out, d_lse=d_lse, **inputs, **options)
    assert gradients.keys() == inputs.keys()
    for name, gradient in gradients.items():
        step = 1e-6 * torch.randn_like(gradient)
        change = (loss(name, step) - loss(name, -step)) / 2
        assert (gradient * step).sum().item() == pytest.approx(change.item(), rel=1e-6), name


def test_dropout_scales_the_weights_that_it_keeps():
    q, k, v = batched(1, 6, 9, heads=(1, 1), dtype=torch.float64)
    keep = coin(1, 1, 6, 9)
    out, lse = _reference.attention(q, k, v, dropout=0.2, keep=keep)
    scores = q[0, :, 0] @ k[0, :, 0].T / 8
    torch.testing.assert_close(out[0, :, 0], (scores.softmax(-1) * keep[0, 0] / 0.8) @ v[0, :, 0])
    torch.testing.assert_close(lse[0, 0], scores.logsumexp(-1))


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize(
    ("dtype", "nudge"), [(torch.bfloat16, 0.2), (torch.float16, 0.03), (torch.float32, 1e-4)]
)
def test_gradient_rule_accepts_rounding_and_nothing_more(dtype, nudge, name):
    q, k, v = batched(2, 60, 60, dtype=dtype)
    d_out = torch.randn_like(q)
    options = {"causal": True, "seqlens_q": lengths([60, 50]), "seqlens_k": lengths([60, 50])}
    exact = _reference.gradients(d_out, q, k, v, **options)[name]

    def judge(error, batch=0):
        gradient = exact.clone()
        gradient[batch, 55, 0, 5] += error
        assert_gradients_accurate({name: gradient.to(dtype)}, d_out, q, k, v, **options)

    judge(0)
    for error in (nudge, math.nan, math.inf):
        with pytest.raises(AssertionError, match=rf"d_{name}\[0, 55, 0, 5\]"):
            judge(error)
    with pytest.raises(AssertionError, match="takes no part"):
        judge(1e-7, batch=1)
    with pytest.raises(AssertionError, match=rf"d_{name} is torch\.float64"):
        assert_gradients_accurate({name: exact}, d_out, q, k, v, **options)


@pytest.mark.parametrize("name", ["q", "k", "v", "key_bias"])
def test_gradient_rule_notices_a_tile_of_scores_missing(name):
    q, k, v = batched(1, 512, 512, heads=(1, 1))
    d_out, options = torch.randn_like(q), {"causal": True, "key_bias": randn(1, 512)}
    mask = torch.ones(512, 512, dtype=torch.bool)
    mask[448:, 384:448] = False
    wrong = _reference.gradients(d_out, q, k, v, mask=mask, **options)[name]
    wrong = wrong.to(torch.float32 if name == "key_bias" else q.dtype)
    with pytest.raises(AssertionError, match="exceeds"):
        assert_gradients_accurate({name: wrong}, d_out, q, k, v, **options)
