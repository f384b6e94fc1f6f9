"""A transformers program that asks for flash attention, and does not import attentile.

It holds small models on each implementation to the same models on eager attention.
"""

import sys

import torch
import transformers as hf

SMALL = {
    "vocab_size": 97,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.1,  # sharp attention, so that a wrong mask shows
}


def mistral():
    return hf.MistralConfig(**SMALL, intermediate_size=64, num_key_value_heads=1, sliding_window=6)


def falcon():
    return hf.FalconConfig(**SMALL)


def make_model(make_config, implementation, device):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(
        make_config(), attn_implementation=implementation, dtype=torch.bfloat16
    )
    assert model.config._attn_implementation == implementation
    return model.to(device)


def logits_and_gradients(model, inputs):
    model.zero_grad()
    logits = model(**inputs, use_cache=False).logits.float()
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    logits.square().mean().backward()
    return logits.detach(), torch.cat([p.grad.float().flatten() for p in model.parameters()])


def main(device):
    if device == "cpu":
        # transformers refuses flash attention where this is false.
        hf.utils.import_utils.is_torch_cuda_available = lambda: True
    tokens = (torch.arange(42, device=device) * 37 % 97).view(2, 21)
    position = torch.arange(21, device=device)
    padding = torch.stack([position >= 0, position >= 8]).long()
    plain, padded = {"input_ids": tokens}, {"input_ids": tokens, "attention_mask": padding}
    packed = {"input_ids": tokens[:1], "position_ids": position[None] % 9}

    for make_config, version, batches in [
        (mistral, 2, [plain, padded, packed]),
        (mistral, 3, [plain, padded, packed]),
        (falcon, 2, [plain, padded]),
    ]:
        flash = make_model(make_config, f"flash_attention_{version}", device)
        eager = make_model(make_config, "eager", device)
        exact = make_model(make_config, "eager", device).float()
        for inputs in batches:
            results = (logits_and_gradients(model, inputs) for model in (flash, eager, exact))
            for ours, theirs, truth in zip(*results, strict=True):
                error, eager_error = (ours - truth).norm(), (theirs - truth).norm()
                assert error <= 2 * eager_error, (version, list(inputs), error, eager_error)
        print(make_config.__name__, version)


if __name__ == "__main__":
    main(sys.argv[1])
