"""The route from `scaled_dot_product_attention`, against PyTorch's own in FP64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attentile
from attentile._reference import assert_accurate
from attentile.integrations import sdpa
from harness import DEVICE, assert_same, gpu_kernels_only, randn

PYTORCHS = F.scaled_dot_product_attention
L, S = 9, 21


@pytest.fixture(autouse=True)
def registered():
    sdpa.register()
    yield
    sdpa.unregister()


def inputs(q=(2, 4), k=(2, 4), v=(2, 4), sizes=(64, 64), dtype=torch.float16):
    """The first three arguments give each tensor's leading axes."""
    shapes = (*q, L, sizes[0]), (*k, S, sizes[0]), (*v, S, sizes[1])
    return [randn(*shape, dtype=dtype) for shape in shapes]


def output_and_gradients(function, tensors, device, dtype, options):
    tensors = [x.to(device, dtype if x.is_floating_point() else x.dtype).detach() for x in tensors]
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    out = function(*tensors, **options)
    d_out = (torch.arange(out.numel()) * 37 % 16 / 8 - 1).view(out.shape).to(out)
    return [x.detach().cpu() for x in (out, *torch.autograd.grad(out, leaves, d_out))]


def check(*tensors, **options):
    """Errors may be three times PyTorch's own in the input type, plus two ulps."""
    dtype = tensors[0].dtype
    ours = output_and_gradients(F.scaled_dot_product_attention, tensors, DEVICE, dtype, options)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        theirs = output_and_gradients(PYTORCHS, tensors, "cpu", dtype, options)
        exact = output_and_gradients(PYTORCHS, tensors, "cpu", torch.float64, options)
    for x, plain, truth in zip(ours, theirs, exact, strict=True):
        assert (x.shape, x.dtype) == (plain.shape, plain.dtype)
        limit = 3 * (plain - truth).abs().max() + 2 * torch.finfo(dtype).eps * truth.abs().max()
        assert (x - truth).abs().max() <= limit
    assert_same(F.scaled_dot_product_attention(*tensors, **options).cpu(), ours[0])


def test_register_and_unregister(monkeypatch):
    monkeypatch.setattr(attentile, "attention", lambda q, *_, **__: torch.full_like(q, 7))
    sdpa.register(fallback=True)
    assert (F.scaled_dot_product_attention(*inputs()) == 7).all()
    for _ in range(2):
        sdpa.unregister()
        assert F.scaled_dot_product_attention is PYTORCHS


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(3,), (3,), (3,)],
        [(2, 4), (2, 4), (2, 4)],
        [(2, 3, 2), (2, 3, 2), (2, 3, 2)],
        [(2, 4), (1, 1), (4,)],
        [(1, 1), (2, 4), (2, 4)],
        [(2, 1, 2), (3, 1), ()],
    ],
    ids=str,
)
def test_leading_axes_broadcast_and_causal_is_top_left(leading):
    check(*inputs(*leading), is_causal=True)


def test_scale_and_odd_sizes():
    check(*inputs(sizes=(20, 12), dtype=torch.bfloat16), scale=0.4)


@pytest.mark.parametrize("heads", [(2, 2), (1, 1), (2, 3)], ids=str)
def test_grouped_heads(heads):
    check(*inputs((2, 6), (2, heads[0]), (2, heads[1])), enable_gqa=True)


@pytest.mark.parametrize("is_boolean", [False, True])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 4), (L, S)),
        ((2, 4), (2, 1, 1, S)),
        ((3,), (3, L, S)),
        ((2, 3, 2), (L, S)),
        ((2, 3, 2), (1, 1, 2, L, S)),
        ((2, 3, 2), (3, 1, L, S)),
    ],
    ids=str,
)
def test_masks(leading, shape, is_boolean):
    mask = randn(*shape, dtype=torch.float16)
    if is_boolean:
        mask = mask > 0
        mask.view(-1, S)[0] = False
    check(*inputs(leading, leading, leading), mask)


