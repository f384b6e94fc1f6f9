"""Small random transformers models, each on attentile and on eager attention."""

import copy

import pytest
import torch
import transformers as hf

import attentile
from attentile._library import selected_backend, selected_device
from attentile.integrations.transformers import register

VOCABULARY = 97
TOKENS = 21
# Large weights make attention sharp, so that a wrong mask moves the logits a long way.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = {**SMALL, "num_key_value_heads": 1, "head_dim": 64}
DECODERS = {
    "smollm2": lambda: hf.LlamaConfig(
        **{**DECODER, "hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    ),
    "window": lambda: hf.MistralConfig(**DECODER, sliding_window=6),
    "softcap": lambda: hf.Gemma2Config(
        **DECODER, sliding_window=6, attn_logit_softcapping=1.0, query_pre_attn_scalar=32
    ),
    "sinks": lambda: hf.GptOssConfig(
        **DECODER, sliding_window=6, num_local_experts=1, num_experts_per_tok=1
    ),
    "chunks": lambda: hf.Llama4TextConfig(
        **DECODER,
        attention_chunk_size=8,
        intermediate_size_mlp=64,
        moe_layers=[],
        no_rope_layers=[1, 0],
    ),
}


@pytest.fixture
def calls(monkeypatch):
    """The options of every call that reaches attentile."""
    seen, attention = [], attentile.attention

    def spy(q, k, v, **options):
        seen.append(options)
        return attention(q, k, v, **options)

    monkeypatch.setattr(attentile, "attention", spy)
    return seen


class Models:
    """One set of weights on attentile, on eager attention, and on eager attention in FP32."""

    def __init__(self, auto_class, config):
        register()
        self.device = selected_device()
        self.dtype = torch.float32 if selected_backend() == "cpu" else torch.float16

        def build(implementation):
            options = {"attn_implementation": implementation}
            if hasattr(config, "num_local_experts"):
                options["experts_implementation"] = "eager"
            return auto_class.from_config(copy.deepcopy(config), **options).eval()

        self.ours = build("attentile").to(self.device, self.dtype)
        self.eager = build("eager").to(self.device, self.dtype)
        self.eager.load_state_dict(self.ours.state_dict())
        self.exact = copy.deepcopy(self.eager).float()

    def tokens(self, count=TOKENS):
        return torch.randint(2, VOCABULARY, (2, count)).to(self.device)

    def padding(self, side, count=TOKENS):
        mask = torch.ones(2, count, dtype=torch.long, device=self.device)
        hidden = {"none": [], "left": [0, 1, 2], "right": [-3, -2, -1], "holes": [2, 5, 6]}
        mask[1, hidden[side]] = 0
        return mask

    def assert_match(self, run, result=None):
        """`run(model)`, or `result`, is at most three times as far from FP32 as eager is."""
        result = run(self.ours) if result is None else result
        exact = run(self.exact)
        eager_error = (run(self.eager) - exact).abs().max()
        assert (result - exact).abs().max() <= 3 * eager_error + 1e-4 * exact.abs().max()


def used_explicit_mask(calls):
    assert calls
    return any(options.get("mask") is not None for options in calls)
