"""The mask function and the attention function that transformers calls."""
