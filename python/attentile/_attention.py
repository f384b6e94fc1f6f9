"""Attention, and the questions that can be asked about a call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import _arguments, _autocast, _autograd, _dropout, _ops, _shortcut
from attentile._masks.block_mask import BlockMask
from attentile._ops import Call
from attentile._variants import SCALED_ATTENTION, Scaling

_OUT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)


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
    key_ranges: Tensor | None = None,
    block_mask: BlockMask | None = None,
    dropout: float = 0.0,
    q_offset: int | None = None,
    k_offset: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    tree_mask: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    num_splits: int = 0,
    sm_margin: int | None = None,
    schedule: Tensor | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Computes softmax(scale * q @ k.T) @ v for each sequence and head.

    Gradients flow from the output and the LSE to q, k, v, `sinks`, `key_bias` and `mask`. A call
    with `page_table`, `tree_mask` or any FP8 tensor is forward only.

    Args:
        q: [B, Sq, H, D], or [Tq, H, D] with `cu_seqlens_q`. It may be float8_e4m3fn if k is.
        k: [B, Sk, Hk, D], or [Tk, Hk, D] with `cu_seqlens_k`. Hk divides H. With `page_table`,
            [pages, page_size, Hk, D]. Its dtype is q's, or float8_e4m3fn.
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
        key_ranges: Integer [Sq, R, 2], [B, Sq, R, 2] or [B, H, Sq, R, 2], where B and H may be 1. A
            query sees the union of its R [start, end) ranges of keys. R is at most 8.
        block_mask: A `masks.BlockMask`. Like `key_ranges`, it takes no lengths or pages.
        dropout: The share of weights that are dropped, drawn from PyTorch's generator.
        q_offset: Added to the query positions that masks and ALiBi see.
        k_offset: Likewise for keys.
        cu_seqlens_q: [B + 1], where each packed sequence starts in `q`, and where the last ends.
        cu_seqlens_k: Likewise for `k` and `v`.
        max_seqlen_q: A bound on the query lengths, which guides the choice of tiles.
        max_seqlen_k: Likewise for keys.
        seqlens_q: [B], how many of each sequence's queries are in use. The rest get output 0.
        seqlens_k: Likewise for keys. The rest may hold NaN.
        page_table: [B, pages_per_sequence], the pages of `k` and `v` that hold each sequence.
        tree_mask: Boolean [T, T] or [B, T, T]. Of a sequence's last M keys, its query i of M sees
            key j only where entry (i, j) is True.
        q_scale: For an FP8 q: real = stored * scale. A number, or float32 that broadcasts to
            [B, Hk].
        k_scale: Likewise for FP8 keys.
        v_scale: Likewise for FP8 values.
        out_scale: Likewise for an FP8 output, which is rounded to nearest and saturates at 448.
        out_dtype: q's dtype or float8_e4m3fn. For an FP8 q, also bfloat16 (the default) or float16.
        deterministic: Gradients have the same bits on every run. PyTorch's global switch,
            `torch.use_deterministic_algorithms`, asks for this too.
        batch_invariant: A sequence's bits depend on no other sequence, nor on its place.
        num_splits: The most parts that a sequence's keys are split into. 0 leaves it to the plan.
        sm_margin: How many of the GPU's multiprocessors to leave free for other kernels.
        schedule: From `attentile.schedule`. Saves this call the sharing out of its work.
        workspace: A uint8 vector of at least `workspace_bytes`, to use as scratch memory.
        return_lse: Also return each row's log-sum-exp: float32 [B, H, Sq], or [H, Tq].
        out: Where to write the output. Its dtype stands for `out_dtype`. A call that needs
            gradients cannot take it.

    Returns:
        The output, shaped like `q` with Dv as its last axis; with `return_lse`, (output, LSE).

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    is_scaled = q_scale is not None or out_scale is not None or out_dtype is not None
    if (
        seqlens_k is not None and not is_scaled
        and chunk is None and alibi_slopes is None and key_mask is None and key_bias is None
        and mask is None and q_offset is None and k_offset is None and cu_seqlens_k is None
        and max_seqlen_k is None and seqlens_q is None and tree_mask is None and sm_margin is None
        and key_ranges is None and block_mask is None
        and return_lse is False and deterministic is False
        and align == "bottom_right"
        and type(dropout) is float and not dropout
        and type(num_splits) is int and not num_splits
    ):  # fmt: skip
        result = _shortcut.decode(
            q, k, v, seqlens_k, page_table, schedule, causal, scale, None, k_scale, v_scale,
            window, softcap, sinks, cu_seqlens_q, max_seqlen_q, batch_invariant, out, workspace,
        )  # fmt: skip
        if result is not None:
            return result
    call = _flatten(
        q, k, v, scale, causal, window, align, chunk, softcap, sinks, alibi_slopes, key_mask,
        key_bias, mask, dropout, q_offset, k_offset, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, seqlens_q, seqlens_k, page_table, tree_mask, k_scale, v_scale, deterministic,
        batch_invariant, num_splits, sm_margin, schedule, workspace, return_lse, out, key_ranges,
        block_mask,
    )  # fmt: skip
    if call.dropout:
        call = call._replace(seed=_dropout.draw_seed(q.device))
    scaling = _flatten_scaling(q, q_scale, out_scale, out_dtype) if is_scaled else None
    return run(call, out, workspace, scaling)


_SCALING_OPTIONS = ("q_scale", "out_scale", "out_dtype")
_DEFAULTS: dict[str, Any] = {
    name: value
    for name, value in (attention.__kwdefaults__ or {}).items()
    if name not in _SCALING_OPTIONS
}


def make_call(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Call:
    """From any of `attention`'s options but those that a `Scaling` holds."""
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(f"attention() got an unexpected keyword argument {name!r}")
    return _flatten(q, k, v, **{**_DEFAULTS, **options})


