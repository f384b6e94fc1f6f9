"""Models that select keys by index, in contexts longer than their top-k.

Near ties flip a selection. So outputs are compared given one selection, and selections apart.
"""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
import transformers as hf

from attentile.integrations._transformers import sparse_mla
from attentile.integrations._transformers.attention import attention_forward
from attentile.integrations.transformers import use_sparse_mla
from harness import check, gpu_only, randn
from models import DECODERS, SMALL, TOKENS, Models

TOPK = 8
SPARSE = {
    **SMALL,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "index_n_heads": 8,
    "index_topk": TOPK,
}
either_form = pytest.mark.parametrize("absorbed", [False, True], ids=["expanded", "absorbed"])


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def sparse_models(absorbed=False, family=hf.DeepseekV32Config, **changes):
    models = Models(hf.AutoModelForCausalLM, family(**SPARSE | changes))
    # Gains of one and biases of zero would hide a norm that is left out.
    for name, parameter in models.ours.named_parameters():
        if "norm" in name:
            parameter.add_(0.3 * torch.randn_like(parameter))
    for model in (models.eager, models.exact):
        model.load_state_dict(models.ours.state_dict())
    if absorbed:
        use_sparse_mla(models.ours)
    return models


def indexers(model):
    return [layer.self_attn.indexer for layer in model.model.layers]


def selections_of(model, run):
    """Each layer's [B, S, K]."""
    seen = []
    hooks = [x.register_forward_hook(lambda *call: seen.append(call[2])) for x in indexers(model)]
    run(model)
    for hook in hooks:
        hook.remove()
    return seen


def impose(models, monkeypatch, run, pieces=(slice(None),)):
    """Gives all three the selections of `run` in FP32. Ours takes the tokens in these pieces."""
    chosen = selections_of(models.exact, run)
    for model in (models.eager, models.exact):
        for module, indices in zip(indexers(model), chosen, strict=True):
            module.register_forward_hook(lambda *_, indices=indices: indices)
    # A key that a piece cannot reach yet is hidden anyway, and -1 says the same.
    ours = iter(
        indices[:, piece].masked_fill(indices[:, piece] >= (piece.stop or TOKENS), -1)
        for piece in pieces
        for indices in chosen
    )
    monkeypatch.setattr(sparse_mla, "select", lambda *_: next(ours))
    for module in indexers(models.ours):
        module.register_forward_hook(lambda *_: next(ours))


@either_form
@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
def test_outputs_match_given_eagers_indices(side, absorbed, monkeypatch):
    models = sparse_models(absorbed)
    tokens, mask = models.tokens(), models.padding(side)

    def run(model):
        return model(tokens, attention_mask=mask).logits[mask.bool()]

    impose(models, monkeypatch, run)
    models.assert_match(run)


def test_glm(monkeypatch):
    models = sparse_models(family=hf.GlmMoeDsaConfig)
    tokens = models.tokens()
    impose(models, monkeypatch, lambda model: model(tokens))
    models.assert_match(lambda model: model(tokens).logits)


@either_form
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_prompt_in_pieces_and_decoding(cache, absorbed, monkeypatch):
    models = sparse_models(absorbed)
    tokens, mask = models.tokens(), models.padding("holes")
    pieces = [slice(*ends) for ends in pairwise([0, 4, TOKENS - 2, TOKENS - 1, TOKENS])]

    def run(model):
        return model(tokens, attention_mask=mask).logits

    impose(models, monkeypatch, run, pieces)
    config = models.ours.config
    past = hf.StaticCache(config, 32) if cache == "static" else hf.DynamicCache(config=config)
    logits = [
        models.ours(tokens[:, x], attention_mask=mask[:, : x.stop], past_key_values=past).logits
        for x in pieces
    ]
    models.assert_match(run, result=torch.cat(logits, dim=1))
    assert (past.layers[0].keys.shape[1::2] == (1, 576)) == absorbed


@either_form
def test_packed_documents(absorbed, monkeypatch):
    models = sparse_models(absorbed)
    tokens = models.tokens()
    positions = torch.cat([torch.arange(n) for n in (6, TOKENS - 6)])[None].to(models.device)

    def run(model):
        return model(tokens, position_ids=positions, use_cache=False).logits

    impose(models, monkeypatch, run)
    models.assert_match(run)


def test_gradients_of_the_expanded_form(monkeypatch):
    models = sparse_models(qk_rope_head_dim=32)
    tokens = models.tokens()

    def gradient(model):
        with torch.enable_grad():
            weight = model.model.layers[0].self_attn.kv_b_proj.weight
            return torch.autograd.grad(model(tokens, labels=tokens).loss, weight)[0]

    impose(models, monkeypatch, lambda model: model(tokens))
    models.assert_match(gradient)


@pytest.mark.parametrize("kind", ["none", "boolean", "additive"])
def test_attention_is_over_the_intersection(kind):
    q, k, v = (randn(1, count, 2, 64, dtype=torch.bfloat16) for count in (2, 6, 6))
    indices = torch.tensor([[[0, 0, 3, -1], [5, 2, 6, 1]]], device=q.device)
    listed = torch.tensor([[1, 0, 0, 1, 0, 0], [0, 1, 1, 0, 0, 1]], device=q.device).bool()
    visible = (torch.arange(6, device=q.device) != 2).expand(1, 1, 2, 6)
    mask = {"none": None, "boolean": visible, "additive": visible.float().log()}[kind]
    attend = partial(attention_forward, None, *(x.transpose(1, 2) for x in (q, k, v)), mask)
    out, _ = attend(is_causal=False, indices=indices)
    expected, _ = check(q, k, v, mask=listed if mask is None else listed & visible)
    torch.testing.assert_close(out, expected)
    with pytest.raises(ValueError, match="indices reached attentile with shape"):
        attend(is_causal=False, indices=indices[0])


