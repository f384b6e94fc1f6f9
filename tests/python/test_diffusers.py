"""Small random diffusers models on attentile, against their own processors."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch.overrides import TorchFunctionMode

import attentile
from attentile import masks
from attentile.integrations.diffusers import restore_processors, set_processors
from harness import DEVICE, assert_same, coin, compiled, randn

diffusers = pytest.importorskip("diffusers")
processors = pytest.importorskip("diffusers.models.attention_processor")

TOKENS = 144
SHAPE = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 1}


def half(*shape):
    return randn(*shape, dtype=torch.bfloat16)


def steps():
    return torch.tensor([1, 0], device=DEVICE)


def padding(tokens):
    return torch.arange(tokens, device=DEVICE) < torch.tensor([[3], [tokens]], device=DEVICE)


def wan():
    """Its own processor, and cross-attention that has as many keys as queries."""
    model = diffusers.WanTransformer3DModel(
        **SHAPE, in_channels=4, out_channels=4, text_dim=16, freq_dim=16, ffn_dim=32
    )
    text = half(2, TOKENS, 16)
    return model, {"hidden_states": half(2, 4, 4, 12, 12), "encoder_hidden_states": text}


def flux():
    """Joint attention, with a mask of keys."""
    model = diffusers.FluxTransformer2DModel(
        **SHAPE, num_single_layers=1, in_channels=4, joint_attention_dim=16,
        pooled_projection_dim=16, axes_dims_rope=(16, 24, 24),
    )  # fmt: skip
    return model, {
        "hidden_states": half(2, TOKENS - 16, 4),
        "encoder_hidden_states": half(2, 16, 16),
        "pooled_projections": half(2, 16),
        "img_ids": half(TOKENS - 16, 3),
        "txt_ids": half(16, 3),
        "joint_attention_kwargs": {"attention_mask": coin(2, 1, 1, TOKENS)},
    }


def ltx():
    """Cross-attention that its layer does not mark as such."""
    model = diffusers.LTXVideoTransformer3DModel(
        **SHAPE, in_channels=4, out_channels=4, cross_attention_dim=128, caption_channels=16
    )
    return model, {
        "hidden_states": half(2, TOKENS, 4),
        "encoder_hidden_states": half(2, TOKENS, 16),
        "encoder_attention_mask": padding(TOKENS),
        "num_frames": 4,
        "height": 6,
        "width": 6,
    }


def pixart():
    """The common processor, which repeats an additive mask for each head."""
    model = diffusers.PixArtTransformer2DModel(
        **SHAPE, sample_size=24, cross_attention_dim=128, caption_channels=16
    )
    return model, {
        "hidden_states": half(2, 4, 24, 24),
        "encoder_hidden_states": half(2, 9, 16),
        "encoder_attention_mask": padding(9),
    }


def build(family):
    model, inputs = family()
    # Larger values make the output depend on attention far more than on rounding.
    for name, weight in model.named_parameters():
        if name.endswith("to_v.weight"):
            weight.data *= 8
    model = torch.nn.Module.to(model, DEVICE, torch.bfloat16).eval().requires_grad_(False)
    return model, inputs | {"timestep": steps()}


class DenseMask(TorchFunctionMode):
    """Adds a mask to the calls of PyTorch's attention that `chosen` counts out."""

    def __init__(self, visible, chosen):
        super().__init__()
        self.visible, self.chosen = visible, iter(chosen)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.scaled_dot_product_attention and next(self.chosen):
            own = kwargs.get("attn_mask")
            kwargs["attn_mask"] = self.visible if own is None else self.visible & own
        return func(*args, **kwargs)


def in_float32(model, inputs):
    def widen(x):
        return x.float() if torch.is_tensor(x) and x.is_floating_point() else x

    return copy.deepcopy(model).float(), {name: widen(x) for name, x in inputs.items()}


def distance(actual, exact):
    return float((actual.float() - exact).norm() / exact.norm())


