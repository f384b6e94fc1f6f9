"""DeepSeek's lightning indexer, which chooses the keys that sparse attention reads."""

from attentile._indexer import logits, select, topk, workspace_bytes

__all__ = ["logits", "select", "topk", "workspace_bytes"]
