"""Adapters for other libraries. None imports its library before it is used."""

from attentile.integrations import diffusers, sdpa, transformers

__all__ = ["diffusers", "sdpa", "transformers"]
