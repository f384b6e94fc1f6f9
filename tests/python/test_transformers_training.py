"""Outputs and parameter gradients of transformers models, against eager attention."""

import pytest
import torch
import transformers as hf

from attentile._library import selected_backend
from attentile.integrations.transformers import register
from models import DECODERS, SMALL, TOKENS, VOCABULARY, Models, used_explicit_mask
from models import calls as calls

WHISPER_PARTS = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
CONFIGS = {
    "gpt2": lambda: hf.GPT2Config(**SMALL, resid_pdrop=0, embd_pdrop=0),
    "llama": DECODERS["smollm2"],
    "mistral": DECODERS["window"],
    "gemma2": DECODERS["softcap"],
    "gpt-oss": DECODERS["sinks"],
    "deepseek-v3": lambda: hf.DeepseekV3Config(
        **SMALL,
        num_key_value_heads=2,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
    ),
    "bert": lambda: hf.BertConfig(**SMALL, hidden_dropout_prob=0),
    "vit": lambda: hf.ViTConfig(**SMALL, image_size=20, patch_size=4),
    "whisper": lambda: hf.WhisperConfig(
        **{
            f"{part}_{name}": size
            for part in ("encoder", "decoder")
            for name, size in WHISPER_PARTS.items()
        },
        vocab_size=VOCABULARY,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        d_model=64,
        num_mel_bins=8,
        max_source_positions=35,
        init_std=0.15,
    ),
}
TEXT_MODELS = [name for name in CONFIGS if name not in ("vit", "whisper")]
# The other models make their masks without looking at position_ids, with eager attention too.
PACKED_BY_POSITIONS = ["gpt2", "llama", "mistral", "gemma2", "deepseek-v3"]
DOCUMENTS = [[8, 1, 12], [14, 7]]


def small(name):
    return Models(hf.AutoModel, CONFIGS[name]())


def output_and_gradients(model, forward):
    """`forward(model)`, and each module's gradient under a fixed random weighting of it.

    A weight and its bias count as one, because a key bias's gradient is zero but for rounding.
    """
    out = forward(model)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
    model.zero_grad()
    (out * weights).sum().backward()
    results = {"output": out.detach().float()}
    for name, module in model.named_modules():
        own = [x.grad.flatten() for x in module.parameters(recurse=False) if x.grad is not None]
        if own:
            results[name] = torch.cat(own).float()
    return results


def relative_errors(results, exact):
    assert results.keys() == exact.keys()
    tiny = torch.finfo().tiny  # The router of a single expert has no gradient.
    return {
        name: float((results[name] - x).norm() / (x.norm() + tiny)) for name, x in exact.items()
    }


def assert_close(ours, exact, eager=None):
    """No relative error passes 1e-4, plus three times the worst of `eager` in the same type."""
    limit = 1e-4 + (3 * max(relative_errors(eager, exact).values()) if eager else 0)
    assert limit < 0.1
    assert {name: e for name, e in relative_errors(ours, exact).items() if not e <= limit} == {}


def assert_trains_alike(models, forward, our_forward=None):
    assert_close(
        output_and_gradients(models.ours, our_forward or forward),
        output_and_gradients(models.exact, forward),
        output_and_gradients(models.eager, forward),
    )


def padded_forward(config, tokens, mask):
    """A run of any model on a padded batch, with random pixels or sound if it takes them."""
    if config.model_type == "vit":
        pixels = torch.randn(len(tokens), 3, config.image_size, config.image_size).half()
        return lambda model: model(pixels.to(model.device, model.dtype))[0]
    if config.model_type == "whisper":
        sound = torch.randn(
            len(tokens), config.num_mel_bins, 2 * config.max_source_positions
        ).half()
        text = {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
        return lambda model: model(sound.to(model.device, model.dtype), **text)[0][mask.bool()]
    return lambda model: model(tokens, attention_mask=mask)[0][mask.bool()]


def packing(device):
    """The position_ids of DOCUMENTS, and their bounds as a flattening data collator names them."""
    lengths = [length for row in DOCUMENTS for length in row]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, TOKENS).to(device)
    starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    return positions, {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}


def each_document_alone(tokens):
    documents = [
        part for row, sizes in zip(tokens, DOCUMENTS, strict=True) for part in row.split(sizes)
    ]
    return lambda model: torch.cat([model(part[None])[0][0] for part in documents]).view(
        *tokens.shape, -1
    )


def used_cu_seqlens(calls):
    return not used_explicit_mask(calls) and all("cu_seqlens_q" in options for options in calls)


