"""Adapters for other libraries. None imports its library before `register()` is called."""

from attentile.integrations import transformers

__all__ = ["transformers"]
