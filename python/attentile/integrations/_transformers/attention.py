"""The attention function, which transformers calls once a layer."""

from typing import Any

import torch
from torch import Tensor

import attentile
from attentile.integrations._transformers import deepseek_v4, fp8
from attentile.integrations._transformers.masks import BandMask
from attentile.integrations._transformers.packing import same_document

# Ignoring any of these would change the result. Other extra arguments, such as `sliding_window`,
# repeat what the mask says, and eager attention ignores them too.
_UNSUPPORTED_TENSORS = ("block_indices", "head_mask")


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
    indices: Tensor | None = None,
    in_fp8: bool = False,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] tensors. Returns the [B, S, H, D] output, and no attention weights."""
    _refuse_unsupported(extras)
    in_fp8 = in_fp8 and query.shape[2] > fp8.FEW_QUERIES
    if deepseek_v4.is_its_config(getattr(module, "config", None)):
        deepseek_v4.refuse_packing(extras)
        mask = deepseek_v4.require_additive(attention_mask)
        if not (in_fp8 or dropout):
            listed = deepseek_v4.attend_sparsely(query, key, mask, scaling, s_aux)
            if listed is not None:
                return listed, None

    options: dict[str, Any]
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = {"causal": bool(causal)}
    elif isinstance(attention_mask, BandMask):
        options = dict(attention_mask.options)
    else:
        options = _explicit_options(attention_mask, key)
    options |= _given_packing(query, key, extras)
    if position_bias is not None:
        options["mask"] = _add_bias(options.get("mask"), position_bias)
    if indices is not None:
        options["mask"] = _restrict(options.get("mask"), _listed_keys(indices, query, key))

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if "cu_seqlens_q" in options and options.get("mask") is not None:
        _move_packing_into_mask(options, *q.shape[:2])
    elif "cu_seqlens_q" in options:
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        if options.get("key_mask") is not None:
            options["key_mask"] = options["key_mask"].flatten()

    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    attend = fp8.attend if in_fp8 else attentile.attention
    out: Tensor = attend(q, k, v, **options)
    return out.view(query.shape[0], query.shape[2], *out.shape[-2:]), None


def _given_packing(query: Tensor, key: Tensor, extras: dict[str, Any]) -> dict[str, Any]:
    """The documents' bounds as the caller gave them, from a flattening data collator for one."""
    starts_q, starts_k = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if starts_q is None and starts_k is None:
        return {}
    if starts_q is None or starts_k is None:
        raise ValueError("attentile got one of cu_seq_lens_q and cu_seq_lens_k; it takes both")
    if query.shape[2] != key.shape[2]:
        raise NotImplementedError(
            f"attentile got cu_seq_lens_q with {query.shape[2]} queries and {key.shape[2]} keys; "
            "it takes them only for self-attention without a past"
        )
    return {
        "cu_seqlens_q": starts_q.to(query.device, torch.int32),
        "cu_seqlens_k": starts_k.to(query.device, torch.int32),
        "max_seqlen_q": extras.get("max_length_q"),
        "max_seqlen_k": extras.get("max_length_k"),
    }


def _move_packing_into_mask(options: dict[str, Any], batch: int, length: int) -> None:
    """`attention` takes an explicit mask only for a batch that is not packed."""
    del options["max_seqlen_q"], options["max_seqlen_k"]
    visible = same_document(options.pop("cu_seqlens_q"), options.pop("cu_seqlens_k"), batch, length)
    options["mask"] = _restrict(options["mask"], visible)


def _listed_keys(indices: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The boolean [B, 1, Sq, Sk] mask of each query's list. An entry that is no key is skipped."""
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if indices.dim() != 3 or indices.shape[:2] != (batch, queries):
        raise ValueError(
            f"indices reached attentile with shape {tuple(indices.shape)}; "
            "it takes [batch, queries, entries]"
        )
    columns = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)
    listed = indices.new_zeros((batch, queries, keys + 1), dtype=torch.bool)
    return listed.scatter_(-1, columns, True)[:, None, :, :keys]


def _restrict(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else _add_bias(visible, mask)


def _refuse_unsupported(extras: dict[str, Any]) -> None:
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
