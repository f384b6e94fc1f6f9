"""Attention over compressed entries and a window, under one softmax."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attentile import _arguments, _autocast, _ops
from attentile._library import ops

_two_segment_attention = ops.two_segment_attention.default


def two_segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    n_compressed: int,
    window_len: int,
    causal: bool = False,
    sinks: Tensor | None = None,
    scale: float | None = None,
    sink_mode: str = "denominator",
    align: str = "bottom_right",
) -> tuple[Tensor, Tensor]:
    """Attention over `n_compressed` entries and the `window_len` keys after them, in one softmax.

    All heads share K and V. Later keys take no part, and may hold NaN. It is forward only.

    Args:
        q: [B, H, T, D], where D is 64, 128, 256 or 512.
        k: [B, N, D].
        v: [B, D, N]. With a contiguous last axis it is never copied, whatever its alignment. It may
            also be a transposed view, such as `k.mT`.
        n_compressed: How many of the first keys are compressed entries, which every query sees.
        window_len: How many keys follow them.
        causal: Query t sees the window's key u only if u <= t + window_len - T.
        sinks: [H], or [B, H, T] with 1 for any axis that is shared.
        scale: Multiplies q·k, and is positive. The default is D ** -0.5.
        sink_mode: With "denominator", a sink is a logit that joins the softmax and has no value.
            With "window_bias", it is added to the logit of each key of the window.
        align: With "top_left", the causal rule is u <= t.

    Returns:
        The output, shaped like `q`, and the float32 LSE, [B, H, T], which includes the sinks.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The call needs a gradient, or its back end cannot serve it.
    """
    arguments = _operator_arguments(
        q, k, v, n_compressed=n_compressed, window_len=window_len, causal=causal, sinks=sinks,
        scale=scale, sink_mode=sink_mode, align=align,
    )  # fmt: skip
    try:
        out, lse = (_two_segment_attention if torch.compiler.is_compiling() else _attend)(
            *arguments
        )
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return out, lse


def describe(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    """The plan's description. Runs nothing."""
    arguments = _operator_arguments(q, k, v, **options)
    return str(_ops.below_autograd(ops.explain_two_segment_attention.default, arguments))


def _operator_arguments(
    q: object, k: object, v: object, *, n_compressed: object, window_len: object,
    causal: object = False, sinks: object = None, scale: object = None,
    sink_mode: object = "denominator", align: object = "bottom_right",
) -> tuple[Any, ...]:  # fmt: skip
    if sink_mode not in ("denominator", "window_bias"):
        raise ValueError(f"sink_mode is {sink_mode!r}; it must be 'denominator' or 'window_bias'")
    return (
        *_autocast.with_keys(
            _arguments.tensor("q", q, q), _arguments.tensor("k", k, q), _arguments.tensor("v", v, q)
        ),
        None if sinks is None else _arguments.tensor("sinks", sinks, q),
        _arguments.integer("n_compressed", n_compressed),
        _arguments.integer("window_len", window_len),
        _arguments.flag("causal", causal),
        _arguments.is_top_left(align),
        sink_mode == "window_bias",
        None if scale is None else _arguments.real("scale", scale),
    )


def _needs_gradient(x: Tensor) -> bool:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
        return True
    return x.requires_grad and torch.is_grad_enabled()


def _attend(*arguments: Any) -> Any:
    if any(x is not None and _needs_gradient(x) for x in arguments[:4]):
        raise NotImplementedError(
            "an argument needs a gradient, but attentile.v4.two_segment_attention is forward only; "
            "use torch.no_grad(), or detach it"
        )
    return _ops.below_autograd(_two_segment_attention, arguments)


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
_kernels.impl("two_segment_attention", _attend)
torch.library.register_fake(_two_segment_attention, _fake)
