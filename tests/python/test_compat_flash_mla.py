"""The FlashMLA drop-in."""

import math

import pytest
import torch

import attentile
from attentile._reference import assert_accurate, assert_gradients_accurate
from attentile.compat import flash_mla
from compat_caches import scattered, with_dead_slots
from harness import HALF_TYPES, assert_same, gpu_only, lengths, packed, randn


def native_lse(lse):
    assert not lse.isneginf().any()
    return lse.masked_fill(lse.isposinf(), -math.inf)


def decode_call(used, queries=1, heads=(8, 1), width=576, dtype=torch.bfloat16):
    """The arguments, and the attention that they stand for."""
    used = lengths(used)
    q = randn(len(used), queries, heads[0], width, dtype=dtype)
    cache = with_dead_slots(randn(len(used), 128, heads[1], width, dtype=dtype), used)
    (pool,), table = scattered([cache], 64)
    table[used <= 64, 1] = 2**30
    metadata, num_splits = flash_mla.get_mla_metadata(used, queries * heads[0], heads[1])
    arguments = {"q": q, "k_cache": pool, "block_table": table, "cache_seqlens": used}
    arguments |= {"head_dim_v": 512, "tile_scheduler_metadata": metadata, "num_splits": num_splits}
    return arguments, {"q": q, "k": cache, "v": cache[..., :512], "seqlens_k": used}


@pytest.mark.parametrize(
    ("shape", "causal", "scale"),
    [
        ({}, False, None),
        ({"queries": 2, "dtype": HALF_TYPES[1]}, False, 0.135),
        ({"queries": 3, "heads": (16, 2)}, True, None),
        ({"queries": 2, "width": 512}, True, None),
    ],
)
def test_decode(shape, causal, scale):
    arguments, problem = decode_call([70, 0, 1], **shape)
    options = {"causal": True} if causal else {}
    out, lse = flash_mla.flash_mla_with_kvcache(**arguments, softmax_scale=scale, **options)
    assert_accurate(out, lse=native_lse(lse), causal=causal, scale=scale, **problem)
    assert lse[1].isposinf().all()


def test_metadata_is_filled_at_first_use_and_never_makes_a_result_wrong():
    first, _ = decode_call([128, 3])
    metadata = first["tile_scheduler_metadata"]
    assert not metadata.have_initialized
    first["q"].requires_grad_()
    assert not flash_mla.flash_mla_with_kvcache(**first)[0].requires_grad
    schedule = metadata.tile_scheduler_metadata
    assert metadata.have_initialized and schedule.dtype == torch.int32

    reused = {"tile_scheduler_metadata": metadata}
    second, problem = decode_call([5, 100])
    assert_accurate(flash_mla.flash_mla_with_kvcache(**second | reused)[0], **problem)
    assert metadata.tile_scheduler_metadata is schedule
    with pytest.raises(ValueError, match="first used with a batch of 2; one of 1"):
        flash_mla.flash_mla_with_kvcache(**decode_call([5])[0] | reused)


@gpu_only
def test_one_graph_serves_other_lengths():
    captured, _ = decode_call([1, 2])
    flash_mla.flash_mla_with_kvcache(**decode_call([1, 2])[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = flash_mla.flash_mla_with_kvcache(**captured)
    later, problem = decode_call([128, 70])
    for name in ("q", "k_cache", "block_table", "cache_seqlens"):
        captured[name].copy_(later[name])
    graph.replay()
    assert_accurate(out, lse=lse, **problem)


SECOND_CACHE = ["extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[(name, torch.zeros(1), ValueError) for name in SECOND_CACHE],
        ("attn_sink", torch.zeros(8), ValueError),
        ("topk_length", torch.zeros(1), ValueError),
        ("is_fp8_kvcache", True, NotImplementedError),
        ("num_splits", torch.zeros(2), ValueError),
        ("tile_scheduler_metadata", torch.zeros(2), TypeError),
        ("block_table", None, TypeError),
        ("cache_seqlens", None, TypeError),
    ],
)
def test_decode_names_what_it_refuses(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        flash_mla.flash_mla_with_kvcache(**decode_call([5])[0] | {name: value})


def test_decode_into_out():
    arguments, problem = decode_call([5])
    out = torch.empty_like(problem["q"][..., :512])
    assert flash_mla.flash_mla_with_kvcache(**arguments, out=out)[0] is out
    assert_accurate(out, **problem)


@pytest.mark.parametrize("form", ["func", "kvpacked_func", "qkvpacked_func"])
@pytest.mark.parametrize(("causal", "scale"), [(False, None), (True, 0.135)])
def test_prefill(form, causal, scale):
    q_lengths = [5, 0, 33]
    k_lengths = q_lengths if form == "qkvpacked_func" else [2, 4, 40]
    *inputs, layout = packed(q_lengths, k_lengths, heads=(2, 2), sizes=(192, 128))
    q, k, v = (x.requires_grad_() for x in inputs)
    bounds = *layout.values(), 33, 40
    if form == "func":
        leading = q, k, v, *bounds
    elif form == "kvpacked_func":
        leading = q, torch.cat([k, v], -1), *bounds, 192
    else:
        leading = torch.cat([q, k, v], -1), bounds[0], 33, 192
    out, lse = getattr(flash_mla, f"flash_attn_varlen_{form}")(*leading, 0.0, scale, causal)

    assert lse.shape == (38, 2) and lse.stride(0) == 1
    options = {"causal": causal, "scale": scale, **layout}
    assert_accurate(out, q, k, v, lse=native_lse(lse).T, **options)
    d_out = torch.randn_like(out)
    gradients = dict(zip("qkv", torch.autograd.grad(out, (q, k, v), d_out), strict=True))
    assert_gradients_accurate(gradients, d_out, q, k, v, **options)


def test_prefill_dropout():
    q, k, v, layout = packed([9], [9], sizes=(192, 128))
    torch.manual_seed(1)
    out, _ = flash_mla.flash_attn_varlen_func(q, k, v, *layout.values(), 9, 9, 0.3)
    torch.manual_seed(1)
    assert_same(out, attentile.attention(q, k, v, dropout=0.3, **layout))


@pytest.mark.parametrize("head_dim_qk", [0, 64])
def test_prefill_needs_channels_for_each_part(head_dim_qk):
    qkv, bounds = randn(4, 2, 128, dtype=torch.bfloat16), lengths([0, 4])
    with pytest.raises(ValueError, match=f"head_dim_qk is {head_dim_qk}"):
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, bounds, 4, head_dim_qk)
