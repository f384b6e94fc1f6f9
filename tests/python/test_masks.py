"""The explicit mask and the key mask."""

import itertools
import math

import pytest
import torch

from attentile._reference import assert_accurate
from harness import (
    DEVICE,
    ON_GPU,
    assert_same,
    batched,
    check,
    coin,
    every_dtype,
    every_tuned_size,
    gpu_only,
    lengths,
    randn,
    run,
)

every_kind = pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16, torch.float32], ids=str)


def as_mask(visible, kind, hidden=-math.inf):
    if kind == torch.bool:
        return visible
    return torch.zeros_like(visible, dtype=kind).masked_fill(~visible, hidden)


@pytest.mark.parametrize("kind", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [*itertools.product((1, 2), (1, 4), (1, 70), (1, 141)), (4, 70, 141), (70, 141), (141,), ()],
    ids=str,
)
def test_mask_broadcasts(shape, kind):
    mask = coin(*shape, heads=0.7) if kind == torch.bool else randn(*shape)
    check(*batched(2, 70, 141, heads=(4, 2)), mask=mask)


@pytest.mark.memcheck
@every_kind
@pytest.mark.parametrize("keys", [1, 33, 257])
def test_mask_with_causal_and_lengths(kind, keys):
    mask = as_mask(coin(2, 3, 131, keys), kind)
    used = {"seqlens_q": lengths([131, 60]), "seqlens_k": lengths([keys // 2, keys])}
    check(*batched(2, 131, keys, heads=(3, 1)), mask=mask, causal=True, **used)


@every_kind
@every_tuned_size
def test_block_structured_mask(kind, sizes):
    """Blocks that are hidden, clear and mixed, on a grid that no tile lines up with."""
    states = torch.randint(4, (2, 3, 5), device=DEVICE)
    states = states.repeat_interleave(70, 1).repeat_interleave(150, 2)
    visible = (states == 0) | ((states == 1) & coin(*states.shape))
    check(*batched(1, 210, 750, sizes=sizes), mask=as_mask(visible, kind))


@every_kind
@pytest.mark.parametrize(("row", "key"), [(0, 0), (127, 128), (128, 383), (259, 499)])
def test_one_entry_decides_a_tile(kind, row, key):
    q, k, v = batched(1, 260, 500)
    one = torch.zeros(2, 260, 500, dtype=torch.bool, device=DEVICE)
    one[1, row, key] = True
    out, _ = check(q, k, v, mask=as_mask(one, kind))
    assert_same(out[0, row, 1], v[0, key, 0])
    k[0, key, 0] = q[0, row, 1]  # would dominate its row
    check(q, k, v, mask=as_mask(~one, kind))


@every_kind
@pytest.mark.parametrize("sizes", [(64, 64), (256, 256)], ids=["64", "256"])
def test_hidden_tiles_are_skipped(kind, sizes):
    """NaN times a weight of zero is NaN, so these values show any tile that is computed."""
    q, k, v = batched(1, 70, 1280, sizes=sizes)
    visible = coin(70, 1280)
    visible[:, 256:1024] = False
    mask = as_mask(visible, kind)
    poisoned = v.clone()
    poisoned[:, 512:768] = math.nan
    assert_same(run(q, k, poisoned, mask=mask), check(q, k, v, mask=mask))


@every_dtype
@pytest.mark.parametrize("in_fp32", [False, True], ids=["input-type", "fp32"])
@pytest.mark.parametrize("hidden", ["min", "-inf"])
def test_left_padding_as_an_additive_mask(dtype, in_fp32, hidden):
    """The padding's own rows see nothing: under -inf they are empty, under the minimum they tie."""
    kind = torch.float32 if in_fp32 else dtype
    q, k, v = batched(2, 300, 300, dtype=dtype)
    visible = torch.ones(2, 1, 300, 300, dtype=torch.bool, device=DEVICE).tril()
    visible[1, ..., :170] = False
    mask = as_mask(visible, kind, torch.finfo(kind).min if hidden == "min" else -math.inf)
    out, _ = check(q, k, v, mask=mask)
    assert_accurate(out[1:, 170:], q[1:, 170:], k[1:, 170:], v[1:, 170:], causal=True)


@every_dtype
@pytest.mark.parametrize("causal", [False, True])
def test_key_mask(dtype, causal):
    key_mask = coin(5, 420)
    key_mask[1] = torch.arange(420, device=DEVICE) >= 300
    key_mask[2] = torch.arange(420, device=DEVICE) < 100
    key_mask[3] = False
    key_mask[4] = True
    check(*batched(5, 140, 420, dtype=dtype), key_mask=key_mask, causal=causal)


@pytest.mark.parametrize("step", [1, 2], ids=["used", "copied"])
def test_broadcast_axes_are_never_materialised(step):
    q, k, v = batched(2, 64, 256, heads=(4, 1), sizes=(8, 8))
    mask = randn(256 * step)[::step].expand(2, 4, 64, 256)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = run(q, k, v, mask=mask)
        allocated = torch.cuda.max_memory_allocated() - before
    else:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = run(q, k, v, mask=mask)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)
    assert 0 < allocated < mask.numel()  # a quarter of the whole mask's bytes
    assert_same(result, check(q, k, v, mask=mask[0, 0, 0].contiguous()))


@gpu_only
@every_kind
def test_documents_in_a_long_mask(kind):
    document = torch.randint(12, (2, 4500), device=DEVICE).sort().values
    mask = as_mask(document[:, None, :, None] == document[:, None, None, :], kind)
    check(*batched(2, 4500, 4500, heads=(8, 2), sizes=(128, 128)), mask=mask, causal=True)
