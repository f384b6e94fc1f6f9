"""Dense attention, and the questions that can be asked about a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import _arguments, _autograd, _dropout, _ops
from attentile._ops import Call


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    align: str = "bottom_right",
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_bias: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    q_offset: int | None = None,
    k_offset: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Computes softmax(scale * q @ k.T) @ v for each sequence and head.

    Gradients flow from the output and the LSE to q, k, v, `sinks`, `key_bias` and `mask`.

    Args:
        q: [B, Sq, H, D], or [Tq, H, D] with `cu_seqlens_q`.
        k: [B, Sk, Hk, D], or [Tk, Hk, D] with `cu_seqlens_k`. Hk divides H.
        v: Like `k`, with a last axis of its own, Dv.
        scale: Multiplies q·k. The default is D ** -0.5.
        causal: A query sees no key after its own position.
        window: (left, right), how many keys a query sees on each side of its own position. None or
            a negative number leaves that side unlimited.
        align: Query i of M sits among N keys at i + N - M ("bottom_right") or at i ("top_left").
        chunk: A query sees only its own run of this many positions.
        softcap: Turns each scaled score x into softcap * tanh(x / softcap).
        sinks: [H], one extra logit in each row's softmax, whose value vector is zero.
        alibi_slopes: [H] or [B, H]. Subtracts slope * distance from each score.
        key_mask: Boolean [B, Sk], or [Tk] with `cu_seqlens_k`. Keys under False may hold NaN.
        key_bias: Shaped like `key_mask`, and added to each score of that key.
        mask: Broadcasts to [B, H, Sq, Sk]. Boolean (True is visible), or added to the scores.
        dropout: The share of weights that are dropped, drawn from PyTorch's generator.
        q_offset: Added to the query positions that masks and ALiBi see.
        k_offset: Likewise for keys.
        cu_seqlens_q: [B + 1], where each packed sequence starts in `q`, and where the last ends.
        cu_seqlens_k: Likewise for `k` and `v`.
        max_seqlen_q: A bound on the query lengths, which guides the choice of tiles.
        max_seqlen_k: Likewise for keys.
        seqlens_q: [B], how many of each sequence's queries are in use. The rest get output 0.
        seqlens_k: Likewise for keys. The rest may hold NaN.
        deterministic: Gradients have the same bits on every run. PyTorch's global switch,
            `torch.use_deterministic_algorithms`, asks for this too.
        sm_margin: How many of the GPU's multiprocessors to leave free for other kernels.
        return_lse: Also return each row's log-sum-exp: float32 [B, H, Sq], or [H, Tq].
        out: Where to write the output. A call that needs gradients cannot take it.

    Returns:
        The output, shaped like `q` with Dv as its last axis; with `return_lse`, (output, LSE).

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    call = _flatten(
        q, k, v, scale, causal, window, align, chunk, softcap, sinks, alibi_slopes, key_mask,
        key_bias, mask, dropout, q_offset, k_offset, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, seqlens_q, seqlens_k, deterministic, sm_margin, return_lse, out,
    )  # fmt: skip
    if call.dropout:
        call = call._replace(seed=_dropout.draw_seed(q.device))
    return _run(call, out)


_DEFAULTS: dict[str, Any] = dict(attention.__kwdefaults__ or {})


def attention_with_seed(seed: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention`, for a caller that has drawn dropout's seed with `_dropout.draw_seed`."""
    call = _flatten(q, k, v, **(_DEFAULTS | options))
    return _run(call._replace(seed=seed), options.get("out"))


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    """Names the back end, kernel and tiles that `attention` would use, and runs nothing.

    Takes the arguments of `attention`, and raises what it would raise for them.
    """
    if unknown := options.keys() - _DEFAULTS.keys():
        raise TypeError(f"attention() got an unexpected keyword argument {min(unknown)!r}")
    call = _flatten(q, k, v, **(_DEFAULTS | options))
    out = options.get("out")
    _autograd.needs_gradient(call, out)
    if out is None and (dtype := _autocast_dtype(q)) is not None:
        q, k, v = (
            x.new_empty((), dtype=dtype).expand(x.shape) if _is_autocast(x) else x
            for x in (q, k, v)
        )
    try:
        return str(_ops.explain(out, q, k, v, *call[3:]))
    except RuntimeError as error:
        _ops.raise_if_unsupported(error)
        raise


