"""attentile as an attention implementation of Hugging Face transformers."""

import functools

import torch

__all__ = ["register", "use_sparse_mla"]


def register() -> None:
    """Adds "attentile" and "attentile_fp8" to the values that `attn_implementation` takes.

    Calling it again is harmless.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from attentile.integrations._transformers.attention import attention_forward
    from attentile.integrations._transformers.masks import make_mask

    AttentionInterface.register("attentile", attention_forward)
    AttentionInterface.register("attentile_fp8", functools.partial(attention_forward, in_fp8=True))
    # Without a mask function of the same name, transformers silently drops the padding mask.
    AttentionMaskInterface.register("attentile", make_mask)
    AttentionMaskInterface.register("attentile_fp8", make_mask)


def use_sparse_mla(model: torch.nn.Module) -> None:
    """Moves a deepseek_v32 model's attention, in place, to attentile's indexer and sparse MLA.

    It is for inference. The cache then holds latents in place of each head's keys and values, so
    one that was filled before does not serve. The indexer works in FP8, and may settle a near tie
    otherwise than the model's own. The weights and their names stay as they are.

    Raises:
        ValueError: The model has no such layer.
        NotImplementedError: One of its sizes is not what the kernels take.
    """
    from attentile.integrations._transformers.sparse_mla import replace_modules

    replace_modules(model)