def parse(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Call, Scaling | None]:
    """From any of `attention`'s options. Takes the scaling's out of `options`."""
    q_scale, out_scale, out_dtype = [options.pop(name, None) for name in _SCALING_OPTIONS]
    call = make_call(q, k, v, options)
    if q_scale is None and out_scale is None and out_dtype is None:
        return call, None
    return call, _flatten_scaling(q, q_scale, out_scale, out_dtype)


def attention_with_seed(seed: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention`, for a caller that has drawn dropout's seed with `_dropout.draw_seed`."""
    call, scaling = parse(q, k, v, options)
    return run(call._replace(seed=seed), options.get("out"), options.get("workspace"), scaling)


def attend_latent(q: Tensor, k: Tensor, v: Tensor, q_latent: Tensor, **options: Any) -> Any:
    """`attention` with the scores q·k + q_latent·v, where `q_latent` is shaped like the output."""
    call, scaling = parse(q, k, v, options)
    call = call._replace(q_latent=_arguments.tensor("q_latent", q_latent, q))
    return run(call, options.get("out"), options.get("workspace"), scaling)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    """Names the back end, kernel and tiles that `attention` would use, and runs nothing.

    Takes the arguments of `attention`, and raises what it would raise for them.
    """
    call, scaling = parse(q, k, v, options)
    return plan(call, options.get("out"), options.get("workspace"), scaling)[0]


def workspace_bytes(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> int:
    """The size of the `workspace` that `attention` needs for these arguments. Runs nothing.

    It depends on shapes and options, and never on what the tensors hold.
    """
    call, scaling = parse(q, k, v, options)
    return plan(call, options.get("out"), None, scaling)[1]


def is_supported(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> bool:
    """Says whether `attention` takes these arguments, and runs nothing. `explain` says why not."""
    try:
        explain(q, k, v, **options)
    except (ValueError, NotImplementedError):
        return False
    return True


def check_errors() -> None:
    """Raises ValueError if a GPU call has met bad lengths or page ids since the last check.

    A kernel cannot raise, so it treats the sequence or page at fault as empty and sets a flag. This
    waits for the GPU, reads the flag and clears it.
    """
    try:
        _ops.check_errors()
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise


def run(
    call: Call, out: Tensor | None, workspace: Tensor | None, scaling: Scaling | None = None
) -> Any:
    if out is None:
        call, scaling = autocast(call, scaling, Tensor.to)
    if scaling is not None and not scaling.is_idle(call, out):
        return SCALED_ATTENTION.run(scaling, call, out, workspace)
    try:
        results = _autograd.attention(call, out, workspace)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return results if call.return_lse else results[0]


def plan(
    call: Call, out: Tensor | None, workspace: Tensor | None, scaling: Scaling | None = None
) -> tuple[str, int]:
    """The description of the call's plan, and the size of its workspace."""
    cast, scaling = autocast(call, scaling, stand_in) if out is None else (call, scaling)
    if scaling is not None and not scaling.is_idle(cast, out):
        SCALED_ATTENTION.refuse_derivatives(out, *scaling, *call)
        return SCALED_ATTENTION.plan(scaling, cast, out, workspace)
    _autograd.needs_gradient(call, out, workspace)
    try:
        return _ops.explain(out, workspace, *cast)  # type: ignore[no-any-return]
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise


def _flatten(
    q: object, k: object, v: object, scale: object, causal: object, window: object, align: object,
    chunk: object, softcap: object, sinks: object, alibi_slopes: object, key_mask: object,
    key_bias: object, mask: object, dropout: object, q_offset: object, k_offset: object,
    cu_seqlens_q: object, cu_seqlens_k: object, max_seqlen_q: object, max_seqlen_k: object,
    seqlens_q: object, seqlens_k: object, page_table: object, tree_mask: object, k_scale: object,
    v_scale: object, deterministic: object, batch_invariant: object, num_splits: object,
    sm_margin: object, schedule: object, workspace: object, return_lse: object, out: object,
    key_ranges: object, block_mask: object,
) -> Call:  # fmt: skip
    """Checks the Python types, and lists the arguments in the operators' order.

    Every call pays for this, so an option at its default is passed over without a function call.
    """
    left, right = (None, None) if window is None else _arguments.window_sides(window)
    q = _arguments.tensor("q", q, q)
    k_scales = (None, None) if k_scale is None else _arguments.cache_scale("k_scale", k_scale, q)
    v_scales = (None, None) if v_scale is None else _arguments.cache_scale("v_scale", v_scale, q)
    k = _arguments.tensor("k", k, q)
    blocks = (None, None) if block_mask is None else _flatten_block_mask(block_mask, q, k)
    call = Call(
        q,
        k,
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
        None,
        None,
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
        None if key_ranges is None else _flatten_key_ranges(key_ranges, q),
        blocks[0],
        blocks[1],
        None,
        None if page_table is None else _arguments.tensor("page_table", page_table, q),
        None if tree_mask is None else _arguments.tensor("tree_mask", tree_mask, q),
        k_scales[0],
        v_scales[0],
        None,
        None if schedule is None else _arguments.tensor("schedule", schedule, q),
        k_scales[1],
        v_scales[1],
        None,
        None
        if type(num_splits) is int and not num_splits
        else _arguments.integer("num_splits", num_splits),
        batch_invariant is not False and _arguments.flag("batch_invariant", batch_invariant),
    )
    if workspace is not None:
        _arguments.tensor("workspace", workspace, q)
    if out is not None:
        _arguments.tensor("out", out, q)
    return call


def _flatten_key_ranges(given: object, q: Tensor) -> Tensor:
    ranges = _arguments.tensor("key_ranges", given, q)
    if not 3 <= ranges.dim() <= 5 or ranges.shape[-1] != 2:
        raise ValueError(
            f"key_ranges has shape {list(ranges.shape)}; it must be [queries, ranges, 2], which "
            "[batch] or [batch, heads] may precede"
        )
    rows = ranges.flatten(-2)
    if rows.dim() == 2:
        return rows[None, None]
    return rows[:, None] if rows.dim() == 3 else rows


def _flatten_block_mask(mask: object, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"block_mask has type {type(mask).__module__}.{type(mask).__name__}; it must be an "
            "attentile.masks.BlockMask, which from_grid, from_function and from_flex make"
        )
    if q.dim() == k.dim() == 4 and (mask.queries != q.shape[1] or mask.keys != k.shape[1]):
        raise ValueError(
            f"block_mask was made for {mask.queries} queries and {mask.keys} keys; q has "
            f"{q.shape[1]} and k {k.shape[1]}"
        )
    return (
        _arguments.tensor("block_mask", mask.blocks, q),
        _arguments.tensor("block_mask.patterns", mask.patterns, q),
    )


def _flatten_scaling(q: Tensor, q_scale: object, out_scale: object, out_dtype: object) -> Scaling:
    q_scales = (None, None) if q_scale is None else _arguments.cache_scale("q_scale", q_scale, q)
    out_scales = (
        (None, None) if out_scale is None else _arguments.cache_scale("out_scale", out_scale, q)
    )
    dtype = None if out_dtype is None else _arguments.dtype("out_dtype", out_dtype, _OUT_TYPES)
    return Scaling(q_scales[0], out_scales[0], q_scales[1], out_scales[1], dtype)


def stand_in(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What a plan needs of `x.to(dtype)`, without the memory."""
    return x.new_empty((), dtype=dtype).expand(x.shape)


def autocast(
    call: Call, scaling: Scaling | None, convert: Callable[[Tensor, torch.dtype], Tensor]
) -> tuple[Call, Scaling | None]:
    """Converts what autocast covers. A cache is never converted: the queries take its dtype.

    Inputs that are all FP8 stay so, and autocast's dtype becomes the output's default.
    """
    dtype = _autocast.active_dtype(call.q)
    if dtype is None:
        return call, scaling
    is_fp8 = call.k.dtype == torch.float8_e4m3fn
    is_mla = call.latent_dim is not None or call.q_latent is not None
    if is_fp8 and call.q.dtype == call.k.dtype and not is_mla:
        scaling = Scaling() if scaling is None else scaling
        return call, scaling._replace(out_dtype=scaling.out_dtype or dtype)
    has_cache = is_fp8 or call.page_table is not None or call.latent_dim is not None
    if has_cache and not is_fp8 and _autocast.covers(call.k):
        dtype = call.k.dtype
    names = ("q", "q_latent") if has_cache else ("q", "q_latent", "k", "v")
    inputs = {name: getattr(call, name) for name in names}
    converted: dict[str, Any] = {
        name: convert(x, dtype) for name, x in inputs.items() if _autocast.covers(x)
    }
    return call._replace(**converted), scaling
