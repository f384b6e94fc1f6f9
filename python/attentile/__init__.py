"""Fast, exact attention for Hopper GPUs and for CPUs."""

from attentile._attention import attention, check_errors, explain, is_supported

__version__ = "0.1.0"
__all__ = ["__version__", "attention", "check_errors", "explain", "is_supported"]
