"""The backward pass of mla.sparse_attention and v4.attention."""

import math
from dataclasses import replace

import pytest
import torch

from attentile import _sparse, mla, v4
from attentile._bench.catalogue import select_rows
from attentile._bench.operator_runner import run_operator
from attentile._reference import sparse, v4_attention
from attentile._reference.sparse_backward import assert_listed_gradients_accurate
from gradients import both_modes, leave_junk_in_freed_memory, random_d_lse
from harness import (
    DEVICE,
    ON_CPU,
    assert_same,
    coin,
    compiled,
    cpu_only,
    every_dtype,
    gpu_only,
    lengths,
    not_emulated,
    randn,
    starts,
)
from layouts import LAYOUTS
from sparse_inputs import FORMATS, problem
from v4_inputs import picks, queries, serving

DIFFERENTIABLE = ("q", "cache", "kv", "compressed", "sinks")


def listed(*shape, **options):
    return dict(zip(("q", "cache", "indices"), problem(*shape, **options), strict=True))


def small(**options):
    return listed(**{"tokens": (3,), "entries": 9, "heads": 4, "pool": (2, 4)} | options)


def rotary_table(positions, dtype=torch.float32):
    angles = 3 * randn(positions, 32)
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


def layer(batch=2, tokens=9, keys=9, heads=4, ratio=4, form="bf16"):
    call = {"q": queries(form, batch, tokens, heads), "kv": queries(form, batch, keys)}
    call |= {"sinks": randn(heads), "rotary_table": rotary_table(keys + 40), "window": 5}
    if ratio:
        call |= {"compressed": queries(form, batch, (keys + 40) // ratio), "ratio": ratio}
    return call


def attend(**call):
    return (v4.attention if "kv" in call else mla.sparse_attention)(**call, return_lse=True)


def random_d_out(q):
    return randn(*q.shape[:-1], 512, dtype=q.dtype)


def differentiate(call, d_out, d_lse=None, *, attend=attend, **options):
    leaves = {name: call[name].detach().requires_grad_() for name in DIFFERENTIABLE if name in call}
    results = attend(**call | leaves, **options)
    used = [pair for pair in zip(results, (d_out, d_lse), strict=True) if pair[1] is not None]
    outputs, output_gradients = zip(*used, strict=True)
    leave_junk_in_freed_memory(leaves.values())
    gradients = torch.autograd.grad(outputs, list(leaves.values()), output_gradients)
    return dict(zip(leaves, gradients, strict=True))


def check(call, d_out=..., d_lse=..., **options):
    d_out = random_d_out(call["q"]) if d_out is ... else d_out
    d_lse = random_d_lse(call["q"]) if d_lse is ... else d_lse
    gradients = differentiate(call, d_out, d_lse, **options)
    reference = v4_attention if "kv" in call else sparse
    assert_listed_gradients_accurate(reference.written_out, gradients, d_out, d_lse, **call)
    return gradients


@pytest.mark.memcheck
@every_dtype
@pytest.mark.parametrize("width", [512, 576])
def test_lists_with_gaps_and_repeats(dtype, width):
    form = next(name for name, value in FORMATS.items() if value == dtype)
    call = listed((2, 2), entries=135, heads=20, form=form, width=width, pool=(5, 16))
    junk = torch.randint(-3, 3, call["indices"].shape, device=DEVICE) * (2**29) - 1
    call["indices"] = call["indices"].where(coin(2, 2, 135, heads=0.8), junk.int())
    check(call | {"sinks": randn(20), "lengths": lengths([[135, 0], [64, 300]]), "scale": 0.07})


@pytest.mark.parametrize(("heads", "entries"), [(1, 1), (64, 64), (65, 65), (130, 20)])
def test_sizes_around_a_tile(heads, entries):
    check(listed((2,), entries=entries, heads=heads, width=512, pool=(40,)))


@pytest.mark.memcheck
@both_modes
def test_tokens_of_several_rounds_share_slots(deterministic):
    # The emulator takes these in three rounds or more. Each slot is missing from some of them.
    call = listed((20,), entries=330, heads=2, pool=(70,))
    call["indices"] = call["indices"] % 20 + 2 * torch.arange(20, device=DEVICE)[:, None]
    check(call | {"lengths": lengths([70, 3, 25, 40] * 5)}, deterministic=deterministic)


@pytest.mark.parametrize("operator", ["sparse", "v4"])
def test_padding_may_have_nan_for_its_gradient(operator):
    if operator == "v4":
        call = layer(1, ratio=0) | {"q": queries("bf16", 3, 4), "cu_seqlens_q": starts([2])}
    else:
        call = small() | {"sinks": randn(4)}
        call["indices"][2] = -1
    d_out, d_lse = random_d_out(call["q"]), random_d_lse(call["q"])
    expected = check(call, d_out, d_lse, deterministic=True)
    d_out[2] = math.nan
    assert_same(differentiate(call, d_out, d_lse, deterministic=True), expected)


@pytest.mark.parametrize("make_call", [small, layer])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_autocast_follows_a_16_bit_cache(make_call, stored):
    call = make_call()
    caches = [name for name in ("cache", "kv", "compressed") if name in call]
    given = call | {"q": call["q"].float()} | {name: call[name].to(stored) for name in caches}
    dtype = torch.float16 if stored == torch.float32 else stored
    cast = call | {name: call[name].to(dtype) for name in ("q", *caches)}
    d_out = random_d_out(cast["q"])
    with torch.autocast(DEVICE.type, torch.float16):
        results = attend(**given)
        gradients = differentiate(given, d_out, deterministic=True)
    assert_same(results, attend(**cast))
    expected = differentiate(cast, d_out, deterministic=True)
    assert_same(gradients, {name: x.to(given[name].dtype) for name, x in expected.items()})


@pytest.mark.memcheck
def test_unlisted_slots_may_hold_nan_and_get_zero():
    call = listed((3,), entries=70, heads=4, pool=(3, 8, 1))
    call["indices"] = (call["indices"] | 1).masked_fill(coin(3, 70), -1)
    call["indices"][1] = -1
    call["indices"][:, 66:], call["lengths"] = 0, lengths([66] * 3)
    call["cache"][:, ::2] = call["q"][1] = math.nan
    gradients = check(call)
    assert not gradients["cache"][:, ::2].any() and not gradients["q"][1].any()


@pytest.mark.parametrize(
    "empty", [{"tokens": (0,)}, {"tokens": (0, 2)}, {"entries": 0}, {"heads": 0}, {"pool": (0, 4)}],
    ids=str,
)  # fmt: skip
def test_empty_calls_have_gradients_of_zero(empty):
    call = small(**empty)
    call["sinks"] = randn(call["q"].shape[-2])
    gradients = differentiate(call, random_d_out(call["q"]))
    assert_same(gradients, {name: torch.zeros_like(call[name]) for name in gradients})


def test_either_output_alone():
    call = small() | {"sinks": randn(4, dtype=torch.bfloat16)}
    check(call, d_out=None)
    check(call, d_lse=None)


def test_infinite_sinks():
    call = small() | {"sinks": torch.tensor([math.inf, -math.inf] * 2, device=DEVICE)}
    d_out = random_d_out(call["q"])
    gradients = differentiate(call, d_out)
    assert not gradients.pop("sinks").any() and not gradients["q"][:, ::2].any()
    odd = {"q": call["q"][:, 1::2], "cache": call["cache"], "indices": call["indices"]}
    gradients["q"] = gradients["q"][:, 1::2]
    assert_listed_gradients_accurate(sparse.written_out, gradients, d_out[:, 1::2], **odd)


@pytest.mark.parametrize("layout", ["heads first", "every other element", "offset by 1"])
def test_layouts_equal_the_clean_call(layout):
    call = small(tokens=(2, 2))
    d_out, d_lse = random_d_out(call["q"]), random_d_lse(call["q"])
    expected = differentiate(call, d_out, d_lse, deterministic=True)
    call |= {"q": LAYOUTS[layout](call["q"]), "cache": LAYOUTS["rows padded by 8"](call["cache"])}
    call["indices"] = call["indices"].long()
    d_out, d_lse = LAYOUTS[layout](d_out), LAYOUTS[layout](d_lse)
    assert_same(differentiate(call, d_out, d_lse, deterministic=True), expected)


def test_backward_of_a_sum():
    call = small()
    expected = check(call, torch.ones_like(random_d_out(call["q"])), None, deterministic=True)
    mla.sparse_attention(
        call["q"], call["cache"].requires_grad_(), call["indices"], deterministic=True
    ).sum().backward()
    assert_same(call["cache"].grad, expected["cache"])


def test_deterministic_mode_adds_in_one_order(monkeypatch):
    # Large terms cancel in pairs, so what is left of the small ones depends on the order.
    call = listed((3,), entries=40, heads=2, width=512, pool=(2,))
    d_out = random_d_out(call["q"])
    call["q"][2], call["indices"][2] = call["q"][0], call["indices"][0]
    d_out[0] *= 2**20
    d_out[2] = -d_out[0]
    results = []
    for seed in range(4):
        monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", str(seed))
        results.append(differentiate(call, d_out, deterministic=True, num_splits=1))
    assert_same(results[1:], results[:1] * 3)


@cpu_only
def test_threads_and_instruction_sets(monkeypatch):
    call = listed((9,), entries=60, heads=37, form="fp32", pool=(30,)) | {"sinks": randn(37)}
    d_out, threads = random_d_out(call["q"]), torch.get_num_threads()
    for name in ("baseline", "avx2", "avx512"):
        monkeypatch.setenv("ATTENTILE_CPU_ISA", name)
        expected = check(call, d_out, None)
        try:
            torch.set_num_threads(threads + 2)
            assert_same(differentiate(call, d_out), expected)
        finally:
            torch.set_num_threads(threads)


@gpu_only
@pytest.mark.parametrize(("heads", "width", "entries"), [(64, 512, 640), (128, 576, 2048)])
def test_real_sizes(heads, width, entries):
    # Most tokens have no gradient, which spares the reference. They still fill several rounds.
    call = listed((2000,), entries=entries, heads=heads, width=width, pool=(64, 64))
    chosen = torch.arange(0, 2000, 133, device=DEVICE)
    d_out = torch.zeros_like(random_d_out(call["q"]))
    d_out[chosen] = random_d_out(call["q"][chosen])
    gradients = differentiate(call, d_out)
    gradients["q"] = gradients["q"][chosen]
    few = call | {"q": call["q"][chosen], "indices": call["indices"][chosen]}
    assert_listed_gradients_accurate(sparse.written_out, gradients, d_out[chosen], **few)
    d_out = random_d_out(call["q"])
    assert_same(*(differentiate(call, d_out, deterministic=True) for _ in range(2)))


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", ["window", "all", "selected", "slots"])
def test_v4_layers(kind):
    call = layer(tokens=3, keys=80, ratio=0 if kind == "window" else 4) | {"window": 60}
    if kind in ("selected", "slots"):
        call |= {"indices": picks(25, 2, 3, 12), "slots": kind == "slots"}
    check(call | {"k_offset": 7}, deterministic=kind == "all")


def test_v4_prefill_in_fp16_with_a_16_bit_table():
    check(layer(batch=1, form="fp16") | {"rotary_table": rotary_table(9, torch.float16)})


def test_v4_without_rotation_sinks_or_enough_keys():
    check({"q": queries("bf16", 2, 4, 3), "kv": queries("bf16", 2, 2, 1)})


@pytest.mark.memcheck
def test_v4_packed_sequences_leave_other_tokens_zero():
    call = {
        name: x[0] if name in ("q", "kv", "compressed") else x
        for name, x in layer(1, tokens=11, keys=22).items()
    }
    call["q"][0] = call["q"][10] = call["kv"][20:] = call["compressed"][4:] = math.nan
    call |= {"cu_seqlens_q": starts([3, 0, 6], first=1), "cu_seqlens_k": starts([3, 4, 13])}
    gradients = check(call | {"cu_seqlens_compressed": starts([0, 1, 3])})
    assert not gradients["q"][[0, 10]].any()


def test_v4_paged_caches():
    call = serving("bf16", [2, 2], [70, 3], 4, window=20)
    check(call | {"q": queries("bf16", 2, 2, 4), "indices": picks(17, 2, 2, 8)})


@gpu_only
@pytest.mark.parametrize("ratio", [4, 128])
def test_v4_real_sizes(ratio):
    call = layer(1, tokens=160, keys=4096, heads=64, ratio=ratio) | {"window": 128}
    check(call | ({"indices": picks(1024, 1, 160, 512)} if ratio == 4 else {}))


@gpu_only
@pytest.mark.parametrize("make_call", [small, layer])
def test_cuda_graph(make_call):
    call = make_call()
    d_out = random_d_out(call["q"])
    differentiate(call, d_out, deterministic=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = differentiate(call, d_out, deterministic=True)
    call["q"].normal_()
    graph.replay()
    assert_same(gradients, differentiate(call, d_out, deterministic=True))


@pytest.mark.skipif(not ON_CPU and DEVICE.type == "cpu", reason="the same as on the CPU")
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("make_call", [small, layer])
def test_compile(make_call):
    call = make_call() | {"deterministic": True}
    d_out, d_lse = random_d_out(call["q"]), random_d_lse(call["q"])
    expected = differentiate(call, d_out, d_lse)
    assert_same(differentiate(call, d_out, d_lse, attend=compiled(attend)), expected)


@not_emulated
def test_benchmark_row_checks_both_gradients(short_turns):
    (row,) = select_rows(["cpu-sparse-backward"])
    row = replace(row, device=DEVICE.type)
    result = run_operator(row, (), 1)
    assert (set(result.us), result.failures) == ({"attentile"}, {})
    inputs = row.make_inputs(torch.Generator(DEVICE))
    d_q, d_cache, *_ = row.contenders()["attentile"](inputs)
    for name, wrong in {"d_q": (-d_q, d_cache), "d_cache": (d_q, -d_cache)}.items():
        with pytest.raises(AssertionError, match=name):
            row.check("attentile", inputs, wrong)


def test_autograd_is_bypassed_without_need():
    call = small()
    assert attend(**call)[0].grad_fn is None
    call["q"].requires_grad_()
    with torch.no_grad():
        assert attend(**call)[0].grad_fn is None


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_derivatives_that_are_lacking_raise():
    call = small()
    q = call["q"].requires_grad_()
    for name, given in (("out", random_d_out(q)), ("workspace", q.new_empty(2**20).byte())):
        with pytest.raises(ValueError, match=f"{name} was given"):
            attend(**call, **{name: given})
    with pytest.raises(NotImplementedError, match="forward only in FP8"):
        attend(**small(form="fp8") | {"q": q})
    with pytest.raises(NotImplementedError, match="flash_mla is forward only"):
        _sparse.run(_sparse.make_call(**call)._replace(as_flash_mla=True))
    with pytest.raises(NotImplementedError, match="rotary_table requires grad"):
        attend(**layer() | {"rotary_table": rotary_table(9).requires_grad_()})
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: attend(**call | {"q": x}), (q.detach(),), (q.detach(),))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: attend(**call | {"q": x})[1].sum())(q.detach())
    (d_q,) = torch.autograd.grad(attend(**call)[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        d_q.sum().backward()
