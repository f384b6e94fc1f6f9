"""The part of `flash_attn.layers` that models import beside the attention functions."""

from attentile.compat.flash_attn.layers import rotary

__all__ = ["rotary"]
