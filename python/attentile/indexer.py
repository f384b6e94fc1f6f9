"""DeepSeek's lightning indexer, which chooses the keys that sparse attention reads."""

from attentile._indexer import logits, select, topk, workspace_bytes
from attentile._indexer_loss import kl_loss
from attentile._preparation import write_index_cache as write_cache

__all__ = ["kl_loss", "logits", "select", "topk", "workspace_bytes", "write_cache"]
