"""What differs from card to card: the room for tiles, and the refusals."""

import pytest
import torch

import attentile
from attentile import _library
from gradients import both_modes, check_gradients
from harness import ON_EMULATOR, ON_GPU, batched, check, every_tuned_size, portable_only, use_tiles

emulator_only = pytest.mark.skipif(not ON_EMULATOR, reason="needs a card of our choosing")


@portable_only
@pytest.mark.memcheck
@both_modes
@every_tuned_size
@pytest.mark.parametrize("large", [False, True], ids=["99KiB", "227KiB"])
def test_both_passes_fit_shared_memory(large, sizes, deterministic, monkeypatch):
    use_tiles(monkeypatch, large=large)
    q, k, v = batched(9 if ON_GPU else 1, 700 if ON_GPU else 100, 420, sizes=sizes)
    check(q, k, v, causal=True)
    check_gradients(q, k, v, causal=True, deterministic=deterministic)


@emulator_only
def test_card_before_ampere(monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_CARD", "75")
    q, k, v = batched(1, 4, 4)
    advice = r"capability 7\.5; attentile needs 8\.0 \(Ampere\) or later\. Use a newer GPU"
    with pytest.raises(NotImplementedError, match=advice):
        attentile.attention(q, k, v)
    with pytest.raises(NotImplementedError, match=advice):
        attentile.merge_states([q, q], [q[..., 0].float()] * 2)
    with pytest.raises(NotImplementedError, match=advice):
        attentile.topk(torch.zeros(1, 9), 2)


@emulator_only
@pytest.mark.parametrize(
    ("backend", "card", "advice"),
    [
        ("emulated-hopper", "86", "takes 9.0. .* ask for the portable one"),
        ("emulated-portable", "130", "no kernels for. Build again with .*ARCHITECTURES=130"),
    ],
)
def test_card_without_kernels(backend, card, advice, monkeypatch):
    monkeypatch.setenv("ATTENTILE_BACKEND", backend)
    monkeypatch.setenv("ATTENTILE_EMULATOR_CARD", card)
    with pytest.raises(NotImplementedError, match=advice):
        attentile.attention(*batched(1, 4, 4))


@pytest.mark.parametrize(
    ("built", "served"),
    [("", []), ("90", [90]), ("80 100", [80, 86, 89, 100, 103]), ("89 120", [89, 120])],
)
def test_cards_that_a_build_serves(built, served, monkeypatch):
    monkeypatch.setattr(_library.ops, "built_architectures", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: divmod(card, 10))
    cards = [75, 80, 86, 89, 90, 100, 103, 120]
    assert [card for card in cards if _library.has_kernels_for(card)] == served


def test_architectures_are_listed_with_the_gpu_back_ends():
    built = _library.built_architectures()
    assert bool(built) == ("portable" in _library.built_backends())
    assert ((9, 0) in built) == ("hopper" in _library.built_backends())
