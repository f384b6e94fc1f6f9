"""Adapters for other libraries. None imports its library before `register()` is called."""

from attentile.integrations import sdpa, transformers

__all__ = ["sdpa", "transformers"]
