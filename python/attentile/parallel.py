"""Attention over sequences that are shared out among the ranks of a process group."""

from attentile._parallel.ring import ring_attention, zigzag_indices
from attentile._parallel.ulysses import ulysses_attention

__all__ = ["ring_attention", "ulysses_attention", "zigzag_indices"]
