"""Generates text with a small language model whose attention runs on attentile."""

import argparse
import sys
from typing import Any

import torch
import transformers
from rich.console import Console

import attentile
from attentile._library import selected_backend, selected_device
from attentile.integrations.transformers import register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in two sentences why the sky is blue."


def describe_kernel(model: Any, tokens: int) -> str:
    """The back end and kernel that serve this model's attention on a prompt of this length."""
    config = model.config
    q, kv = (
        torch.empty(1, tokens, heads, config.head_dim, dtype=model.dtype, device=model.device)
        for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    return attentile.explain(q, kv, kv, causal=True)


@torch.no_grad()
def logits_with(implementation: str, model: Any, tokens: torch.Tensor) -> torch.Tensor:
    model.set_attn_implementation(implementation)
    logits: torch.Tensor = model(tokens).logits
    return logits.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=MODEL, help="a Llama-style chat model: name or folder")
    parser.add_argument("--max-new-tokens", type=int, default=80)
    arguments = parser.parse_args()

    device = selected_device()
    dtype = torch.float32 if selected_backend() == "cpu" else torch.bfloat16

    register()
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=dtype, attn_implementation="attentile"
        )
    except OSError as error:
        sys.exit(f"Could not load {arguments.model}; --model takes a local folder too.\n{error}")
    model.to(device)
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(f"Model: {arguments.model}, {dtype} on {device}")
    console.print(f"Attention: {describe_kernel(model, inputs.input_ids.shape[1])}")
    console.print(f"\n{arguments.prompt}", style="bold")
    tokens = model.generate(
        **inputs.to(device),
        max_new_tokens=arguments.max_new_tokens,
        do_sample=False,
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )

    ours, eager = (logits_with(name, model, tokens) for name in ("attentile", "eager"))
    agreeing = int((ours.argmax(-1) == eager.argmax(-1)).sum())
    console.print(
        f"\nLogits against eager attention: largest difference {(ours - eager).abs().max():.2g} "
        f"on values up to {eager.abs().max():.0f}; "
        f"the same next token at {agreeing} of {tokens.shape[1]} positions."
    )


if __name__ == "__main__":
    main()
