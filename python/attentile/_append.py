"""Writing new keys and values into a cache."""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _any_requires_grad,
    _dispatch_call_boxed,
    _increment_version,
)

from attentile import _arguments, _ops
from attentile._library import ops

_append_kv = ops.append_kv.default
_APPEND_EAGERLY = ops.append_eagerly.default._handle


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    *,
    seqlens_k: Tensor,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_positions: Tensor | None = None,
) -> None:
    """Writes sequence b's new tokens into the caches, in place, from token `seqlens_k[b]` on.

    The caller then advances `seqlens_k`. Nothing outside the caches is ever written. A GPU leaves
    out a sequence with bad offsets, too little room or a position outside the rotary tables, and
    the tokens of a page outside the pool; `check_errors` then raises. The CPU raises at once, and
    writes nothing. Two sequences must not write to the same slot.

    It is one launch; under `torch.compile`, two if a cache starts inside a larger tensor.

    Args:
        k_cache: [B, Sk, Hk, D], or [pages, page_size, Hk, D] with `page_table`, in the dtype of `k`
            or float8_e4m3fn. It may have any outer strides, and is never copied. D is at most 576.
        v_cache: Like `k_cache`, with a last axis of its own. None, with `v`, for an MLA cache.
        k: [B, n, Hk, D], or [T, Hk, D] with `cu_seqlens`.
        v: Like `k`, with the last axis of `v_cache`.
        seqlens_k: [B], how many tokens each sequence's cache holds before the call.
        page_table: [B, pages_per_sequence]. Only the entries of the pages written are read.
        cu_seqlens: [B + 1], where each packed sequence starts in `k`, and where the last ends.
        k_scale: For an FP8 cache: a float, or a float32 tensor that broadcasts to [B, Hk]. The
            cache gets k / k_scale, rounded to nearest and saturated at 448; a scale of 0 stores 0.
        v_scale: Likewise for `v`.
        rotary_cos: [positions, R / 2], in float32 or the dtype of `k`. RoPE turns each pair (a, b)
            of a key's first R channels into (a cos - b sin, a sin + b cos), in float32.
        rotary_sin: Like `rotary_cos`.
        rotary_interleaved: Pair u is channels (2u, 2u + 1), not (u, u + R / 2).
        rotary_positions: [B], the position of each sequence's first new token in the tables. The
            default is `seqlens_k`.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value, or needs a gradient.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    k_scales = (None, None) if k_scale is None else _split_scale("k_scale", k_scale, k)
    v_scales = (None, None) if v_scale is None else _split_scale("v_scale", v_scale, k)
    interleaved = rotary_interleaved is not False and _arguments.flag(
        "rotary_interleaved", rotary_interleaved
    )
    arguments = (
        k_cache, v_cache, k, v, seqlens_k, page_table, cu_seqlens, *k_scales, *v_scales,
        rotary_cos, rotary_sin, interleaved, rotary_positions,
    )  # fmt: skip
    traced = torch.compiler.is_compiling()
    if not traced and type(k) is type(k_cache) is Tensor and _try_eagerly(arguments):
        return
    for name, x in (("k", k), ("k_cache", k_cache), ("seqlens_k", seqlens_k)):
        _arguments.tensor(name, x, k, "k")
    for name, optional in (
        ("v_cache", v_cache), ("v", v), ("page_table", page_table), ("cu_seqlens", cu_seqlens),
        ("k_scale", k_scales[0]), ("v_scale", v_scales[0]), ("rotary_cos", rotary_cos),
        ("rotary_sin", rotary_sin), ("rotary_positions", rotary_positions),
    ):  # fmt: skip
        if optional is not None:
            _arguments.tensor(name, optional, k, "k")
    try:
        (ops.append_kv_traced.default if traced else _append_kv)(*arguments)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise


def _split_scale(name: str, value: object, k: Tensor) -> tuple[Tensor | None, float | None]:
    return (value, None) if isinstance(value, Tensor) else _arguments.cache_scale(name, value, k)


def _try_eagerly(arguments: tuple[Any, ...]) -> bool:
    """Skips the checks in Python. A refused call writes nothing, and the general path says why."""
    if torch.is_grad_enabled() and _any_requires_grad(*arguments[:4]):
        return False
    try:
        _dispatch_call_boxed(_APPEND_EAGERLY, *arguments)
    except (RuntimeError, ValueError):
        return False
    _mark_written(*arguments[:2])
    return True


def _mark_written(k_cache: Tensor, v_cache: Tensor | None) -> None:
    _increment_version((k_cache,) if v_cache is None else (k_cache, v_cache))


def _refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise ValueError(
            "k, v or a cache requires grad, but append_kv has no backward pass; use "
            "torch.no_grad(), or detach them"
        )


def _write(*arguments: Any) -> None:
    """The operator's autograd kernel."""
    _refuse_gradients(*arguments[:4])
    _ops.below_autograd(_append_kv, arguments)
    _mark_written(*arguments[:2])


def _write_traced(k_cache: Tensor, v_cache: Tensor | None, *arguments: Any) -> None:
    """Inductor clones one of two inputs that share a storage, if a single operator writes both.

    One of such a pair has an offset. Dynamo cannot always read it, so this is an operator.
    """
    if v_cache is None or k_cache.storage_offset() + v_cache.storage_offset() == 0:
        _append_kv(k_cache, v_cache, *arguments)
        return
    _refuse_gradients(k_cache, v_cache, *arguments[:2])
    ops.append_k.default(k_cache, v_cache, *arguments)
    ops.append_v.default(k_cache, v_cache, *arguments)


_kernels = torch.library.Library("attentile", "FRAGMENT")
_kernels.define(str(_append_kv._schema).replace("attentile::append_kv", "append_kv_traced"))
_kernels.impl("append_kv_traced", _write_traced, "CompositeImplicitAutograd")
_kernels.impl("append_kv", _write, "Autograd")
_kernels.impl("append_eagerly", torch.library.fallthrough_kernel, "Autograd")
for _operator in (ops.append_kv, ops.append_k, ops.append_v):
    torch.library.register_fake(_operator.default, lambda *arguments: None)