def random_masks():
    """(settings, the same mask written out)"""
    grid = torch.eye(3, dtype=torch.bool, device=DEVICE)[torch.tensor([[1, 2, 0], [0, 1, 1]])]
    blocks = masks.BlockMask.from_grid(grid, block_size=64, queries=TOKENS, keys=TOKENS)
    token = torch.arange(TOKENS, device=DEVICE)
    ranges = masks.documents([24] * 6, causal=False, device=DEVICE)
    return [
        (blocks, None, grid[:, token[:, None] // 64, token // 64][None]),
        (None, ranges, token[:, None] // 24 == token // 24),
    ]


@pytest.mark.parametrize("family", [wan, flux, ltx, pixart])
def test_model_is_as_accurate_as_with_its_own_processors(family):
    model, inputs = build(family)
    own = copy.deepcopy(model)
    wide, wide_inputs = in_float32(model, inputs)
    settings = set_processors(model)
    unmasked = wide(**wide_inputs).sample
    for settings.block_mask, settings.key_ranges, visible in [*random_masks(), (None, None, None)]:
        chosen = [True, True, True, True] if family is flux else [True, False] * 2
        with contextlib.nullcontext() if visible is None else DenseMask(visible, chosen):
            exact, rounded = wide(**wide_inputs).sample, own(**inputs).sample
        allowed = 2 * distance(rounded, exact)
        assert distance(model(**inputs).sample, exact) <= allowed
        assert visible is None or distance(unmasked, exact) > 2 * allowed


@pytest.mark.parametrize("family", [wan, flux])
def test_fp8_serves_self_attention(family, monkeypatch):
    model, inputs = build(family)
    wide, wide_inputs = in_float32(model, inputs)
    calls, fp8_attention = [], attentile.fp8_attention
    monkeypatch.setattr(
        attentile, "fp8_attention", lambda *x, **y: calls.append(y) or fp8_attention(*x, **y)
    )
    settings = set_processors(model, fp8=True)
    chosen = [True, family is flux]
    for settings.block_mask, settings.key_ranges, visible in random_masks():
        with DenseMask(visible, chosen):
            exact = wide(**wide_inputs).sample
        calls.clear()
        # E4M3's rounding error, for one value.
        assert distance(model(**inputs).sample, exact) < 2**-4
        assert distance(wide(**wide_inputs).sample, exact) > 2**-4
        assert len(calls) == sum(chosen)


def test_gradients_with_checkpointing():
    model, inputs = build(wan)
    own = copy.deepcopy(model)
    wide, wide_inputs = in_float32(model, inputs)

    def gradient(model, inputs):
        weight = model.blocks[0].attn1.to_k.weight.requires_grad_()
        return torch.autograd.grad(model(**inputs).sample.float().square().sum(), weight)[0]

    settings = set_processors(model)
    settings.block_mask, settings.key_ranges, visible = random_masks()[1]
    model.enable_gradient_checkpointing()
    with DenseMask(visible, [True, False] * 2):
        exact, rounded = gradient(wide, wide_inputs), gradient(own, inputs)
    assert distance(gradient(model, inputs), exact) <= 2 * distance(rounded, exact)


def test_compiled_model_follows_the_settings(fresh_compiler):
    model, inputs = build(wan)
    settings = set_processors(model)
    fast = compiled(model, backend="eager")
    for settings.block_mask, settings.key_ranges, _ in random_masks():
        assert_same(fast(**inputs).sample, model(**inputs).sample)


def test_parts_have_their_own_settings_and_are_restored():
    model, inputs = build(flux)
    before, classes = model(**inputs).sample, [type(x) for x in model.attn_processors.values()]
    whole = set_processors(model)
    plain = model(**inputs).sample
    set_processors(model.transformer_blocks)
    set_processors(model.single_transformer_blocks)
    whole.key_ranges = random_masks()[1][1]
    assert_same(model(**inputs).sample, plain)
    restore_processors(model)
    assert [type(x) for x in model.attn_processors.values()] == classes
    assert_same(model(**inputs).sample, before)


def common_layer(processor=None):
    layer = processors.Attention(128, heads=2, processor=processor)
    return layer.to(DEVICE, torch.bfloat16).requires_grad_(False)


def test_processor_keeps_its_weights():
    layer = common_layer(processors.IPAdapterAttnProcessor2_0(128, 128))
    weights = dict(layer.named_parameters())
    set_processors(layer)
    assert any(name.startswith("processor.") for name in weights)
    assert [(n, id(x)) for n, x in layer.named_parameters()] == [
        (n, id(x)) for n, x in weights.items()
    ]


def test_what_cannot_be_served_is_refused():
    x = half(2, 9, 128)
    layer = common_layer(processors.AttnProcessor())
    set_processors(layer)
    with pytest.raises(NotImplementedError, match="AttnProcessor did not call"):
        layer(x)

    layer = common_layer()
    set_processors(layer, fp8=True)
    with pytest.raises(NotImplementedError, match="axis of heads or queries"):
        layer(x, attention_mask=half(2, 9, 9))
    layer.processor._parallel_config = object()
    with pytest.raises(NotImplementedError, match="context parallelism"):
        layer(x)

    layer.set_processor(
        type("Cached", (), {"__call__": lambda self, attn, x, **_: attend_to_twice_as_many(x)})()
    )
    set_processors(layer).key_ranges = masks.documents([9], device=DEVICE)
    with pytest.raises(NotImplementedError, match="9 queries and 18 keys"):
        layer(x)


def attend_to_twice_as_many(x):
    cache = x.repeat(1, 2, 1)[:, None]
    return torch.nn.functional.scaled_dot_product_attention(x[:, None], cache, cache)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="model has type str"):
        set_processors("wan")
    with pytest.raises(ValueError, match="model, a Linear, has no layer"):
        set_processors(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="fp8 has type str"):
        set_processors(common_layer(), fp8="yes")


def test_an_adapters_keys_take_no_settings(monkeypatch):
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    layer = build(flux)[0].transformer_blocks[0].attn
    layer.set_processor(FluxIPAdapterAttnProcessor(128, 16, device=DEVICE, dtype=torch.bfloat16))
    set_processors(layer, fp8=True).key_ranges = masks.documents([TOKENS], device=DEVICE)
    quantised, fp8_attention = [], attentile.fp8_attention
    monkeypatch.setattr(
        attentile,
        "fp8_attention",
        lambda q, k, v, **options: (
            quantised.append(k.shape[1]) or fp8_attention(q, k, v, **options)
        ),
    )
    with torch.no_grad():
        layer(half(2, TOKENS - 16, 128), half(2, 16, 128), ip_hidden_states=[half(2, 4, 16)])
    assert quantised == [TOKENS]


def test_a_layer_survives_pickling_with_its_settings():
    layer, x = build(pixart)[0].transformer_blocks[0].attn1, half(2, TOKENS, 128)
    settings = set_processors(layer)
    settings.key_ranges = masks.documents([TOKENS], device=DEVICE)
    assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))
    settings.fp8 = "no"
    with pytest.raises(TypeError, match="fp8 has type str"):
        layer(x)