@pytest.mark.parametrize(
    ("name", "side"),
    [("vit", "none"), *((n, side) for n in CONFIGS if n != "vit" for side in ("left", "right"))],
)
def test_padded_batch(calls, name, side):
    models = small(name)
    forward = padded_forward(models.ours.config, models.tokens(), models.padding(side))
    assert_trains_alike(models, forward)
    assert not used_explicit_mask(calls)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_packed_position_ids(calls, name):
    models = small(name)
    tokens, (positions, _) = models.tokens(), packing(models.device)
    assert_trains_alike(models, lambda m: m(tokens, position_ids=positions, use_cache=False)[0])
    assert not used_explicit_mask(calls)
    assert used_cu_seqlens(calls) == (name in PACKED_BY_POSITIONS)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_given_bounds_keep_documents_apart(calls, name):
    models = small(name)
    tokens, (positions, bounds) = models.tokens(), packing(models.device)
    assert_trains_alike(
        models,
        each_document_alone(tokens),
        our_forward=lambda model: model(tokens, position_ids=positions, **bounds)[0],
    )
    assert used_cu_seqlens(calls)


@pytest.mark.parametrize("kind", ["padding", "boolean", "additive"])
def test_given_bounds_combine_with_a_mask(kind):
    models = small("llama")
    tokens, (positions, bounds) = models.tokens(), packing(models.device)
    padding = models.padding("right")
    causal = torch.ones(2, 1, TOKENS, TOKENS, dtype=torch.bool, device=models.device).tril()
    additive = torch.where(causal, 0, -torch.inf).to(models.dtype)
    mask = {"padding": padding, "boolean": causal, "additive": additive}[kind]
    used = padding.bool()
    assert_trains_alike(
        models,
        lambda model: each_document_alone(tokens)(model)[used],
        our_forward=lambda m: m(tokens, mask, position_ids=positions, **bounds)[0][used],
    )


def test_given_bounds_are_refused_when_incomplete_or_after_a_past():
    models = small("llama")
    tokens, (_, bounds) = models.tokens(), packing(models.device)
    with pytest.raises(ValueError, match="takes both"):
        models.ours(tokens, cu_seq_lens_q=bounds["cu_seq_lens_q"])
    with pytest.raises(NotImplementedError, match="without a past"):
        models.ours(tokens, past_key_values=models.ours(tokens).past_key_values, **bounds)


def test_packing_under_a_model_s_own_overlay_is_an_explicit_mask():
    models = small("llama")
    positions, _ = packing(models.device)
    ours, eager = (
        hf.masking_utils.create_causal_mask(
            model.config,
            torch.empty(2, TOKENS, 1, device=models.device),
            None,
            None,
            position_ids=positions,
            and_mask_function=lambda batch, head, query, key: key != 3,
        )
        for model in (models.ours, models.eager)
    )
    assert type(ours) is torch.Tensor
    assert torch.equal(ours, eager == 0)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_dropout_acts_only_in_training_and_follows_the_seed(calls, name):
    models = small(name)
    tokens = models.tokens()

    def run(seed):
        torch.manual_seed(seed)
        return models.ours(tokens)[0]

    evaluated = run(0)
    models.ours.train()  # Attention is these configurations' only dropout.
    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
    assert not torch.equal(run(0), evaluated)
    assert (calls[0]["dropout"], calls[-1]["dropout"]) == (0, 0.1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_checkpointing_keeps_packing_and_dropout(calls, name, reentrant):
    models = small(name)
    tokens, (positions, _) = models.tokens(), packing(models.device)

    def forward(model):
        torch.manual_seed(0)
        return model(tokens, position_ids=positions, use_cache=False)[0]

    kept = output_and_gradients(models.ours.train(), forward)
    models.ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(output_and_gradients(models.ours, forward), kept)
    assert len(calls) == 3 * SMALL["num_hidden_layers"]
    assert used_cu_seqlens(calls)


@pytest.mark.skipif(selected_backend() != "cpu", reason="compared in FP32")
@pytest.mark.parametrize(
    ("name", "packs"),
    [
        ("distilbert/distilgpt2", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("google-bert/bert-base-uncased", False),
        ("google/vit-base-patch16-224", False),
        ("openai/whisper-tiny", False),
    ],
)
def test_real_weights(calls, name, packs):
    register()
    try:
        model = hf.AutoModel.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    tokens = torch.randint(1000, 5000, (2, TOKENS))
    mask = torch.ones_like(tokens)
    mask[1, -5:] = 0
    # Images and sound are long, so those models take only the padded row.
    rows = slice(1, 2) if model.main_input_name != "input_ids" else slice(None)
    forwards = [padded_forward(model.config, tokens[rows], mask[rows])]
    if packs:
        positions, _ = packing("cpu")
        forwards.append(lambda model: model(tokens, position_ids=positions, use_cache=False)[0])

    for forward in forwards:
        model.set_attn_implementation("eager")
        eager = output_and_gradients(model, forward)
        model.set_attn_implementation("attentile")
        assert_close(output_and_gradients(model, forward), eager)
    assert not used_explicit_mask(calls)
