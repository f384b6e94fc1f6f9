"""DeepSeek-V4's attention as sparse attention, over the keys that the model's mask leaves visible.

The model appends its compressed entries to the keys, and their selection to the mask, as columns of
0 and -inf. So its mask must be additive, and no causal or window rule holds along the keys.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from attentile import mla

_WIDTH = 512


def is_its_config(config: object) -> bool:
    return getattr(config, "model_type", None) == "deepseek_v4"


def refuse_packing(extras: Mapping[str, object]) -> None:
    if any(extras.get(name) is not None for name in ("cu_seq_lens_q", "cu_seq_lens_k")):
        raise NotImplementedError(
            "attentile got cu_seq_lens_q, but deepseek_v4 compresses across the bounds of packed "
            "documents; use a padded batch"
        )


def require_additive(mask: Tensor | None) -> Tensor:
    if mask is None or not mask.is_floating_point():
        raise ValueError(
            f"attention_mask reached attentile as {None if mask is None else mask.dtype}; "
            "deepseek_v4 appends its selection as 0 and -inf, so a 4-D mask must be additive too"
        )
    return mask


# The lists' length is read from the mask.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_sparsely(
    query: Tensor, key: Tensor, mask: Tensor, scale: float | None, sinks: Tensor | None
) -> Tensor | None:
    """The [B, S, H, 512] output, or None unless lists of keys can say all that the mask does."""
    batch, _, queries, width = query.shape
    if width != _WIDTH or mask.shape[1:] != (1, queries, key.shape[2]) or mask.requires_grad:
        return None
    visible = mask[:, 0] == 0
    if not (visible | (mask[:, 0] <= torch.finfo(mask.dtype).min)).all():
        return None
    slots = _visible_slots(visible.expand(batch, -1, -1))
    out: Tensor = mla.sparse_attention(
        query.transpose(1, 2), key[:, 0], slots, scale=scale, sinks=sinks
    )
    return out


def _visible_slots(visible: Tensor) -> Tensor:
    """From [B, S, N] to lists as long as the longest, with each sequence as one page of slots."""
    sequence, _, key = visible.nonzero(as_tuple=True)
    counts = visible.sum(-1, keepdim=True)
    is_listed = torch.arange(int(counts.max()), device=visible.device) < counts
    slots = torch.full_like(is_listed, -1, dtype=torch.int32)
    return slots.masked_scatter_(is_listed, (sequence * visible.shape[2] + key).int())
