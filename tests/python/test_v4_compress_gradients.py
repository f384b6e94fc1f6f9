"""The backward pass of v4.compress."""

import pytest
import torch
from torch.autograd import forward_ad

from attentile import v4
from attentile._reference import compress as reference
from compressing import assert_close, both_ratios, every_float, every_kind, parameters, tokens
from harness import compiled, gpu_only, lengths, randn, starts
from preparing import assert_same_bits

CSA = (4, 512)
NAMES = ("content", "gate", "position_bias", "norm_weight")


def gradients(function, given, d_entries, dtype=None):
    leaves = {
        name: given[name].detach().to(dtype).requires_grad_()
        for name in NAMES
        if given[name] is not None
    }
    entries = function(**given | leaves)
    if not entries.requires_grad:
        return [torch.zeros_like(x) for x in leaves.values()]
    return torch.autograd.grad(entries, list(leaves.values()), d_entries.to(entries.dtype))


def random_gradient(given):
    return torch.randn_like(v4.compress(**given))


def check(given):
    d_entries = random_gradient(given)
    actual = gradients(v4.compress, given, d_entries)
    exact = gradients(reference.compress, given, d_entries, torch.float64)
    for gradient, expected in zip(actual, exact, strict=True):
        assert_close(gradient, expected)
        assert not gradient[expected == 0].any()


@pytest.fixture(autouse=True)
def new_tensors_hold_nan():
    """So that an element that the backward pass fails to write cannot pass as zero."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(was_on)


@pytest.mark.memcheck
@every_float
@every_kind
def test_gradients(kind, dtype):
    length = {4: 71, 128: 260}[kind[0]]
    check(tokens(kind, 2, length, dtype=dtype) | parameters(kind))


@pytest.mark.memcheck
@every_kind
def test_packed_sequences_and_the_tokens_around_them(kind):
    ratio = kind[0]
    sizes = [ratio + 1, 0, ratio - 1, 3 * ratio - 1, 2, ratio]
    given = tokens(kind, sum(sizes) + 9) | parameters(kind)
    check(given | {"cu_seqlens": starts(sizes, first=5)})


@both_ratios
def test_without_a_norm_and_with_narrow_parameters(kind):
    given = tokens(kind, 1, 2 * kind[0]) | parameters(kind)
    check(given | {"norm_weight": None})
    check(given | {name: x.bfloat16() for name, x in parameters(kind).items()} | {"norm_eps": 0.5})


@both_ratios
@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (0, 128), (5,)])
def test_without_entries_every_gradient_is_zero(shape, kind):
    given = tokens(kind, *shape) | parameters(kind)
    if len(shape) == 1:
        given["cu_seqlens"] = lengths([0])
    given["content"].fill_(torch.nan)
    for name, gradient in zip(
        NAMES, gradients(v4.compress, given, random_gradient(given)), strict=True
    ):
        assert_same_bits(gradient, torch.zeros_like(given[name]))


def test_gradient_of_a_sum_in_another_dtype():
    given = tokens(CSA, 2, 9) | parameters(CSA)
    ones = torch.ones_like(v4.compress(**given))
    expected = gradients(v4.compress, given, ones)
    given["gate"] = given["gate"].clone().requires_grad_()
    v4.compress(**given, out_dtype=torch.bfloat16).sum().backward()
    assert_same_bits(given["gate"].grad, expected[1])


@both_ratios
def test_bits_depend_on_neither_timing_nor_threads(kind, monkeypatch):
    given = tokens(kind, 3, {4: 100, 128: 128}[kind[0]]) | parameters(kind)
    d_entries = random_gradient(given)
    expected = gradients(v4.compress, given, d_entries)
    threads = torch.get_num_threads()
    monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", "2")
    torch.set_num_threads(threads + 2)
    try:
        for actual, first in zip(gradients(v4.compress, given, d_entries), expected, strict=True):
            assert_same_bits(actual, first)
    finally:
        torch.set_num_threads(threads)


@gpu_only
@every_kind
def test_long_batch_repeatably(kind):
    given = tokens(kind, 3, 8200) | parameters(kind, positions=8200)
    check(given)
    d_entries = random_gradient(given)
    first, second = (gradients(v4.compress, given, d_entries) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_compiled_equals_eager(fresh_compiler):
    given = tokens(CSA, 17) | parameters(CSA) | {"cu_seqlens": starts([9, 8])}
    d_entries = random_gradient(given)
    results = (gradients(f, given, d_entries) for f in (compiled(v4.compress), v4.compress))
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)


def test_other_derivatives_are_refused():
    given = tokens(CSA, 1, 4) | parameters(CSA)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        v4.compress(**given | {"gate": forward_ad.make_dual(randn(1, 4, 1024), given["gate"])})
    with pytest.raises(NotImplementedError, match="rotary_table requires grad"):
        v4.compress(**given | {"rotary_table": randn(4, 64).requires_grad_()})
    gate = given["gate"] = randn(1, 4, 1024).requires_grad_()
    (gradient,) = torch.autograd.grad(v4.compress(**given).sum(), gate, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        gradient.sum().backward()
