"""The attention function, which transformers calls once a layer."""

from typing import Any

import torch
from torch import Tensor

import attentile
from attentile.integrations._transformers.masks import BandMask

# Ignoring any of these would change the result. Other extra arguments, such as `cu_seq_lens_q`,
# repeat what the mask says, and eager attention ignores them too.
_UNSUPPORTED_TENSORS = ("indices", "block_indices", "head_mask")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] tensors. Returns the [B, S, H, D] output, and no attention weights."""
    _refuse_unsupported(dropout, extras)
    options: dict[str, Any]
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = {"causal": bool(causal)}
    elif isinstance(attention_mask, BandMask):
        options = dict(attention_mask.options)
    else:
        options = _explicit_options(attention_mask, key)
    if position_bias is not None:
        options["mask"] = _add_bias(options.get("mask"), position_bias)

    out: Tensor = attentile.attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        **options,
    )
    return out, None


def _refuse_unsupported(dropout: float, extras: dict[str, Any]) -> None:
    if dropout:
        raise NotImplementedError(
            f"attentile got dropout={dropout}, and takes only 0: call model.eval() first"
        )
    if extras.get("output_attentions"):
        raise NotImplementedError(
            "attentile got output_attentions=True, but never forms the attention weights: "
            "use attn_implementation='eager' to see them"
        )
    for name in _UNSUPPORTED_TENSORS:
        if extras.get(name) is not None:
            raise NotImplementedError(f"attentile got {name} from this model, and takes only None")


def _explicit_options(mask: Tensor, key: Tensor) -> dict[str, Any]:
    if mask.ndim != 4:
        raise ValueError(
            f"attention_mask reached attentile with shape {tuple(mask.shape)}; "
            "it takes [batch or 1, heads or 1, queries or 1, keys]"
        )
    if mask.dtype == torch.bool and mask.shape[1] == 1 and mask.shape[2] == 1:
        return {"key_mask": mask[:, 0, 0].expand(key.shape[0], -1)}
    return {"mask": mask}


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
