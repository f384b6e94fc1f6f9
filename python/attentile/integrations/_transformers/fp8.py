"""The calls of `attn_implementation="attentile_fp8"` that run in 8 bits."""

from typing import Any

from torch import Tensor

import attentile

# Quantising reads all the keys and values, as a whole 16-bit call with few queries does.
FEW_QUERIES = 128

_EXPLICIT_MASK = (
    "an explicit mask (from a 4-D attention_mask, a position bias, keys selected by index, a "
    "pattern of the model's own, or a mask made under torch.compile)"
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, *, softcap: float | None, dropout: float,
    mask: Tensor | None = None, **options: Any,
) -> Any:  # fmt: skip
    """`fp8_attention`, given the options that the attention function made for `attention`."""
    for option, is_given in (
        ("softcap", bool(softcap)),
        ("dropout", bool(dropout)),
        (_EXPLICIT_MASK, mask is not None),
    ):
        if is_given:
            raise NotImplementedError(
                f"attn_implementation='attentile_fp8' got {option} with over {FEW_QUERIES} "
                "queries, and 8-bit attention has none; use attn_implementation='attentile'"
            )
    if options.get("causal") and "q_offset" in options and k.dim() == 4:
        # A static cache's unfilled slots are hidden, but would still enter the means and scales.
        filled = options["q_offset"] + q.shape[1] - options["k_offset"]
        k, v = k[:, :filled], v[:, :filled]
        if options["key_mask"] is not None:
            options["key_mask"] = options["key_mask"][:, :filled]
    return attentile.fp8_attention(q, k, v, **options)
