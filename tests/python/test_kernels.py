"""Every row of the table of Hopper kernels, whether or not the planner would choose it.

The custom rows need a mask, and have no rivals, so test_custom_masks.py reaches them all.
"""

import math
import re

import pytest
import torch

import attentile
import fp8_harness
import fp8_inputs
from attentile import _fp8
from gradients import both_modes, check_gradients
from harness import (
    KERNEL_TABLE,
    ON_EMULATOR,
    ON_GPU,
    ON_PORTABLE,
    batched,
    check,
    coin,
    gpu_kernels_only,
    packed,
    randn,
)
from paging import FP8, paged, room

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def kernels(loads):
    for row in re.findall(r"^forward_kernel\((.*)\)", KERNEL_TABLE.read_text(), re.MULTILINE):
        head, value, rows, keys, q_stages, kv_stages, source, load, scores, *emulated = row.split()
        if load != loads or scores == "custom":
            continue
        for dtype in emulated if ON_EMULATOR else DTYPES:
            variant = f"q{q_stages}kv{kv_stages}_{source}_{load}_{scores}"
            name = f"{dtype}_d{head}v{value}_{rows}x{keys}_{variant}"
            marks = [pytest.mark.memcheck] if dtype == "bf16" else []
            yield pytest.param(name, DTYPES[dtype], (int(head), int(value)), id=name, marks=marks)


@gpu_kernels_only
@pytest.mark.parametrize(
    ("name", "dtype", "sizes"), list(kernels("strides" if ON_PORTABLE else "tma"))
)
def test_kernel(name, dtype, sizes, monkeypatch):
    monkeypatch.setenv("ATTENTILE_GPU_KERNEL", name)
    shape = {"dtype": dtype, "sizes": sizes}
    batch = 40 if ON_GPU else 1  # several tiles for each multiprocessor

    q, k, v = batched(batch, 197, 197, heads=(4, 4), **shape)
    assert name in attentile.explain(q, k, v)
    check(q, k, v)
    q, k, v = batched(batch, 130, 1100, heads=(3, 1), **shape)
    k *= torch.linspace(0.5, 4, 1100, device=k.device)[:, None, None]  # keeps raising the maxima
    check(q, k, v, causal=True)
    if name.endswith("general"):
        check(q, k, v, mask=coin(3, 130, 1100), key_mask=coin(batch, 1100), window=(300, 5))
    q, k, v, layout = packed([300, 1, 0, 45] * batch, [300, 210, 9, 0] * batch, **shape)
    check(q, k, v, causal=True, window=(127, 0), sinks=randn(2), **layout)


@gpu_kernels_only
@pytest.mark.parametrize(("name", "dtype", "sizes"), list(kernels("gather")))
def test_gathering_kernel(name, dtype, sizes, monkeypatch):
    monkeypatch.setenv("ATTENTILE_GPU_KERNEL", name)
    batch = 40 if ON_GPU else 1
    for kv_dtype in (dtype, FP8) if name.endswith("general") else (dtype,):
        shape = {"dtype": dtype, "kv_dtype": kv_dtype, "sizes": sizes}
        scales = {"k_scale": 0.6, "v_scale": 1.7} if kv_dtype == FP8 else {}
        q, k, v, options = paged([900] * batch, 130, heads=(3, 1), **shape)
        assert name in attentile.explain(q, k, v, **options)
        check(q, k, v, causal=True, **options, **scales)
        if name.endswith("general"):
            masks = {"mask": coin(130, room(k, options)), "key_mask": coin(batch, room(k, options))}
            check(q, k, v, window=(200, 5), **masks, **options, **scales)
        shape["sizes"] = (sizes[0] - 16, sizes[1] - 16)
        q_lengths, k_lengths = [200, 17, 0, 45] * batch, [200, 210, 9, 0] * batch
        q, k, v, options = paged(k_lengths, q_lengths, page_size=3, heads=(2, 2), **shape)
        check(q, k, v, window=(127, 0), sinks=randn(2), **options, **scales)


def fp8_kernels():
    for row in re.findall(r"^fp8_kernel\((.*)\)", KERNEL_TABLE.read_text(), re.MULTILINE):
        dots, width, rows, keys, q_stages, kv_stages, weights = row.split()
        if weights == "custom":
            continue
        name = f"d{width}_{rows}x{keys}_q{q_stages}kv{kv_stages}_{dots}_{weights}"
        method = {"qk_dtype": FP8} if dots == "e4m3" else {}
        method |= {"repair_tau": 0.0} if weights == "repaired" else {}
        takes_only_fp8 = dots == "e4m3" and rows != "128"
        yield pytest.param(name, int(width), None if takes_only_fp8 else method, id=name)


def fp8_cases(width):
    batch = 40 if ON_GPU else 1
    shape = {"dtype": torch.bfloat16, "sizes": (width, width)}
    yield *batched(batch, 197, 197, heads=(4, 4), **shape), {}
    q, k, v = batched(batch, 70, 2200, heads=(3, 1), **shape)
    k *= torch.linspace(0.5, 2, 2200, device=k.device)[:, None, None]  # keeps raising the maxima
    yield q, k, v, {"causal": True, "key_mask": coin(batch, 2200)}
    q, k, v, layout = packed([300, 1, 0, 45] * batch, [300, 210, 9, 0] * batch, **shape)
    yield q, k, v, {"causal": True, "window": (127, 0), "sinks": randn(2), **layout}


@gpu_kernels_only
@pytest.mark.memcheck
@pytest.mark.parametrize(("name", "width", "method"), list(fp8_kernels()))
def test_8_bit_kernel(name, width, method, monkeypatch):
    monkeypatch.setenv("ATTENTILE_GPU_KERNEL", name)
    for q, k, v, options in fp8_cases(width):
        if method is not None:
            assert name in _fp8.explain(q, k, v, **options, **method)
            fp8_harness.check_model(q, k, v, **options, **method)
        if name.endswith("e4m3_rounded"):
            q, k, v = (x.to(FP8) for x in (q, k, v))
            assert name in attentile.explain(q, k, v, **options)
            fp8_inputs.check(q, k, v, **options)


@gpu_kernels_only
@pytest.mark.memcheck
@both_modes
@pytest.mark.parametrize(("tokens", "size"), [(500, 64), (600, 64), (1700, 128), (300, 256)])
def test_causal_tiles_in_pairs(tokens, size, deterministic, monkeypatch):
    """Pairs are dealt out only if they fill the card, so leave it as many places as pairs."""
    pairs = math.ceil(tokens / 256)
    margin = 0
    if ON_GPU:
        margin = torch.cuda.get_device_properties(0).multi_processor_count - pairs
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", str(pairs))
    q, k, v = batched(1 if tokens > 1000 else 2, tokens, tokens, heads=(2, 1), sizes=(size, size))
    check_gradients(q, k, v, causal=True, sm_margin=margin, deterministic=deterministic)


@gpu_kernels_only
@both_modes
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_backward_tiles_for_short_sequences(dtype, deterministic):
    q, k, v = batched(40 if ON_GPU else 2, 197, 197, heads=(4, 4), sizes=(64, 64), dtype=dtype)
    check_gradients(q, k, v, deterministic=deterministic)
