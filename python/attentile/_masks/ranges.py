"""Builders of `key_ranges`. Each gives int32 [tokens, R, 2], for self-attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attentile import _arguments
from attentile._masks import checks


def documents(
    lengths: Sequence[int] | Tensor,
    *,
    causal: bool = True,
    prefixes: Sequence[int] | Tensor | None = None,
    device: checks.Device | None = None,
) -> Tensor:
    """Documents that lie end to end, and do not see each other.

    Args:
        lengths: The tokens in each document.
        causal: A token sees no later token. Otherwise it sees its whole document.
        prefixes: For each causal document, how many of its first tokens the whole of it sees.
        device: Where the result lies. The default is PyTorch's.
    """
    sizes = checks.counts("lengths", lengths)
    if not _arguments.flag("causal", causal) and prefixes is not None:
        raise ValueError("prefixes was given with causal=False; only causal documents have them")
    shown = [0] * len(sizes) if causal else sizes
    if prefixes is not None:
        shown = checks.counts("prefixes", prefixes)
        if len(shown) != len(sizes):
            raise ValueError(
                f"prefixes has {len(shown)} entries; it must have as many as lengths, {len(sizes)}"
            )
        for index, (prefix, size) in enumerate(zip(shown, sizes, strict=True)):
            checks.count(f"prefixes[{index}]", prefix, most=size)

    owner, start = _segments(sizes, device)
    prefix_end = start + torch.tensor(shown, dtype=torch.int64, device=device)[owner]
    return _stack((start, prefix_end.maximum(_causal_ends(len(start), device))))


def causal_with_spans(
    tokens: int, spans: Sequence[Sequence[int]] | Tensor, *, device: checks.Device | None = None
) -> Tensor:
    """Causal text in which the tokens of a span, such as an image, all see each other.

    Args:
        tokens: The length of the sequence.
        spans: Pairs [start, end) of token indices. They may overlap.
        device: Where the result lies. The default is PyTorch's.
    """
    ends = _causal_ends(checks.count("tokens", tokens), device)
    for index, span in enumerate(checks.items("spans", spans, "a sequence of pairs (start, end)")):
        bounds = checks.counts(f"spans[{index}]", span)
        if len(bounds) != 2 or not bounds[0] <= bounds[1] <= tokens:
            raise ValueError(
                f"spans[{index}] is {bounds}; it must be a pair with start <= end <= {tokens}"
            )
        ends[bounds[0] : bounds[1]].clamp_(min=bounds[1])
    return _stack((torch.zeros_like(ends), ends))


def global_and_window(
    tokens: int,
    global_tokens: int,
    window: int,
    *,
    causal: bool = True,
    device: checks.Device | None = None,
) -> Tensor:
    """A sliding window, and some first tokens that see and are seen by all.

    Args:
        tokens: The length of the sequence.
        global_tokens: How many tokens at its start are global.
        window: How many keys a query sees on each side of its own, as in `attention`.
        causal: A token sees no later token, global or not.
        device: Where the result lies. The default is PyTorch's.
    """
    position = torch.arange(checks.count("tokens", tokens), device=device)
    checks.count("global_tokens", global_tokens, most=tokens)
    checks.count("window", window)
    if _arguments.flag("causal", causal):
        end = position + 1
    else:
        end = (position + window + 1).clamp(max=tokens).where(position >= global_tokens, tokens)
    global_end = end.clamp(max=global_tokens)
    start = global_end.maximum(position - window)
    return _stack((torch.zeros_like(end), global_end), (start, end))


def shared_prompt(
    prompt: int, lengths: Sequence[int] | Tensor, *, device: checks.Device | None = None
) -> Tensor:
    """A causal prompt, followed by causal continuations that see it but not each other.

    Args:
        prompt: The tokens in the prompt.
        lengths: The tokens in each continuation.
        device: Where the result lies. The default is PyTorch's.
    """
    _, start = _segments(
        [checks.count("prompt", prompt), *checks.counts("lengths", lengths)], device
    )
    end = _causal_ends(len(start), device)
    prompt_end = end.clamp(max=prompt)
    return _stack((torch.zeros_like(end), prompt_end), (start.maximum(prompt_end), end))


def _segments(sizes: list[int], device: checks.Device | None) -> tuple[Tensor, Tensor]:
    """For each token, its segment and that segment's first token."""
    tokens = checks.count("the sum of lengths", sum(sizes))
    repeats = torch.tensor(sizes, dtype=torch.int64, device=device)
    owner = torch.repeat_interleave(repeats, output_size=tokens)
    return owner, (repeats.cumsum(0) - repeats)[owner]


def _causal_ends(tokens: int, device: checks.Device | None) -> Tensor:
    return torch.arange(1, tokens + 1, device=device)


def _stack(*ranges: tuple[Tensor, Tensor]) -> Tensor:
    return torch.stack([torch.stack(bounds, -1) for bounds in ranges], 1).int()
