"""DeepSeek-V4's attention: a window of recent tokens, and compressed entries of all the rest."""

from attentile._compress import compress
from attentile._preparation import prepare_v4_query as prepare_query
from attentile._preparation import write_v4_cache as write_cache
from attentile._two_segment import two_segment_attention
from attentile._v4_attention import attention, workspace_bytes

__all__ = [
    "attention",
    "compress",
    "prepare_query",
    "two_segment_attention",
    "workspace_bytes",
    "write_cache",
]
