"""Two-segment attention, written out as the dense attention that it stands for."""

import math
from typing import Any

import torch
from torch import Tensor

from attentile._reference.accuracy import assert_accurate


def written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    n_compressed: int,
    window_len: int,
    causal: bool = False,
    sinks: Tensor | None = None,
    scale: float | None = None,
    sink_mode: str = "denominator",
    align: str = "bottom_right",
) -> dict[str, Any]:
    """The arguments of dense attention. A sink in the denominator is one more key, of zeros."""
    batch, heads, tokens, _ = q.shape
    live = n_compressed + window_len
    mask = torch.zeros(batch, heads, tokens, live + 1, device=q.device)
    window, sink = mask[..., n_compressed:live], mask[..., live]
    sink.fill_(-math.inf)
    if sinks is not None:
        sinks = sinks[:, None] if sinks.dim() == 1 else sinks
        if sink_mode == "window_bias":
            window += sinks[..., None]
        else:
            sink.copy_(sinks)
    if causal:
        last_seen = 0 if align == "top_left" else window_len - tokens
        hidden = torch.ones(tokens, window_len, dtype=torch.bool, device=q.device)
        window.masked_fill_(hidden.triu(last_seen + 1), -math.inf)
    k, v = (torch.nn.functional.pad(x[:, :live], (0, 0, 0, 1))[:, :, None] for x in (k, v.mT))
    return {"q": q.transpose(1, 2), "k": k, "v": v, "mask": mask, "scale": scale}


def assert_two_segment_accurate(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> None:
    """Holds the results of `v4.two_segment_attention` to the rule of `assert_accurate`."""
    assert_accurate(out.transpose(1, 2), lse=lse, **written_out(q, k, v, **options))
