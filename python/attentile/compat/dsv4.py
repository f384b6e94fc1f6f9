"""The flat two-segment decode of the nvfp4-megamoe-kernel project."""

from torch import Tensor

from attentile import v4

__all__ = ["fmha_decode"]


def fmha_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_softmax: float,
    n_comp: int,
    swa_len: int,
    is_causal: bool,
    attn_sink: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Attention of q [B, H, T, D] over k [B, N, D] and v [B, D, N]. Returns (output, LSE).

    The first `n_comp` keys are always visible, and `swa_len` keys of a window follow them. With
    `is_causal`, query t sees the window's key u only if u <= t. `attn_sink` [B, H, T] is added to
    the window's logits. We inferred both rules, and DeepSeek-V4 itself has neither:
    `v4.two_segment_attention` defaults to the model's.
    """
    return v4.two_segment_attention(
        q, k, v, n_compressed=n_comp, window_len=swa_len, causal=bool(is_causal),
        sinks=attn_sink, scale=scale_softmax, sink_mode="window_bias", align="top_left",
    )  # fmt: skip
