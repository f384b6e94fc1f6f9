"""Native Sparse Attention: compressed entries, selected blocks and a window, joined by gates."""

from attentile._nsa.attention import attention
from attentile._nsa.compression import compression_attention, select_blocks
from attentile._nsa.pooling import compress
from attentile._nsa.selection import selection_attention

__all__ = ["attention", "compress", "compression_attention", "select_blocks", "selection_attention"]
