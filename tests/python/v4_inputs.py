"""Inputs of DeepSeek-V4's attention, and the checked call."""

import math

import pytest
import torch

from attentile import _v4_attention, v4
from attentile._reference.cache_formats import pack_v4
from attentile._reference.v4_attention import assert_v4_accurate
from harness import DEVICE, ON_CPU, ON_GPU, ON_PORTABLE, lengths, pin_hopper_kernel, randn
from sparse_inputs import FORMATS

# Each kernel of the back end, as (format, heads to a tile). The emulator has only some.
if ON_CPU:
    KERNELS = [("bf16", 16), ("fp32", 32), ("fp8", 64)]
elif ON_PORTABLE:
    KERNELS = [("bf16", 16), ("bf16", 64), ("fp16", 32), ("fp8", 32)]
else:
    KERNELS = [("bf16", 16), ("bf16", 64), ("fp16", 32), ("fp8", 16), ("fp8", 64), ("fp8", 128)]
    KERNELS += [("bf16", 32), ("fp16", 64), ("fp8", 32)] if ON_GPU else []


def pin(monkeypatch, form, heads):
    cache = "fp8" if form == "fp8" else "same"
    pin_hopper_kernel(monkeypatch, f"h{heads}_{cache}_segments")


@pytest.fixture(params=KERNELS, ids="{0[0]}-{0[1]}".format)
def v4_kernel(request, monkeypatch):
    """Pins a kernel, and gives the format and the heads that fill one of its tiles."""
    pin(monkeypatch, *request.param)
    return request.param


def queries(form, *shape):
    return randn(*shape, 512, dtype=torch.bfloat16 if form == "fp8" else FORMATS[form])


def stored(entries, form):
    """[pages, page_size, 512] as a cache, whose pages are padded if it is quantised."""
    return pack_v4(entries, padded=True) if form == "fp8" else entries.to(FORMATS[form])


def paged(form, live, page_size):
    """A cache and its table. `live` has a range for each sequence, outside which all is garbage."""
    width = math.ceil(max(keys.stop for keys in live) / page_size) + 1
    table = torch.randperm(len(live) * width, device=DEVICE).view(len(live), width).int()
    pool = torch.full((table.numel(), page_size, 512), math.nan, device=DEVICE)
    for pages, keys in zip(table, live, strict=True):
        numbers = torch.arange(keys.start, keys.stop, device=DEVICE)
        pool[pages[numbers // page_size], numbers % page_size] = randn(len(keys), 512)
        pages[: keys.start // page_size] = -1
        pages[math.ceil(keys.stop / page_size) :] = 2**30
    return stored(pool, form), table


def serving(form, new_tokens, totals, ratio, page_sizes=(16, 2), window=128):
    """The caches of sequences that have `totals` tokens, of which the last are new."""
    pairs = zip(new_tokens, totals, strict=True)
    recent = [range(max(total - new - window + 1, 0), total) for new, total in pairs]
    kv, table = paged(form, recent, page_sizes[0])
    call = {"kv": kv, "page_table": table, "seqlens_k": lengths(totals), "window": window}
    if ratio:
        compressed, table = paged(form, [range(n // ratio) for n in totals], page_sizes[1])
        call |= {"compressed": compressed, "compressed_page_table": table, "ratio": ratio}
    return call


def picks(entries, *shape):
    """Indices of which some repeat, some are -1, and some lie in the future."""
    return torch.randint(-1, entries + 2, shape, dtype=torch.int32, device=DEVICE)


def run(**call):
    return v4.attention(**call, return_lse=True)


def check(num_splits=0, tokens=None, **call):
    """Runs the attention, holds it to the reference, and returns (output, LSE)."""
    description, size = _v4_attention.plan(**call, num_splits=num_splits)
    # An element that the call failed to write must not pass by holding an earlier result.
    out = torch.full_like(call["q"], torch.nan)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE)
    out, lse = run(**call, num_splits=num_splits, out=out, workspace=workspace)
    try:
        assert_v4_accurate(out, **call, lse=lse, tokens=tokens)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{description}") from None
    return out, lse
