"""transformers' deepseek_v4, with a layer of each kind, in contexts longer than its top-k."""

from itertools import cycle

import pytest
import torch
import transformers as hf

from attentile import mla
from harness import cpu_only
from models import SMALL, TOKENS, Models
from models import calls as calls
from test_transformers_training import assert_trains_alike

WINDOW, TOPK, HEAVY_RATIO = 6, 2, 8
CONFIG = {
    **{name: value for name, value in SMALL.items() if name != "intermediate_size"},
    "num_hidden_layers": 3,
    # A layer's sinks are judged together, and the gradients of two may cancel to rounding noise.
    "num_attention_heads": 8,
    "layer_types": [
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ],
    "compress_rates": {
        "compressed_sparse_attention": 4,
        "heavily_compressed_attention": HEAVY_RATIO,
    },
    "sliding_window": WINDOW,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 16,
    "index_n_heads": 8,
    "index_head_dim": 64,
    "index_topk": TOPK,
    "mlp_layer_types": ["moe"] * 3,
    "moe_intermediate_size": 32,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,  # All, so that rounding flips no routing.
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
}
every_padding = pytest.mark.parametrize("side", ["none", "left", "right", "holes"])


@pytest.fixture
def lists(monkeypatch):
    """The indices of every call that reaches sparse attention."""
    seen, sparse_attention = [], mla.sparse_attention

    def spy(q, cache, indices, **options):
        seen.append(indices)
        return sparse_attention(q, cache, indices, **options)

    monkeypatch.setattr(mla, "sparse_attention", spy)
    return seen


@torch.no_grad()
def v4_models(**changes):
    models = Models(hf.AutoModelForCausalLM, hf.DeepseekV4Config(**CONFIG | changes))
    for name, parameter in models.ours.named_parameters():
        if name.endswith(("sinks", "position_bias")):  # They start as zeros.
            parameter.normal_()
    for model in (models.eager, models.exact):
        model.load_state_dict(models.ours.state_dict())
    return models


def share_selections(models, run):
    """Rounding flips near ties, so all three get the entries that `run` selects in FP32."""

    def hook(model, function):
        return model.model.layers[1].self_attn.compressor.indexer.register_forward_hook(function)

    chosen = []
    with hook(models.exact, lambda *call: chosen.append(call[2])), torch.no_grad():
        run(models.exact)
    replayed = cycle(chosen)
    for model in (models.ours, models.eager):
        hook(model, lambda *_: next(replayed))


@torch.no_grad()
def assert_match(models, run):
    share_selections(models, run)
    models.assert_match(run)


@every_padding
def test_logits_match_at_every_position(side, lists, calls):
    """Padding too, since the compressor pools it into entries that real tokens see."""
    models = v4_models()
    tokens, mask = models.tokens(), models.padding(side)
    assert_match(models, lambda model: model(tokens, attention_mask=mask).logits)
    assert [x.shape[-1] for x in lists] == [WINDOW, WINDOW + TOPK, WINDOW + TOKENS // HEAVY_RATIO]
    assert not calls


@pytest.mark.parametrize(("side", "prompt"), [("none", 2), ("none", 13), ("left", 13)])
def test_logits_of_generation_match(side, prompt):
    """Twelve steps complete entries of both ratios. Each model is held to the same tokens."""
    models = v4_models()
    tokens, mask = models.tokens(prompt + 12), models.padding(side, prompt)

    def run(model):
        result = model.generate(
            tokens[:, :prompt], attention_mask=mask, max_new_tokens=12, output_logits=True,
            return_dict_in_generate=True,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
        )  # fmt: skip
        return torch.stack(result.logits)

    assert_match(models, run)


@cpu_only
@pytest.mark.parametrize("side", ["none", "left"])
def test_greedy_generation_gives_eagers_tokens(side):
    models = v4_models()
    prompt = {"input_ids": models.tokens(), "attention_mask": models.padding(side)}
    ours, eager = (x.generate(**prompt, max_new_tokens=12) for x in (models.ours, models.eager))
    assert ours.tolist() == eager.tolist()


def test_prompt_in_pieces():
    models = v4_models()
    tokens = models.tokens()

    def run(model):
        past = hf.DynamicCache(config=model.config)
        pieces = tokens.split([3, 7, 1, 10], dim=1)
        return torch.cat([model(x, past_key_values=past).logits for x in pieces], dim=1)

    assert_match(models, run)


@pytest.mark.parametrize("bias", [0.0, -1.5])
def test_custom_mask_goes_by_lists_unless_it_has_biases(bias, lists, calls):
    models = v4_models()
    tokens = models.tokens()
    mask = torch.full((2, 1, TOKENS, TOKENS), -torch.inf, device=models.device).triu(1)
    mask[..., 0] = bias
    assert_match(models, lambda model: model(tokens, attention_mask=mask.to(model.dtype)).logits)
    assert (len(lists), len(calls)) == ((0, 3) if bias else (3, 0))


def test_another_head_size_goes_under_the_mask(calls):
    models = v4_models(head_dim=64)
    tokens, mask = models.tokens(), models.padding("left")
    assert_match(models, lambda model: model(tokens, attention_mask=mask).logits)
    assert len(calls) == 3


def test_boolean_mask_is_refused():
    models = v4_models()
    mask = torch.ones(2, 1, TOKENS, TOKENS, dtype=torch.bool, device=models.device).tril()
    with pytest.raises(ValueError, match=r"attention_mask.*torch\.bool.*must be additive"):
        models.ours(models.tokens(), attention_mask=mask)


def test_packed_documents_are_refused():
    models = v4_models()
    bounds = torch.tensor([0, 9, TOKENS], device=models.device)
    with pytest.raises(NotImplementedError, match="compresses across the bounds"):
        models.ours(models.tokens()[:1], cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)


def test_autocast():
    models = v4_models()
    models.ours.float()
    models.eager.float()
    tokens = models.tokens()

    def run(model):
        with torch.autocast(models.device.type, torch.float16, enabled=model is not models.exact):
            return model(tokens).logits.float()

    assert_match(models, run)


@pytest.mark.parametrize(("side", "checkpointed"), [("none", True), ("left", False)])
def test_gradients_match(side, checkpointed, lists):
    models = v4_models()
    tokens, mask = models.tokens(), models.padding(side)

    def run(model):
        return model(tokens, attention_mask=mask, use_cache=False).logits

    share_selections(models, run)
    if checkpointed:
        models.ours.train().gradient_checkpointing_enable()
    assert_trains_alike(models, run)
    assert len(lists) == (6 if checkpointed else 3)
    assert all(layer.self_attn.sinks.grad.all() for layer in models.ours.model.layers)
