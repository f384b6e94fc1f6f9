"""Drop-in replacements for other attention packages, with their signatures and conventions."""

from attentile.compat import (
    cudnn_nsa,
    deep_gemm,
    dsv4,
    fla_nsa,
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
    "cudnn_nsa",
    "deep_gemm",
    "dsv4",
    "fla_nsa",
    "flash_attn",
    "flash_attn_3",
    "flash_mla",
    "install",
    "mslk",
    "sageattention",
    "triton_fp8",
    "vllm",
]
