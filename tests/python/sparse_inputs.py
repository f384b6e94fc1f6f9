"""Inputs of sparse attention, and the checked call."""

import pytest
import torch

from attentile import _sparse, mla
from attentile._reference.cache_formats import pack_sparse
from attentile._reference.sparse import assert_sparse_accurate
from harness import DEVICE, ON_CPU, ON_GPU, ON_PORTABLE, pin_hopper_kernel, randn

FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.uint8}

# Each kernel of the back end, as (format, heads to a tile). The emulator has only some.
if ON_CPU:
    KERNELS = [("bf16", 16), ("fp16", 32), ("fp32", 32), ("fp8", 64)]
elif ON_PORTABLE:
    KERNELS = [("bf16", 16), ("bf16", 64), ("fp16", 32), ("fp8", 32)]
else:
    KERNELS = [("bf16", 16), ("bf16", 64), ("fp16", 32), ("fp8", 16), ("fp8", 64), ("fp8", 128)]
    KERNELS += [("bf16", 32), ("fp16", 64), ("fp8", 32)] if ON_GPU else []


@pytest.fixture(params=KERNELS, ids="{0[0]}-{0[1]}".format)
def kernel(request, monkeypatch):
    """Pins a kernel, and gives the `form` and `heads` for `problem` that fill one of its tiles."""
    form, heads = request.param
    pin_hopper_kernel(monkeypatch, f"h{heads}_{'fp8' if form == 'fp8' else 'same'}")
    return {"form": form, "heads": heads}


def stored(keys, form):
    return pack_sparse(keys) if form == "fp8" else keys.to(FORMATS[form])


def problem(tokens=(2,), entries=100, heads=16, form="bf16", width=576, pool=(12, 16)):
    """Random q, cache and indices. `pool` is the cache's shape without its last axis."""
    dtype = torch.bfloat16 if form == "fp8" else FORMATS[form]
    cache = stored(randn(*pool, width), form)
    slots = max(cache.shape[:-1].numel(), 1)
    indices = torch.randint(slots, (*tokens, entries), dtype=torch.int32, device=DEVICE)
    return randn(*tokens, heads, width, dtype=dtype), cache, indices


def run(q, cache, indices, **options):
    return mla.sparse_attention(q, cache, indices, return_lse=True, **options)


def check(q, cache, indices, **options):
    """Runs sparse attention, holds it to the reference, and returns (output, LSE)."""
    description, size = _sparse.plan(q, cache, indices, **options)
    # An element that the call failed to write must not pass by holding an earlier result.
    out = q.new_full((*q.shape[:-1], 512), torch.nan)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE)
    out, lse = run(q, cache, indices, out=out, workspace=workspace, **options)
    try:
        assert_sparse_accurate(out, q, cache, indices, lse=lse, **options)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{description}") from None
    return out, lse
