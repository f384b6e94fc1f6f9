"""Captures the Q, K and V that every layer of a real model attends with.

For a machine that cannot download the model, write them to a file elsewhere, and name that file in
ATTENTILE_CAPTURED_QKV:

    python tests/python/activations.py qkv.pt --tokens 777
"""

import argparse
from pathlib import Path

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
TOKENS = 1500
PROMPT = Path(__file__).resolve().parents[2] / "LICENSE"


def capture(tokens=TOKENS):
    """A [q, k, v] a layer, each [1, tokens, heads, 64] in BF16, from a run on PyTorch's kernel."""
    layers = []

    def record(module, query, key, value, *args, **kwargs):
        layers.append([x.transpose(1, 2).bfloat16().contiguous() for x in (query, key, value)])
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    transformers.AttentionInterface.register("record", record)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="record"
    )
    text = " ".join(PROMPT.read_text().split())
    with torch.no_grad():
        model(tokenizer(text, return_tensors="pt").input_ids[:, :tokens], use_cache=False)
    return layers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a real model's Q, K and V to a file.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=TOKENS)
    arguments = parser.parse_args()
    torch.save(capture(arguments.tokens), arguments.file)
