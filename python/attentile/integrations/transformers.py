"""attentile as an attention implementation of Hugging Face transformers."""

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="attentile"` available. Calling it again is harmless."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from attentile.integrations._transformers.attention import attention_forward
    from attentile.integrations._transformers.masks import make_mask

    AttentionInterface.register("attentile", attention_forward)
    # Without a mask function of the same name, transformers silently drops the padding mask.
    AttentionMaskInterface.register("attentile", make_mask)
