"""The FlashMLA drop-in's sparse prefill and decode."""

import math

import pytest
import torch

from attentile._reference.sparse import assert_sparse_accurate, keys_at, largest_logits
from attentile.compat import flash_mla
from harness import lengths, randn
from sparse_inputs import problem
from v4_inputs import picks, queries, stored


def assert_as_flash_mla(out, lse, inputs, *, sinks, **options):
    """`lse` has the tokens last. It leaves the sinks out, and is +inf where there are no keys."""
    assert not lse.isneginf().any() and lse.isposinf().any()
    whole = lse.masked_fill(lse.isposinf(), -math.inf).logaddexp(sinks[:, None])
    assert_sparse_accurate(out, *inputs, lse=whole, sinks=sinks, **options)


def decode_call(form="fp8", tokens=(3, 2), entries=70):
    q, cache, indices = problem(tokens, entries, 8, form, pool=(3, 64, 1))
    return {
        "q": q, "k_cache": cache, "block_table": None, "cache_seqlens": None, "head_dim_v": 512,
        "tile_scheduler_metadata": flash_mla.get_mla_metadata()[0],
        "is_fp8_kvcache": form == "fp8", "indices": indices,
    }  # fmt: skip


@pytest.mark.parametrize("entries", [60, 500], ids=["whole", "split"])
def test_prefill(kernel, entries, monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "12")
    q, kv, indices = inputs = problem((3,), entries, pool=(150, 1), **kernel)
    indices[:, 1::9] = 150
    used, sinks = lengths([entries, 0, 17]), 3 + randn(kernel["heads"])
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices[:, None], 0.135, attn_sink=sinks, topk_length=used
    )
    assert lse.is_contiguous() and max_logits.is_contiguous()
    assert_as_flash_mla(out, lse.T, inputs, sinks=sinks, lengths=used, scale=0.135)
    expected = largest_logits(*inputs, lengths=used, scale=0.135).float()
    torch.testing.assert_close(max_logits, expected, rtol=2**-16, atol=2**-16)


def test_an_infinite_sink_leaves_the_lse_alone():
    q, kv, indices = problem((1,), 9, 2, width=512, pool=(5, 1))
    sinks = torch.tensor([math.inf, -math.inf], device=q.device)
    given = torch.empty_like(q)
    out, _, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices[:, None], 0.1, 512, sinks, out=given
    )
    plain_out, _, plain_lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices[:, None], 0.1)
    assert out is given and lse.equal(plain_lse)
    assert not out[:, 0].any() and out[:, 1].equal(plain_out[:, 1])


@pytest.mark.parametrize("form", ["fp8", "bf16"])
def test_decode(form):
    call = decode_call(form)
    call["indices"][0, 1] = call["indices"][:, :, ::5] = -1
    used, sinks = lengths([70, 3, 66]), 3 + randn(8)
    out, lse = flash_mla.flash_mla_with_kvcache(**call, attn_sink=sinks, topk_length=used)
    assert lse.shape == (3, 8, 2) and lse.is_contiguous()
    inputs = call["q"], call["k_cache"], call["indices"]
    assert_as_flash_mla(out, lse, inputs, sinks=sinks, lengths=used)


def two_list_call(form, heads):
    return decode_call(form) | {
        "q": queries(form, 3, 2, heads), "k_cache": stored(randn(3, 64, 512), form)[:, :, None],
        "indices": picks(192, 3, 2, 70), "topk_length": lengths([70, 0, 5]),
        "extra_k_cache": stored(randn(20, 2, 512), form)[:, :, None],
        "extra_indices_in_kvcache": picks(40, 3, 2, 100), "extra_topk_length": lengths([9, 0, 100]),
    }  # fmt: skip


@pytest.mark.memcheck
def test_decode_with_an_extra_cache(v4_kernel):
    call, sinks = two_list_call(*v4_kernel), 3 + randn(v4_kernel[1])
    out, lse = flash_mla.flash_mla_with_kvcache(**call, attn_sink=sinks)
    keys, lists = [], []
    for names in (
        ("k_cache", "indices", "topk_length"),
        ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
    ):
        cache, indices, used = (call[name] for name in names)
        slots, places = cache.shape[:2].numel(), torch.arange(indices.shape[-1], device=used.device)
        counts = (indices >= 0) & (indices < slots) & (places < used[:, None, None])
        lists.append(torch.where(counts, indices + sum(map(len, keys)), -1))
        keys.append(keys_at(cache, torch.arange(slots, device=used.device)))
    assert_as_flash_mla(out, lse, (call["q"], torch.cat(keys), torch.cat(lists, -1)), sinks=sinks)


def test_decode_from_one_584_byte_cache():
    call = {name: x for name, x in two_list_call("fp8", 8).items() if "extra" not in name}
    sinks = randn(8)
    out, lse = flash_mla.flash_mla_with_kvcache(**call, attn_sink=sinks)
    inputs = call["q"], call["k_cache"], call["indices"]
    assert_as_flash_mla(out, lse, inputs, sinks=sinks, lengths=call["topk_length"])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("extra_k_cache", lambda _: None),
        ("extra_k_cache", lambda cache: cache[..., :512].bfloat16()),
        ("extra_indices_in_kvcache", lambda _: None),
        ("extra_indices_in_kvcache", lambda indices: indices[:2]),
        ("extra_topk_length", lambda used: used[:2]),
    ],
)
def test_decode_names_a_bad_extra_argument(name, change):
    call = two_list_call("fp8", 8)
    with pytest.raises(ValueError, match=f"^{name} "):
        flash_mla.flash_mla_with_kvcache(**call | {name: change(call[name])})


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("causal", lambda _: True, ValueError),
        ("head_dim_v", lambda _: 256, ValueError),
        ("is_fp8_kvcache", lambda _: False, ValueError),
        ("indices", lambda indices: indices[:, 0], ValueError),
        ("k_cache", lambda cache: cache[..., :584], ValueError),
        ("tile_scheduler_metadata", lambda _: None, TypeError),
    ],
)
def test_decode_names_what_it_refuses(name, change, error):
    call = decode_call()
    with pytest.raises(error, match=f"^{name.removeprefix('k_')} "):
        flash_mla.flash_mla_with_kvcache(**call | {name: change(call.get(name))})


@pytest.mark.parametrize("name", ["q", "kv", "indices", "d_v"])
def test_prefill_names_what_it_refuses(name):
    q, kv, indices = problem(pool=(5, 1))
    good = {"q": q, "kv": kv, "indices": indices[:, None], "sm_scale": 0.1}
    bad = {"q": q[None], "kv": kv.expand(-1, 2, -1), "indices": indices, "d_v": 576}
    with pytest.raises(ValueError, match=f"^{name} "):
        flash_mla.flash_mla_sparse_fwd(**good | {name: bad[name]})
