"""attentile and its peers, each behind the same call.

A contender is a function of a workload. It does what a server would do once for all layers, and
returns its forward call, or None where it is not installed or cannot serve that workload.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attentile
from attentile._bench.inputs import sequence_starts
from attentile._bench.results import DETERMINISTIC_SUFFIX, OURS
from attentile._bench.workloads import AnyWorkload, Workload

Call = Callable[[Tensor, Tensor, Tensor], Tensor]
_Served = TypeVar("_Served", bound=AnyWorkload)
Contender = Callable[[_Served], Call | None]


def real_package(name: str) -> Any:
    """A peer's module; None if it is missing, or if one of our drop-ins answers to its name."""
    if not find_spec(name):
        return None
    module = import_module(name)
    return None if module.__name__.startswith("attentile.") else module


def gpu_package(device: str, name: str) -> Any:
    """As `real_package`, for a peer that serves only a GPU's rows."""
    return real_package(name) if device == "cuda" else None


def attentile_options(workload: Workload) -> dict[str, Any]:
    return {"causal": workload.causal, "window": workload.window, **_packing(workload)}


def _ours(workload: Workload, *, deterministic: bool = False) -> Call | None:
    if deterministic and not workload.backward:
        return None
    options = {**attentile_options(workload), "deterministic": deterministic}

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = attentile.attention(q, k, v, **options)
        return out

    return call


def _cudnn(workload: Workload) -> Call | None:
    if workload.device != "cuda" or workload.packed or workload.window:
        return None
    return sdpa_call(workload, SDPBackend.CUDNN_ATTENTION)


def _fa2(workload: Workload) -> Call | None:
    if workload.device != "cuda" or workload.head_dim != workload.value_dim:
        return None
    if package := real_package("flash_attn"):
        return flash_package_call(workload, package)
    if not workload.packed and not workload.window:
        return sdpa_call(workload, SDPBackend.FLASH_ATTENTION)

    # PyTorch's copy of the kernel has windows and packing, but SDPA does not pass them on.
    starts = _packing(workload).get("cu_seqlens_q")
    longest = max(workload.lengths)
    left, right = workload.window or (None, None)
    forward = torch.ops.aten._flash_attention_forward
    return lambda q, k, v: forward(
        *(q, k, v, starts, starts, longest, longest),
        dropout_p=0.0,
        is_causal=workload.causal,
        return_debug_mask=False,
        window_size_left=left,
        window_size_right=right,
    )[0]


def _fa3(workload: Workload, *, deterministic: bool = False) -> Call | None:
    if workload.device != "cuda" or not (package := real_package("flash_attn_interface")):
        return None
    if deterministic and (not workload.backward or workload.head_dim == 256):
        return None
    return flash_package_call(workload, package, deterministic=deterministic)


def _flex(workload: Workload) -> Call | None:
    # Compiling takes seconds a row, so FlexAttention runs only where cuDNN cannot.
    if workload.device != "cuda" or not (workload.packed or workload.window):
        return None
    from torch._functorch import config as functorch_config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    tokens = _tokens_per_item(workload)
    block_mask = create_block_mask(_mask_rule(workload), None, None, tokens, tokens, device="cuda")
    compiled: Any = torch.compile(flex_attention, dynamic=False)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # A backward pass that may overwrite its saved tensors could not be repeated.
        with functorch_config.patch(donated_buffer=False):
            out: Tensor = compiled(q, k, v, block_mask=block_mask, enable_gqa=True)
        return out

    return _heads_first(call)


def _cpu_sdpa(workload: Workload) -> Call | None:
    if workload.device != "cpu":
        return None
    mask = None
    if workload.packed or workload.window:
        positions = torch.arange(_tokens_per_item(workload))
        mask = _mask_rule(workload)(None, None, positions[:, None], positions)
    return sdpa_call(workload, SDPBackend.FLASH_ATTENTION, mask)


OUR_CONTENDERS: dict[str, Contender[Workload]] = {
    OURS: _ours,
    OURS + DETERMINISTIC_SUFFIX: partial(_ours, deterministic=True),
}
PEERS: dict[str, Contender[Workload]] = {
    "cudnn": _cudnn,
    "fa2": _fa2,
    "fa3": _fa3,
    "fa3" + DETERMINISTIC_SUFFIX: partial(_fa3, deterministic=True),
    "flex": _flex,
    "sdpa": _cpu_sdpa,
}


def _packing(workload: Workload) -> dict[str, Any]:
    """The arguments for packed sequences, which all contenders name alike."""
    if not workload.packed:
        return {}
    starts = torch.tensor(sequence_starts(workload), dtype=torch.int32, device=workload.device)
    longest = max(workload.lengths)
    return {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }


def _tokens_per_item(workload: Workload) -> int:
    return sum(workload.lengths) if workload.packed else workload.lengths[0]


def _mask_rule(workload: Workload) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
    """Visibility as a function of (batch, head, query index, key index)."""
    causal, packed, width = workload.causal, workload.packed, workload.visible_keys
    documents = torch.repeat_interleave(torch.tensor(workload.lengths, dtype=torch.int32))
    documents = documents.to(workload.device)

    def is_visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        visible = key <= query if causal else key >= 0
        if width is not None:
            visible = visible & (key > query - width)
        if packed:
            visible = visible & (documents[query] == documents[key])
        return visible

    return is_visible


def _heads_first(call: Call) -> Call:
    """Adapts a call on [B, H, S, D] tensors to our layouts, by views alone."""

    def adapted(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.ndim == 3:
            return adapted(q[None], k[None], v[None]).squeeze(0)  # Indexing would copy, backward.
        return call(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    return adapted


def sdpa_call(workload: AnyWorkload, backend: SDPBackend, mask: Tensor | None = None) -> Call:
    causal = workload.causal and mask is None
    grouped = workload.heads != workload.kv_heads

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)

    return _heads_first(call)


def flash_package_call(workload: Workload, package: Any, **extras: Any) -> Call:
    function = package.flash_attn_varlen_func if workload.packed else package.flash_attn_func
    window = workload.window or (-1, -1)
    options = {"causal": workload.causal, "window_size": window, **_packing(workload), **extras}

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = function(q, k, v, **options)
        # Early releases of FlashAttention-3 always return the LSE too.
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out

    return call
