"""The results of mla.sparse_attention, on each of a back end's kernels."""

import math

import pytest
import torch

from attentile import _sparse
from attentile._reference.cache_formats import pack_sparse, unpack_sparse
from attentile._reference.sparse import assert_sparse_accurate
from harness import (
    DEVICE,
    ON_GPU,
    Guarded,
    assert_same,
    coin,
    gpu_only,
    hopper_only,
    lengths,
    pin_hopper_kernel,
    randn,
)
from sparse_inputs import check, problem, run, stored

INT32 = torch.iinfo(torch.int32)
each_way = pytest.mark.parametrize("num_splits", [1, 3], ids=["whole", "split"])


@pytest.mark.memcheck
def test_several_works_for_each_block(kernel):
    tokens = (4, 70) if ON_GPU else (3, 3)
    inputs = problem(tokens, 150, **kernel)
    out = inputs[0].new_full((*tokens, kernel["heads"], 512), torch.nan)
    _, lse = run(*inputs, scale=0.135, num_splits=1, out=out)
    # On the GPU the reference's many launches would take minutes under memcheck.
    assert_sparse_accurate(out.cpu(), *(x.cpu() for x in inputs), lse=lse.cpu(), scale=0.135)


@pytest.mark.memcheck
@each_way
def test_heads_that_end_inside_a_tile(kernel, num_splits):
    heads = kernel.pop("heads") + 5
    q, cache, indices = problem((1,), 130, heads, **kernel)
    out, options = Guarded((1, heads, 512), q.dtype), {"sinks": randn(heads)}
    _, lse = run(q, cache, indices, num_splits=num_splits, out=out.tensor, **options)
    assert_sparse_accurate(out.tensor, q, cache, indices, lse=lse, **options)
    out.assert_margins_untouched()


@pytest.mark.parametrize("heads", [1, 8, 24, 40, 128])
def test_any_number_of_heads(heads):
    check(*problem((1,), 70, heads))


@pytest.mark.memcheck
def test_width_512(kernel):
    if kernel["form"] == "fp8":
        with pytest.raises(ValueError, match="its last axis must be 584"):
            q, cache, indices = problem(**kernel)
            run(q[..., :512], cache, indices)
    else:
        check(*problem(width=512, **kernel))


@pytest.mark.parametrize("entries", [1, 63, 64, 65])
def test_any_number_of_entries(entries):
    check(*problem((1,), entries))


@pytest.mark.parametrize("num_splits", [2, 9, 18])
def test_many_parts(num_splits):
    check(*problem((1,), 64 * num_splits, 3), sinks=randn(3), num_splits=num_splits)


@pytest.mark.memcheck
@each_way
def test_entries_that_name_no_slot_are_skipped(kernel, num_splits):
    q, cache, indices = problem((2,), 150, **kernel)
    bad = lengths([-1, -2, 12 * 16, 2**30, INT32.min, INT32.max])
    indices = torch.where(coin(2, 150), indices, bad[indices % len(bad)])
    check(q, cache, indices, num_splits=num_splits)


@pytest.mark.memcheck
def test_long_runs_of_padding(kernel):
    q, cache, indices = problem((5,), 900, **kernel)
    kept = torch.zeros_like(indices, dtype=torch.bool)
    kept[0, :70] = kept[1, -1] = kept[2, [3, 200, 770]] = kept[4, 64 * 6] = True
    out, lse = check(q, cache, indices.masked_fill(~kept, -1), num_splits=1)
    assert not out[3].any() and lse[:, 3].isneginf().all()


def test_padding_between_the_blocks_of_a_part():
    q, cache, indices = problem((2,), 64 * 16)
    indices[0, 10:-3] = indices[1, 130:] = -1
    check(q, cache, indices, num_splits=2)