def test_causal_bias_objects():
    q, k, v = inputs()
    for bias, align in ((causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")):
        expected = attentile.attention(
            *(x.transpose(1, 2) for x in (q, k, v)), causal=True, align=align
        )
        assert_same(F.scaled_dot_product_attention(q, k, v, bias(L, S)), expected.transpose(1, 2))
    with pytest.raises(ValueError, match="CausalBias for 3 queries"):
        F.scaled_dot_product_attention(q, k, v, causal_lower_right(3, S))


def test_dropout():
    q, k, v = inputs()
    torch.manual_seed(1)
    out = F.scaled_dot_product_attention(q, k, v, None, 0.3)
    torch.manual_seed(1)
    expected = attentile.attention(*(x.transpose(1, 2) for x in (q, k, v)), dropout=0.3)
    assert_same(out, expected.transpose(1, 2))
    assert not F.scaled_dot_product_attention(q, k, v, dropout_p=1.0).any()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_output_is_laid_out_like_the_query(needs_gradient):
    q, k, v = inputs()
    for query in (q, q.transpose(1, 2).contiguous().transpose(1, 2)):
        out = F.scaled_dot_product_attention(query.requires_grad_(needs_gradient), k, v)
        assert out.stride() == query.stride()


def test_empty_inputs():
    q, k, v = inputs()
    assert F.scaled_dot_product_attention(q[:0], k[:0], v[:0]).shape == (0, 4, L, 64)
    assert_same(F.scaled_dot_product_attention(q, k[:, :, :0], v[:, :, :0]), torch.zeros_like(q))


def test_autocast():
    tensors = inputs(dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = F.scaled_dot_product_attention(*tensors)
    assert_same(out, F.scaled_dot_product_attention(*(x.bfloat16() for x in tensors)))


def test_multihead_attention_takes_the_route(monkeypatch):
    layer = torch.nn.MultiheadAttention(128, 2, device=DEVICE, dtype=torch.float16)
    x = randn(L, 2, 128, dtype=torch.float16)
    unfused, _ = layer(x, x, x, need_weights=True)
    calls, attention = [], attentile.attention
    monkeypatch.setattr(
        attentile, "attention", lambda *a, **k: calls.append(k) or attention(*a, **k)
    )
    torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], unfused, rtol=0, atol=2**-8)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("make_inputs", "reason"),
    [
        (lambda: inputs(dtype=torch.float64), "float64"),
        (lambda: inputs(sizes=(584, 64)), "584"),
        pytest.param(lambda: inputs(dtype=torch.float32), "32", marks=gpu_kernels_only),
    ],
)
def test_unserved_calls_raise_unless_fallback_is_asked_for(make_inputs, reason):
    tensors = make_inputs()
    with pytest.raises(NotImplementedError, match=f"{reason}.*fallback=True"):
        F.scaled_dot_product_attention(*tensors)
    sdpa.register(fallback=True)
    options = {"is_causal": True, "scale": 0.3}
    assert_same(F.scaled_dot_product_attention(*tensors, **options), PYTORCHS(*tensors, **options))


def test_wide_heads_are_served_without_dropout():
    tensors = [x.requires_grad_() for x in inputs(sizes=(512, 512))]
    out = F.scaled_dot_product_attention(*tensors)
    assert out.requires_grad
    assert_accurate(*(x.detach().transpose(1, 2) for x in (out, *tensors)))
    with pytest.raises(NotImplementedError, match=r"with dropout.*fallback=True"):
        F.scaled_dot_product_attention(*tensors, dropout_p=0.1)


def test_nested_tensors_are_refused():
    x = torch.nested.nested_tensor([randn(3, 2, 8), randn(5, 2, 8)], layout=torch.jagged)
    with pytest.raises(NotImplementedError, match="query is a nested"):
        F.scaled_dot_product_attention(x, x, x)


def test_fallback_keeps_a_causal_bias():
    sdpa.register(fallback=True)
    tensors = inputs(dtype=torch.float64)
    visible = torch.ones(L, S, dtype=torch.bool, device=DEVICE).tril(S - L)
    out = F.scaled_dot_product_attention(*tensors, causal_lower_right(L, S))
    assert_same(out, PYTORCHS(*tensors, visible))


def test_mistakes_raise_even_with_fallback():
    sdpa.register(fallback=True)
    with pytest.raises(ValueError, match=r"\[4, 2, 2\] heads.*enable_gqa"):
        F.scaled_dot_product_attention(*inputs(k=(2, 2), v=(2, 2)))
    with pytest.raises(ValueError, match=r"\[4, 3, 3\] heads"):
        F.scaled_dot_product_attention(*inputs(k=(2, 3), v=(2, 3)), enable_gqa=True)
    with pytest.raises(ValueError, match="query has shape"):
        F.scaled_dot_product_attention(randn(8), randn(8), randn(8))


def test_compiles_whole_with_fallback():
    def both(q, k, v):
        served = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return served, F.scaled_dot_product_attention(q.double(), k.double(), v.double())

    sdpa.register(fallback=True)
    tensors = inputs()
    served, passed_on = torch.compile(both, fullgraph=True, dynamic=True, backend="eager")(*tensors)
    assert_same((served, passed_on), both(*tensors))


def test_function_transforms_are_not_served():
    gradient = torch.func.grad(lambda *tensors: F.scaled_dot_product_attention(*tensors).sum())
    with pytest.raises(NotImplementedError, match=r"torch\.func transform.*fallback=True"):
        gradient(*inputs())


def test_exports():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v)

    # No other test has these sizes, so the back end is first asked about them while tracing.
    tensors = tuple(inputs(sizes=(24, 40)))
    program = torch.export.export(Layer(), tensors)
    assert "attentile.attention" in str(program.graph) and "explain" not in str(program.graph)
    assert_same(program.module()(*tensors), Layer()(*tensors))