@pytest.fixture
def our_selections(monkeypatch):
    seen, select = [], sparse_mla.select

    def spy(*arguments):
        seen.append(select(*arguments))
        return seen[-1]

    monkeypatch.setattr(sparse_mla, "select", spy)
    return seen


@pytest.mark.parametrize("side", ["left", "holes"])
def test_recall_of_our_own_selection(side, our_selections):
    """In the first layer, whose input is the same. Choosing at random would score about 0.5."""
    count = 64
    models = sparse_models(absorbed=True, index_topk=16, num_hidden_layers=1)
    tokens, mask = models.tokens(count), models.padding(side, count)
    (eagers,) = selections_of(models.exact, lambda model: model(tokens, attention_mask=mask))
    past = hf.DynamicCache(config=models.ours.config)
    for x in (slice(0, count - 1), slice(count - 1, count)):
        models.ours(tokens[:, x], attention_mask=mask[:, : x.stop], past_key_values=past)

    keys = torch.arange(count, device=models.device)
    visible = (keys <= keys[:, None]) & mask[:, None].bool()
    ours, wanted = (
        (x[..., None] == keys).any(-2) & visible for x in (torch.cat(our_selections, 1), eagers)
    )
    assert torch.equal(ours.sum(-1), wanted.sum(-1))
    has_choice = visible.sum(-1) > 16
    recall = (ours & wanted).sum(-1)[has_choice] / 16
    assert recall.mean() >= 0.97 and recall.min() >= 0.8


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static", "disable_compile": True},
        pytest.param({"cache_implementation": "static"}, marks=gpu_only, id="by Inductor"),
        {"num_beams": 2},
    ],
    ids=str,
)
def test_generation_with_the_cache_equals_one_pass(options):
    """With a top-k past the length, so that no near tie comes into it."""
    models = sparse_models(absorbed=True, index_topk=32)
    generated = models.ours.generate(
        models.tokens(10), max_new_tokens=3, do_sample=False, output_logits=True,
        output_scores=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    logits = torch.stack(generated.logits, dim=1)
    if "num_beams" in options:
        logits = logits[generated.beam_indices.long(), torch.arange(3)]
    tokens = generated.sequences[:, :-1]
    models.assert_match(lambda model: model(tokens).logits[:, -3:], result=logits)


def test_wrapped_modules_and_additive_masks():
    models = sparse_models(index_topk=32)
    models.ours = copy.deepcopy(models.eager)
    for layer in models.ours.model.layers:
        module = layer.self_attn
        module.kv_b_proj = torch.nn.Sequential(module.kv_b_proj)
        module._old_forward = module.forward
        module.forward = lambda module=module, **given: module._old_forward(**given)
    use_sparse_mla(models.ours)
    tokens, mask = models.tokens(), models.padding("holes")
    models.assert_match(lambda model: model(tokens, attention_mask=mask).logits)
    assert models.ours(tokens).past_key_values.layers[0].keys.shape[-1] == 576


def test_the_absorbed_form_refuses_a_later_transformers(monkeypatch):
    monkeypatch.setattr(sparse_mla.transformers, "__version__", "5.24.0.dev0")
    with pytest.raises(NotImplementedError, match=r"before 5\.24, and this is 5\.24\.0"):
        use_sparse_mla(torch.nn.Identity())


def test_what_the_absorbed_form_refuses():
    with pytest.raises(ValueError, match="no attention layer of deepseek_v32"):
        use_sparse_mla(hf.LlamaModel(DECODERS["smollm2"]()))
    with pytest.raises(NotImplementedError, match="kv_lora_rank is 64; sparse MLA takes 512"):
        sparse_models(absorbed=True, kv_lora_rank=64)
    models = sparse_models(absorbed=True, attention_dropout=0.1)
    run = partial(models.ours, models.tokens())
    with pytest.raises(NotImplementedError, match="no backward pass"), torch.enable_grad():
        run()
    with pytest.raises(NotImplementedError, match="output_attentions"):
        run(output_attentions=True)
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q"):
        run(cu_seq_lens_q=torch.zeros(2))
    models.ours.train()
    with pytest.raises(NotImplementedError, match="no dropout"):
        run()


def test_what_the_absorbed_form_would_else_ignore():
    models = sparse_models(num_hidden_layers=1)
    model, tokens = models.eager, models.tokens(4)
    use_sparse_mla(model)
    mask = torch.zeros(2, 2, 4, 4, dtype=models.dtype, device=models.device)
    with pytest.raises(NotImplementedError, match="attention_mask for 2 heads"):
        model(tokens, attention_mask=mask)
    with pytest.raises(RuntimeError, match=r"\(8\) must match .* \(4\)"):
        model(tokens, attention_mask=mask[:, :1], past_key_values=hf.StaticCache(model.config, 8))
    model.model.layers.requires_grad_(False)
    with pytest.raises(NotImplementedError, match="no backward pass"), torch.enable_grad():
        model(tokens)
    model.config.output_attentions = True
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(tokens)
