"""Moves between padded batches and the packed tokens that the varlen functions take."""

import torch
from torch import Tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` lists."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, but for `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `hidden_states` [B, S, ...] that either mask [B, S] marks.

    Returns:
        The packed tokens; their indices among the B * S; cu_seqlens; the longest packed length;
        and how many tokens of each sequence `attention_mask` marks.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and mask.shape != hidden_states.shape[:2]:
            raise ValueError(
                f"{name} has shape {list(mask.shape)}; it must be hidden_states' [batch, tokens], "
                f"{list(hidden_states.shape[:2])}"
            )
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(kept.sum(1), (1, 0))
    return (
        index_first_axis(hidden_states.flatten(0, 1), indices),
        indices,
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: [batch, seqlen, ...], with zeros for padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(padded, 0, (batch, seqlen))