@pytest.mark.memcheck
@each_way
def test_lengths(kernel, num_splits):
    used = lengths([-1, 65, INT32.max] + ([0, 1, 64, 129, 130, 131, INT32.min] if ON_GPU else []))
    check(*problem((len(used),), 130, **kernel), lengths=used, num_splits=num_splits)


@pytest.mark.parametrize("used", [[3, 70], [[3, 0], [70, 64]]], ids=["by-batch", "by-token"])
def test_lengths_of_a_batch(used):
    check(*problem((2, 2), 70), lengths=lengths(used))


def test_slots_that_do_not_count_may_hold_nan(kernel):
    q, cache, indices = problem((2,), 90, pool=(200,), **kernel)
    indices[:, ::7] = -1
    indices[indices == 0] = 1
    options = {"lengths": lengths([40, 81])}
    expected = run(q, cache, indices, **options)
    is_dead = torch.ones(200, dtype=torch.bool, device=DEVICE)
    listed = torch.cat([indices[0, :40], indices[1, :81]])
    is_dead[listed[listed >= 0]] = False
    cache.view(torch.uint8)[is_dead] = 0xFF
    assert_same(run(q, cache, indices, **options), expected)


def test_a_repeated_entry_counts_each_time():
    q, cache, _ = problem((1,), pool=(2,))
    out, lse = run(q, cache, lengths([[1] * 5]), scale=0.25)
    assert_same(out[0], cache[1, :512].expand(16, -1))
    logits = 0.25 * q[0].float() @ cache[1].float()
    torch.testing.assert_close(lse[:, 0], logits + math.log(5), rtol=0, atol=1e-4)


@each_way
def test_extreme_sinks(kernel, num_splits):
    q, cache, indices = problem((2,), 130, **kernel)
    indices[1] = -1
    sinks = randn(kernel["heads"])
    sinks[:3] = torch.tensor([-math.inf, 1e4, -1e4])
    expected = check(q, cache, indices, sinks=sinks, num_splits=num_splits)
    assert_same(expected[1][:, 1], sinks)
    sinks[1] = expected[1][1] = math.inf
    assert_same(run(q, cache, indices, sinks=sinks, num_splits=num_splits), expected)


@each_way
def test_logits_that_rise_and_fall(kernel, num_splits):
    q, _, _ = problem((2,), **kernel)
    keys = randn(200, 576) + torch.linspace(0, 4, 200, device=DEVICE)[:, None] * q[0, 0].float()
    rising = torch.arange(200, device=DEVICE)
    indices = torch.stack([rising, rising.flip(0)])
    check(q[:1].expand_as(q), stored(keys, kernel["form"]), indices, num_splits=num_splits)


@each_way
def test_huge_logits(kernel, num_splits):
    q, _, indices = problem((1,), 130, **kernel)
    value = 2.0**14 if kernel["form"] == "fp16" else 3 * 2.0**16
    cache = stored(torch.full((12, 16, 576), value, device=DEVICE), kernel["form"])
    out, _ = run(q.fill_(value), cache, indices, num_splits=num_splits)
    assert_same(out, q[..., :512])


