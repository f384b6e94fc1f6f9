"""The 8-bit kernel's last wave, whose works two blocks share."""

import pytest
import torch

import attentile
from attentile import _fp8
from fp8_harness import E4M3, check_model, every_size, run
from harness import DEVICE, ON_GPU, assert_same, batched, hopper_only
from paging import FP8

pytestmark = [hopper_only, pytest.mark.memcheck]

KEYS = 2300


@pytest.fixture
def on_blocks(monkeypatch):
    """The option that leaves a call so many blocks."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "7")
    blocks = torch.cuda.get_device_properties(0).multi_processor_count if ON_GPU else 7
    return lambda count: {"sm_margin": blocks - count}


def assert_relay_changes_no_bit(inputs, on_blocks, **options):
    assert "relays=1" in _fp8.explain(*inputs, **options, **on_blocks(2))
    assert "relays" not in _fp8.explain(*inputs, **options, **on_blocks(3))
    relayed = check_model(*inputs, **options, **on_blocks(2))
    assert_same(relayed, run(*inputs, **options, **on_blocks(3)))


@every_size
def test_every_size(sizes, on_blocks):
    assert_relay_changes_no_bit(batched(1, 70, KEYS, heads=(3, 3), sizes=sizes), on_blocks)


OPTIONS = {
    "causal": {"causal": True},
    "window": {"window": (2100, 0)},
    "short sums": {**E4M3, "smooth_v": False, "bit_exp": True, "lazy_rescale": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options, on_blocks):
    inputs = batched(1, 70, KEYS, heads=(3, 3), sizes=(64, 64))
    assert_relay_changes_no_bit(inputs, on_blocks, **options)


def test_logits_that_keep_rising(on_blocks):
    q, k, v = batched(1, 70, KEYS, heads=(3, 3), sizes=(64, 64))
    k *= torch.linspace(0.1, 4, KEYS, device=DEVICE)[:, None, None].to(k.dtype)
    assert_relay_changes_no_bit((q, k, v), on_blocks)


def test_inputs_that_are_fp8_already(on_blocks):
    inputs = [x.to(FP8) for x in batched(1, 70, KEYS, heads=(12, 6), sizes=(64, 64))]
    assert "relays=2" in attentile.explain(*inputs, **on_blocks(4))
    relayed, whole = (attentile.attention(*inputs, return_lse=True, **on_blocks(n)) for n in (4, 6))
    assert_same(relayed, whole)
