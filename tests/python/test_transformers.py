"""Small random transformers models on attentile, against the same models on eager attention."""

import pytest
import torch
import transformers as hf

from models import DECODER, DECODERS, SMALL, TOKENS, VOCABULARY, Models, used_explicit_mask
from models import calls as calls


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def decoder(name):
    return Models(hf.AutoModelForCausalLM, DECODERS[name]())


@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_decoder_with_padding(calls, name, side):
    models = decoder(name)
    tokens, mask = models.tokens(), models.padding(side)
    models.assert_match(lambda model: model(tokens, attention_mask=mask).logits[mask.bool()])
    assert used_explicit_mask(calls) == ((name, side) == ("chunks", "left"))
    if side == "none":
        assert all(options["key_mask"] is None for options in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(calls, name, side, cache):
    if (name, cache) == ("chunks", "static"):
        pytest.skip("transformers 5.17 cannot generate so, with any attention implementation")
    models = decoder(name)
    prompt, steps = 14, 4
    mask = models.padding(side, prompt + steps - 1)
    generated = models.ours.generate(
        models.tokens(prompt),
        attention_mask=mask[:, :prompt],
        max_new_tokens=steps,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens, positions = generated.sequences[:, :-1], (mask.cumsum(1) - 1).clamp(min=0)
    models.assert_match(
        lambda model: model(tokens, attention_mask=mask, position_ids=positions).logits[:, -steps:],
        result=torch.stack(generated.logits, dim=1),
    )
    assert len(calls) == steps * SMALL["num_hidden_layers"]
    assert used_explicit_mask(calls) == ((name, side) == ("chunks", "left"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["smollm2", "window", "chunks"])
def test_prompt_in_pieces(calls, name, cache):
    models = decoder(name)
    tokens, mask = models.tokens(), models.padding("holes")
    config = models.ours.config
    past = hf.StaticCache(config, 32) if cache == "static" else hf.DynamicCache(config=config)
    pieces = [
        models.ours(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=past).logits
        for start, end in [(0, 4), (4, 13), (13, 14), (14, TOKENS)]
    ]
    models.assert_match(
        lambda model: model(tokens, attention_mask=mask).logits, result=torch.cat(pieces, dim=1)
    )
    assert not used_explicit_mask(calls)


def test_packed_documents_equal_each_alone():
    models = decoder("smollm2")
    tokens, lengths = models.tokens(), [8, 1, 12]
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(models.device)
    models.assert_match(
        lambda model: torch.cat([model(part).logits for part in tokens.split(lengths, 1)], dim=1),
        result=models.ours(tokens, position_ids=positions, use_cache=False).logits,
    )


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_custom_4d_mask(kind):
    models = decoder("smollm2")
    tokens = models.tokens()
    visible = ((torch.rand(2, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS).bool()).to(
        tokens.device
    )

    def run(model):
        additive = torch.where(visible, 0, torch.finfo(model.dtype).min).to(model.dtype)
        boolean = kind == "boolean" and model is models.ours
        return model(tokens, attention_mask=visible if boolean else additive).logits

    models.assert_match(run)


@pytest.mark.parametrize("side", ["none", "right"])
@pytest.mark.parametrize("name", ["bert", "local"])
def test_encoder(calls, name, side):
    ids = {"cls_token_id": 1, "sep_token_id": 1}
    local = hf.ModernBertConfig(**SMALL, **ids, local_attention=8)
    models = Models(hf.AutoModel, hf.BertConfig(**SMALL) if name == "bert" else local)
    tokens, mask = models.tokens(), models.padding(side)
    models.assert_match(lambda model: model(tokens, attention_mask=mask)[0][mask.bool()])
    assert not used_explicit_mask(calls)


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_cross_attention(calls, name):
    sizes = {"vocab_size": VOCABULARY, "d_model": 64}
    configs = {
        "bart": lambda: hf.BartConfig(
            **sizes,
            **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
            **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
            **{f"{part}_ffn_dim": 64 for part in ("encoder", "decoder")},
            init_std=0.15,
        ),
        "t5": lambda: hf.T5Config(**sizes, d_ff=64, num_layers=1, num_heads=2),
    }
    models = Models(hf.AutoModelForSeq2SeqLM, configs[name]())
    source, mask, target = models.tokens(), models.padding("right"), models.tokens(7)
    models.assert_match(
        lambda model: model(source, attention_mask=mask, decoder_input_ids=target).logits
    )
    assert len(calls) == 3


def test_model_code_can_compute_with_the_mask():
    models = decoder("window")
    config, mask = models.ours.config, models.padding("left")
    embeddings = torch.empty(2, TOKENS, 1, device=models.device)
    create = hf.masking_utils.create_sliding_window_causal_mask
    ours = create(config, embeddings, mask, None)
    eager = create(models.eager.config, embeddings, mask, None)
    assert torch.equal(ours[:, :, 3:], eager[:, :, 3:] == 0)


@pytest.mark.parametrize("side", [None, "left"])
def test_compiles_to_one_graph(side):
    models = decoder("smollm2")
    models.ours.forward = torch.compile(models.ours.forward, fullgraph=True, backend="eager")
    tokens, mask = models.tokens(), side and models.padding(side)
    models.assert_match(lambda model: model(tokens, attention_mask=mask).logits[:, 3:])


@pytest.mark.parametrize("name", ["smollm2", "window"])
def test_generation_with_a_compiled_forward_and_a_static_cache(name):
    # Here the masks are made outside the compiled function, and passed in.
    models = decoder(name)
    tokens, mask = models.tokens(), models.padding("left")
    torch.compiler.reset()
    models.ours.forward = torch.compile(models.ours.forward, fullgraph=True, backend="aot_eager")

    def first_logits(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        return model.generate(
            tokens, attention_mask=mask, max_new_tokens=2, cache_implementation="static", **options
        ).logits[0]

    models.assert_match(first_logits)


@pytest.mark.parametrize("option", [{"output_attentions": True}, {"block_indices": torch.zeros(1)}])
def test_unsupported_option_is_refused(option):
    models = decoder("smollm2")
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        models.ours(models.tokens(), **option)


def test_model_with_its_own_attention_is_refused():
    models = Models(hf.AutoModel, hf.BloomConfig(vocab_size=VOCABULARY))
    with pytest.raises(NotImplementedError, match="bloom"):
        models.ours(models.tokens())


def test_wide_heads():
    models = Models(hf.AutoModelForCausalLM, hf.LlamaConfig(**DECODER | {"head_dim": 512}))
    tokens, mask = models.tokens(), models.padding("left")
    models.assert_match(lambda model: model(tokens, attention_mask=mask).logits[mask.bool()])

    def gradient(model):
        weight = model.model.layers[0].self_attn.k_proj.weight
        with torch.enable_grad():
            return torch.autograd.grad(model(tokens, labels=tokens).loss, weight)[0]

    models.assert_match(gradient)
