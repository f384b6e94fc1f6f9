"""Fast, exact attention for NVIDIA GPUs and for CPUs."""

import importlib as _importlib
import types as _types
import typing as _typing

from attentile import _requirements  # noqa: F401 (must come first)

# isort: split
from attentile import indexer, masks, mla, nsa, v4
from attentile._append import append_kv
from attentile._attention import attention, check_errors, explain, is_supported, workspace_bytes
from attentile._fp8 import fp8_attention
from attentile._indexer import topk
from attentile._merge import merge_states
from attentile._schedule import schedule

__version__ = "0.1.0"
__all__ = [
    "__version__",
    "append_kv",
    "attention",
    "check_errors",
    "explain",
    "fp8_attention",
    "indexer",
    "is_supported",
    "masks",
    "merge_states",
    "mla",
    "nsa",
    "schedule",
    "topk",
    "v4",
    "workspace_bytes",
]

if _typing.TYPE_CHECKING:
    from attentile import compat as compat
    from attentile import integrations as integrations
    from attentile import parallel as parallel
else:

    def __getattr__(name: str) -> _types.ModuleType:
        """Imports a subpackage when it is first used."""
        if name in ("compat", "integrations", "parallel"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
