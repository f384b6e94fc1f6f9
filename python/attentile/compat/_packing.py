"""Where packed tokens lie in their sequences."""

import torch
from torch import Tensor


def locate_tokens(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its index there. A token in no sequence gets 0 and -1."""
    starts = cu_seqlens.long().contiguous()
    token = torch.arange(tokens, device=starts.device)
    outside = (token < starts[0]) | (token >= starts[-1])
    sequence = (torch.searchsorted(starts, token, right=True) - 1).masked_fill(outside, 0)
    return sequence, (token - starts[sequence]).masked_fill(outside, -1)