@pytest.mark.parametrize("heads", [16, 64, 128])
class TestQuantisedKeys:
    @pytest.fixture(autouse=True)
    def pinned(self, heads, monkeypatch):
        pin_hopper_kernel(monkeypatch, f"h{heads}_fp8")

    def test_every_code_is_read_exactly(self, heads):
        codes = torch.arange(512, device=DEVICE).to(torch.uint8)
        codes[codes % 128 == 127] = 0
        scales = torch.tensor([[2.0**-22, 1, 128, 256], [2.0**-100, -0.5, 0, 2.0**60]])
        cache = pack_sparse(randn(2, 576))
        cache[:, :512], cache[:, 512:528] = codes, scales.view(torch.uint8)
        q = torch.zeros(2, heads, 576, dtype=torch.bfloat16, device=DEVICE)
        out, _ = run(q, cache, lengths([[0], [1]]))
        assert_same(out.float(), unpack_sparse(cache)[:, None, :512].expand_as(out))

    def test_scales_that_are_no_powers_of_two(self, heads):
        q, _, indices = problem(heads=heads)
        keys = randn(192, 576) * torch.rand(192, 1, device=DEVICE)
        cache = pack_sparse(keys, power_of_two=False)
        out, _ = run(q, cache, indices)
        assert_sparse_accurate(out, q, cache, indices)

    @pytest.mark.parametrize(("channel", "code"), [(0, 0x7F), (511, 0xFF)])
    def test_a_listed_nan_shows(self, heads, channel, code):
        q, cache, _ = problem(heads=heads, form="fp8", pool=(40,))
        cache[39, channel] = code
        first = torch.arange(39, device=DEVICE)
        out, lse = run(q, cache, torch.stack([first, first + 1]))
        assert out[0].isfinite().all() and out[1].isnan().all() and lse[:, 1].isnan().all()


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [64, 128])
@pytest.mark.parametrize("sm_margin", [0, 1])
def test_a_pair_of_blocks_gives_the_bits_of_two_lone_ones(heads, sm_margin, monkeypatch):
    inputs = problem((140 if ON_GPU else 3,), 200, heads, "fp8")
    pin_hopper_kernel(monkeypatch, "h64_fp8")
    expected = run(*inputs, num_splits=1)
    pin_hopper_kernel(monkeypatch, "h128_fp8")
    assert_same(run(*inputs, num_splits=1, sm_margin=sm_margin), expected)


@pytest.mark.parametrize("num_splits", [1, 2])
def test_with_num_splits_a_token_depends_on_no_other(num_splits):
    q, cache, indices = problem((300 if ON_GPU else 4,), 130, 40)
    out, lse = run(q, cache, indices, num_splits=num_splits)
    assert_same(run(q[2:3], cache, indices[2:3], num_splits=num_splits), (out[2:3], lse[:, 2:3]))


@pytest.mark.parametrize(
    "empty",
    [{"tokens": (0,)}, {"tokens": (0, 2)}, {"heads": 0}, {"entries": 0}, {"pool": (0, 16)}],
    ids=str,
)
def test_empty_problems(empty):
    q, cache, indices = problem(**empty)
    out, lse = run(q, cache, indices)
    assert out.shape == (*q.shape[:-1], 512) and lse.mT.shape == q.shape[:-1]
    assert not out.any() and lse.isneginf().all()


@gpu_only
@pytest.mark.parametrize("form", ["bf16", "fp8"])
@pytest.mark.parametrize(("tokens", "heads"), [(1, 128), (3, 8), (70, 16), (70, 32), (200, 128)])
def test_real_sizes_give_the_same_bits_every_time(form, tokens, heads):
    inputs = problem((tokens,), 2048, heads, form, pool=(256, 64))
    expected = check(*inputs, scale=0.135)
    for _ in range(20):
        assert_same(run(*inputs, scale=0.135), expected)


@gpu_only
@pytest.mark.parametrize("form", ["bf16", "fp8"])
def test_a_cache_of_over_four_gibibytes(form):
    q, last_pages, indices = problem(form=form, pool=(3, 64))
    cache = last_pages.new_empty(110_000, *last_pages.shape[1:])
    cache[-3:] = last_pages
    assert_same(run(q, cache, indices + 64 * (len(cache) - 3)), run(q, last_pages, indices))


@gpu_only
@hopper_only
@pytest.mark.parametrize(
    ("tokens", "heads", "name", "is_split"),
    [(4096, 128, "h64", False), (4096, 16, "h16", False), (4096, 32, "h32", False),
     (64, 16, "h16", True)],
)  # fmt: skip
def test_the_choice_of_kernel(tokens, heads, name, is_split):
    description, size = _sparse.plan(*problem((tokens,), 2048, heads))
    assert name in description and (size > 0) == is_split
