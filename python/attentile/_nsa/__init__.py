"""The operators of `attentile.nsa`."""
