"""Values for `attention`'s `block_mask` and `key_ranges`, and pictures of them."""

from attentile._masks.block_mask import BlockMask
from attentile._masks.drawing import draw
from attentile._masks.ranges import causal_with_spans, documents, global_and_window, shared_prompt

__all__ = [
    "BlockMask",
    "causal_with_spans",
    "documents",
    "draw",
    "global_and_window",
    "shared_prompt",
]
