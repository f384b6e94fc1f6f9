"""DeepSeek-V4's attention: a window of recent tokens, and compressed entries of all the rest."""

from attentile._preparation import prepare_v4_query as prepare_query
from attentile._preparation import write_v4_cache as write_cache

__all__ = ["prepare_query", "write_cache"]
