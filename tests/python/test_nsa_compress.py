"""nsa.compress: mean pooling, its gradient, and its incremental form."""

import pytest
import torch

from attentile import nsa
from attentile._reference import nsa as reference
from harness import DEVICE, assert_same, compiled, lengths, randn, starts
from nsa_inputs import assert_reported, spans
from paging import paginate

RULES = [(32, 16), (64, 64), (7, 3), (3, 5), (1, 1)]


def assert_rounded(actual, exact):
    """One rounding, after sums in FP32."""
    torch.testing.assert_close(
        actual.double(), exact, rtol=torch.finfo(actual.dtype).eps / 2 + 1e-6, atol=1e-6
    )


def exact_pair(x, d_entries, length, stride):
    leaf = x.detach().double().requires_grad_()
    entries = reference.compress(leaf, length, stride)
    return entries.detach(), torch.autograd.grad(entries, leaf, d_entries.double())[0]


@pytest.mark.memcheck
@pytest.mark.parametrize(("length", "stride"), RULES)
@pytest.mark.parametrize(
    ("dtype", "width", "tokens"),
    [(torch.bfloat16, 64, 131), (torch.float16, 5, 70), (torch.float32, 264, 2)],
)
def test_entries_are_means_in_both_passes(length, stride, dtype, width, tokens):
    x = randn(2, 3, tokens, width, dtype=dtype).transpose(1, 2).requires_grad_()
    entries = nsa.compress(x, length=length, stride=stride)
    d_entries = torch.randn_like(entries)
    exact, exact_d_x = exact_pair(x, d_entries, length, stride)
    assert_rounded(entries, exact)
    assert_rounded(torch.autograd.grad(entries, x, d_entries)[0], exact_d_x)


@pytest.mark.memcheck
@pytest.mark.parametrize(("length", "stride"), RULES)
def test_packed_sequences_are_pooled_apart(length, stride):
    sizes = [70, 0, 31, 2, 129]
    x = torch.full((sum(sizes) + 9, 2, 16), torch.nan, device=DEVICE)
    x[4:-5].normal_()
    x.requires_grad_()
    entries, cu_entries = nsa.compress(x, length=length, stride=stride, cu_seqlens=starts(sizes, 4))
    d_entries = torch.randn_like(entries)
    (d_x,) = torch.autograd.grad(entries, x, d_entries)
    for tokens, own in zip(spans(sizes, 4), spans(cu_entries.diff().tolist()), strict=True):
        exact, exact_d_x = exact_pair(x[None, tokens], d_entries[None, own], length, stride)
        assert_rounded(entries[None, own], exact)
        assert_rounded(d_x[None, tokens], exact_d_x)
    assert not (entries[cu_entries[-1] :].any() or d_x[:4].any() or d_x[-5:].any())


def test_tokens_past_a_length_are_not_read():
    x = randn(2, 100, 1, 8)
    x[0, 50:] = torch.nan
    entries = nsa.compress(x, seqlens=lengths([50, 100]))
    assert_same(entries[0, :2], nsa.compress(x[:1, :50])[0])
    assert not entries[0, 2:].any()


@pytest.mark.memcheck
@pytest.mark.parametrize("step", [1, 37])
def test_steps_over_paged_caches_give_the_bits_of_one_call(step):
    sizes, rule = [45, 74, 3], {"length": 8, "stride": 4}
    x = randn(3, 74, 2, 16, dtype=torch.bfloat16)
    whole = nsa.compress(x, seqlens=lengths(sizes), **rule)
    pool, options = paginate([x], sizes, 5)
    counts = [10, 17, 0]
    expected, entry_options = paginate([whole], counts, 3, spare=7)
    cache = torch.full_like(expected, 7)
    for done in range(step, 75, step):
        nsa.compress(
            pool, seqlens=lengths(sizes).clamp(max=done), page_table=options["page_table"],
            out=cache, out_page_table=entry_options["page_table"], new_tokens=step, **rule,
        )  # fmt: skip
    assert_same(cache, expected)


def test_a_step_reads_and_writes_only_what_its_tokens_complete():
    x = randn(1, 48, 1, 8)
    expected = nsa.compress(x)
    x[:, :16] = torch.nan
    cache = torch.full((1, 5, 1, 8), 7.0, device=DEVICE)
    nsa.compress(x, out=cache, new_tokens=1)
    assert_same(cache[:, 1], expected[:, 1])
    assert (cache[:, [0, 2, 3, 4]] == 7).all()


def test_it_compiles_with_its_gradient(fresh_compiler):
    x = randn(90, 2, 8).requires_grad_()
    cu_seqlens = starts([40, 50])
    results = []
    for compress in (nsa.compress, compiled(nsa.compress)):
        entries, _ = compress(x, cu_seqlens=cu_seqlens)
        results.append((entries, *torch.autograd.grad(entries.square().sum(), x)))
    assert_same(*results)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seqlens": [41, 9]}, "seqlens_k is negative, or exceeds"),
        ({"page_table": [[0, 9], [1, 0]]}, "page_table names a page outside"),
        ({"out": (2, 1), "new_tokens": 1}, "too few entries"),
        ({"out": (2, 9), "new_tokens": 40, "out_page_table": [[0], [-1]]}, "a bad page"),
    ],
)
def test_bad_lengths_and_pages_are_reported(options, message):
    given = {name: lengths(x) if isinstance(x, list) else x for name, x in options.items()}
    if "out" in given:
        given["out"] = randn(*given["out"], 1, 8)
    assert_reported(message, lambda: nsa.compress(randn(2, 40, 1, 8), length=8, stride=8, **given))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"length": 0}, ValueError, "length is 0 and stride 16; each must be 1 or more"),
        ({"stride": 1.5}, TypeError, "stride has type float"),
        ({"new_tokens": 1}, ValueError, "without out"),
        ({"out": (2, 4, 1, 8)}, ValueError, "new_tokens is None"),
        ({"out": (2, 4, 2, 8), "new_tokens": 1}, ValueError, "out has shape"),
        ({"cu_seqlens": [0, 40]}, ValueError, "x has shape"),
        ({"seqlens": [40]}, ValueError, "seqlens has shape"),
    ],
)
def test_bad_argument_is_named(options, error, message):
    given = {name: lengths(x) if isinstance(x, list) else x for name, x in options.items()}
    if "out" in given:
        given["out"] = randn(*given["out"])
    with pytest.raises(error, match=message):
        nsa.compress(randn(2, 40, 1, 8), **given)


def test_a_cache_has_no_gradient():
    with pytest.raises(NotImplementedError, match="forward only"):
        nsa.compress(randn(1, 40, 1, 8).requires_grad_(), out=randn(1, 4, 1, 8), new_tokens=1)
