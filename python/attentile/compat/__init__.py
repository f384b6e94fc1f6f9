"""Drop-in replacements for other attention packages, with their signatures and conventions."""

from attentile.compat import (
    deep_gemm,
    dsv4,
    flash_attn,
    flash_attn_3,
    flash_mla,
    mslk,
    sageattention,
    triton_fp8,
    vllm,
)
from attentile.compat._install import install

__all__ = [
    "deep_gemm",
    "dsv4",
    "flash_attn",
    "flash_attn_3",
    "flash_mla",
    "install",
    "mslk",
    "sageattention",
    "triton_fp8",
    "vllm",
]
