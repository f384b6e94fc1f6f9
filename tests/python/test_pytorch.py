"""Life inside PyTorch: the registered operators, torch.compile and autocast."""

import pytest
import torch

import attentile
from attentile import _ops
from harness import (
    DEVICE,
    ON_GPU,
    assert_same,
    batched,
    check,
    coin,
    compiled,
    lengths,
    packed,
    randn,
    run,
)
from refusals import OPERATOR_REFUSAL

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
def test_opcheck(is_packed, return_lse):
    if is_packed:
        *inputs, options = packed([9, 20], [30, 4], sizes=(20, 12))
    else:
        inputs, options = batched(2, 9, 30), {"mask": coin(9, 30), "sinks": randn(2)}
    options |= {"return_lse": return_lse, "causal": True, "window_left": 5}
    torch.library.opcheck(_ops.attention, tuple(inputs), options)
    out = torch.zeros_like(_ops.attention(*inputs, **options)[0])
    torch.library.opcheck(_ops.attention_out, (out, *inputs), options)


def test_compile_with_every_batched_option():
    q, k, v = batched(2, 20, 40, heads=(4, 2), sizes=(20, 12))
    options = {
        "scale": 0.2, "window": (25, None), "align": "top_left", "chunk": 32, "softcap": 4.0,
        "sinks": randn(4), "alibi_slopes": randn(4), "key_mask": coin(2, 40),
        "key_bias": randn(2, 40), "mask": coin(20, 40), "q_offset": 3, "k_offset": 1,
        "seqlens_q": lengths([20, 7]), "seqlens_k": lengths([40, 33], torch.int64),
        "max_seqlen_k": 40, "sm_margin": 1, "causal": True,
    }  # fmt: skip
    assert_same(compiled(run)(q, k, v, **options), check(q, k, v, **options))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_dynamic_shapes_compile_once():
    def step(q, k, v, offset, layout):
        return run(q, k, v, causal=True, q_offset=offset, max_seqlen_q=q.shape[0], **layout)

    dynamic = compiled(step, dynamic=True)
    for offset, sequences in [(3, [20, 30]), (9, [70, 1, 40, 8]), (5, [9, 9, 200, 0, 1])]:
        *inputs, layout = packed(sequences, [n + 11 for n in sequences], heads=(4, 2))
        assert_same(dynamic(*inputs, offset, layout), step(*inputs, offset, layout))


def test_compile_with_a_tensor_for_max_seqlen():
    q, k, v, layout = packed([9, 20], [30, 4])
    result = compiled(run)(q, k, v, max_seqlen_q=lengths(20), **layout)
    assert_same(result, check(q, k, v, **layout))


def test_append_and_decode():
    def decode(q, cache, new, used):
        cache[torch.arange(2, device=DEVICE), used - 1] = new
        return run(q, cache, cache, seqlens_k=used)

    q, cache, _ = batched(2, 1, 50)
    step, eager_cache = compiled(decode), cache.clone()
    for length in (10, 11, 50):
        new, used = randn(2, 1, 64, dtype=q.dtype), lengths([length - 9, length])
        assert_same(step(q, cache, new, used), decode(q, eager_cache, new, used))


def test_inductor():
    """Nothing but attention is in the graph, since generating other kernels takes long."""

    def two_layers(q, k, v, used):
        out, lse = run(q, k, v, seqlens_k=used)
        return attentile.attention(out.transpose(1, 2), k, v, causal=True), lse

    step = compiled(two_layers, backend="inductor", mode="reduce-overhead" if ON_GPU else None)
    q, k, v = batched(2, 3, 50)
    for length in (10, 30, 50, 49):
        used = lengths([50, length])
        assert_same(step(q, k, v, used), two_layers(q, k, v, used))


def test_compile_with_out():
    q, k, v = batched(2, 20, 40)
    buffer = q.new_zeros(2, 30, 2, 64)
    result = compiled(lambda buffer: run(q, k, v, out=buffer[:, 10:]))(buffer)
    assert_same(result, check(q, k, v))
    assert_same(buffer[:, 10:], result[0])
    assert not buffer[:, :10].any()


def test_compiled_call_raises_the_eager_error():
    q, k, v = batched(2, 5, 7)
    with pytest.raises(OPERATOR_REFUSAL, match=r"v has shape \[2, 6, 1, 64\]"):
        compiled(run)(q, k, v[:, :6])
    with pytest.raises(OPERATOR_REFUSAL, match=r"q has shape \[2, 64\]"):
        compiled(run)(q[0, 0], k, v)


def test_meta_tensors_give_shapes():
    out, lse = run(*(x.to("meta") for x in batched(2, 5, 7, sizes=(64, 24))))
    assert (out.shape, out.dtype, out.is_meta) == ((2, 5, 2, 24), torch.bfloat16, True)
    assert (lse.shape, lse.dtype) == ((2, 2, 5), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autocast(dtype, wrap):
    q, k, v = batched(1, 20, 40, dtype=torch.float32)
    v, mask = v.bfloat16(), randn(20, 40)
    with torch.autocast(DEVICE.type, dtype):
        assert attentile.is_supported(q, k, v, mask=mask)
        result = wrap(run)(q, k, v, mask=mask)
    assert_same(result, check(q.to(dtype), k.to(dtype), v.to(dtype), mask=mask))


def test_autocast_leaves_calls_with_out_alone():
    q, k, v = batched(1, 20, 40, dtype=torch.float16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        result = run(q, k, v, out=torch.empty_like(q))
    assert_same(result, run(q, k, v))


def test_autograd_notices_that_out_was_overwritten():
    q, k, v = batched(1, 5, 7)
    out = torch.ones_like(q)
    product = torch.ones_like(q, requires_grad=True) * out
    run(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_inference_mode():
    q, k, v = batched(2, 20, 40, sizes=(20, 12))
    expected = check(q, k, v, seqlens_k=lengths([40, 9]))
    with torch.inference_mode():
        out = torch.empty_like(expected[0])
        assert_same(run(q.clone(), k, v, seqlens_k=lengths([40, 9]), out=out), expected)
