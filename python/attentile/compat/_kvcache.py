"""The cache function's name, without which transformers cannot import either drop-in."""

from typing import NoReturn


def flash_attn_with_kvcache(*arguments: object, **options: object) -> NoReturn:
    """Always raises NotImplementedError."""
    raise NotImplementedError(
        "attentile has no flash_attn_with_kvcache. Write the new keys and values into the cache, "
        "and call attentile.attention(q, k_cache, v_cache, seqlens_k=...)."
    )