def is_supported(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> bool:
    """Says whether `attention` takes these arguments, and runs nothing. `explain` says why not."""
    try:
        explain(q, k, v, **options)
    except (ValueError, NotImplementedError):
        return False
    return True


def check_errors() -> None:
    """Raises ValueError if a GPU call has met bad lengths since the last check.

    A kernel cannot raise, so it treats the sequence at fault as empty and sets a flag. This waits
    for the GPU, reads the flag and clears it.
    """
    _ops.check_errors()


def _run(call: Call, out: Tensor | None) -> Any:
    if out is None and (dtype := _autocast_dtype(call.q)) is not None:
        q, k, v = (x.to(dtype) if _is_autocast(x) else x for x in (call.q, call.k, call.v))
        call = call._replace(q=q, k=k, v=v)
    try:
        results = _autograd.attention(call, out)
    except RuntimeError as error:
        _ops.raise_if_unsupported(error)
        raise
    return results if call.return_lse else results[0]


def _flatten(
    q: object, k: object, v: object, scale: object, causal: object, window: object, align: object,
    chunk: object, softcap: object, sinks: object, alibi_slopes: object, key_mask: object,
    key_bias: object, mask: object, dropout: object, q_offset: object, k_offset: object,
    cu_seqlens_q: object, cu_seqlens_k: object, max_seqlen_q: object, max_seqlen_k: object,
    seqlens_q: object, seqlens_k: object, deterministic: object, sm_margin: object,
    return_lse: object, out: object,
) -> Call:  # fmt: skip
    """Checks the Python types, and lists the arguments in the operators' order.

    Every call pays for this, so an option at its default is passed over without a function call.
    """
    left, right = (None, None) if window is None else _arguments.window_sides(window)
    call = Call(
        _arguments.tensor("q", q, q),
        _arguments.tensor("k", k, q),
        _arguments.tensor("v", v, q),
        return_lse is not False and _arguments.flag("return_lse", return_lse),
        causal is not False and _arguments.flag("causal", causal),
        None if scale is None else _arguments.real("scale", scale),
        left,
        right,
        align != "bottom_right" and _arguments.is_top_left(align),
        None if chunk is None else _arguments.integer("chunk", chunk),
        None if softcap is None else _arguments.real("softcap", softcap),
        None if q_offset is None else _arguments.integer("q_offset", q_offset),
        None if k_offset is None else _arguments.integer("k_offset", k_offset),
        None if max_seqlen_q is None else _arguments.length_bound("max_seqlen_q", max_seqlen_q),
        None if max_seqlen_k is None else _arguments.length_bound("max_seqlen_k", max_seqlen_k),
        None if sm_margin is None else _arguments.integer("sm_margin", sm_margin),
        (dropout if type(dropout) is float else _arguments.real("dropout", dropout)) or None,
        deterministic is not False and _arguments.flag("deterministic", deterministic),
        None if sinks is None else _arguments.tensor("sinks", sinks, q),
        None if alibi_slopes is None else _arguments.tensor("alibi_slopes", alibi_slopes, q),
        None if key_mask is None else _arguments.tensor("key_mask", key_mask, q),
        None if key_bias is None else _arguments.tensor("key_bias", key_bias, q),
        None if mask is None else _arguments.tensor("mask", mask, q),
        None if cu_seqlens_q is None else _arguments.tensor("cu_seqlens_q", cu_seqlens_q, q),
        None if cu_seqlens_k is None else _arguments.tensor("cu_seqlens_k", cu_seqlens_k, q),
        None if seqlens_q is None else _arguments.tensor("seqlens_q", seqlens_q, q),
        None if seqlens_k is None else _arguments.tensor("seqlens_k", seqlens_k, q),
    )
    if out is not None:
        _arguments.tensor("out", out, q)
    return call


def _autocast_dtype(q: Tensor) -> torch.dtype | None:
    device_type = "cuda" if q.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _is_autocast(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64
