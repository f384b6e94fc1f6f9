"""DeepSeek-V4's compressor."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attentile import _arguments, _ops
from attentile._library import ops
from attentile._preparation import check_tensors, run_writer
from attentile._transforms import refuse_transforms

_compress = ops.v4_compress.default
_compress_into = ops.v4_compress_into.default
_compress_backward = ops.v4_compress_backward.default

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def compress(
    content: Tensor,
    gate: Tensor,
    *,
    position_bias: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    cu_seqlens: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cache: Tensor | None = None,
    page_table: Tensor | None = None,
    state: Tensor | None = None,
    past_seqlens: Tensor | None = None,
    state_rows: Tensor | None = None,
) -> Any:
    """Pools each R tokens into an entry of D channels, and normalises, turns and stores it.

    In each channel, entry i is the mean of its members' content under a softmax of their gates plus
    `position_bias[position % R]`. With R = 128, W = D and the members are the 128 tokens from 128i.
    With R = 4, W = 2D and they are the first halves of the four tokens before 4i, if there are any,
    and the second halves of the four from 4i. D is 512 or 128. RoPE then turns the entry's last 64
    channels, in pairs of neighbours, by position i * R. An unfinished group gives no entry.

    It is one launch, in float32. However a sequence is cut into calls, its entries have the same
    bits. Without `cache`, deterministic gradients flow to `content`, `gate`, `position_bias` and
    `norm_weight`. A GPU leaves out a sequence whose lengths or state row are bad, and an entry
    whose page is, and `check_errors` then raises. The CPU raises at once, and writes nothing.

    Args:
        content: [B, S, W], or [T, W] with `cu_seqlens`, in float32, bfloat16 or float16.
        gate: Like `content`.
        position_bias: [R, W], which sets the ratio. Unless it is float32, each call converts it.
        rotary_table: [positions, 64], 32 cosines and then 32 sines.
        norm_weight: [D], the gains of an RMS norm. Without them there is no norm.
        norm_eps: Added to the mean square.
        cu_seqlens: [B + 1], where each packed sequence starts, and where the last ends.
        out_dtype: Of the returned entries. The default is `content`'s.
        cache: Where to write the entries: [pages, page_size, X] or [pages, page_size, 1, X], which
            is never copied. X = D holds any of `content`'s three types. In any type of one byte,
            X = 584 is the format of `v4.write_cache` for D = 512, and X = 132 that of
            `indexer.write_cache` for D = 128.
        page_table: [B, pages_per_sequence], whose page_size counts entries. Without it, sequence b
            has page b to itself.
        state: [rows, N, 2, W] in `content`'s dtype, which carries a sequence's last N tokens from
            call to call and needs no initialising. N is at least 8 for R = 4, and else 128. Each
            further one lets `past_seqlens` step back by a token, to drop a rejected draft.
        past_seqlens: [B], each sequence's tokens before this call. It comes with `state`, and is
            not advanced.
        state_rows: [B], each sequence's row of `state`. The default is b. A sequence with a
            negative one is padding, and is skipped.

    Returns:
        None with `cache`, and otherwise the entries: [B, S // R, D], or packed [T // R, D]. Packed
        sequences start at `cu_seqlens // R`, and rows that hold no entry are zero.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value, or needs a gradient that
            the call cannot give.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    differentiable = {"content": content, "gate": gate, "position_bias": position_bias}
    serving = {
        "page_table": page_table, "state": state, "past_seqlens": past_seqlens,
        "state_rows": state_rows,
    }  # fmt: skip
    inputs = (
        content, gate, position_bias, norm_weight, rotary_table, cu_seqlens,
        _arguments.real("norm_eps", norm_eps),
    )  # fmt: skip
    if cache is None:
        _refuse_without("cache", serving)
        _check_for_gradients(differentiable, norm_weight, rotary_table, cu_seqlens)
        dtype = content.dtype
        if out_dtype is not None:
            dtype = _arguments.dtype("out_dtype", out_dtype, _FLOAT_TYPES)
        try:
            return _compress(dtype, *inputs)
        except (RuntimeError, ValueError) as error:
            _ops.raise_if_refused(error)
            raise

    if out_dtype is not None:
        raise ValueError("out_dtype was given with cache, which has a dtype of its own")
    if state is None:
        _refuse_without("state", {"past_seqlens": past_seqlens, "state_rows": state_rows})
    elif past_seqlens is None:
        raise ValueError("state was given without past_seqlens")
    check_tensors(
        differentiable | {"rotary_table": rotary_table, "cache": cache},
        serving | {"norm_weight": norm_weight, "cu_seqlens": cu_seqlens},
        "a call with cache",
    )
    run_writer(_compress_into, (cache, state), page_table, past_seqlens, state_rows, *inputs)
    return None


def _refuse_without(needed: str, dependants: dict[str, Tensor | None]) -> None:
    for name, x in dependants.items():
        if x is not None:
            raise ValueError(f"{name} was given without {needed}")


def _check_for_gradients(
    required: dict[str, Tensor], norm_weight: Tensor | None, table: Tensor, starts: Tensor | None
) -> None:
    optional = {"norm_weight": norm_weight, "cu_seqlens": starts}
    given = (
        required | {"rotary_table": table} | {k: x for k, x in optional.items() if x is not None}
    )
    for name, x in given.items():
        _arguments.tensor(name, x, required["content"], "content")
    refuse_transforms("attentile.v4.compress", list(given.values()))
    if table.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("rotary_table requires grad, but gets no gradient; detach it")


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *tensors, ctx.norm_eps = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_entries: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    gradients = _compress_backward(d_entries, *tensors, ctx.norm_eps)
    typed = [
        None if x is None else gradient.to(x.dtype)
        for x, gradient in zip(tensors[:4], gradients, strict=True)
    ]
    return None, *typed, None, None, None


def _refuse_second_derivatives(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("attentile.v4.compress has no second derivatives")


def _fake_entries(dtype: torch.dtype, content: Tensor, gate: Tensor, bias: Tensor, *_: Any) -> Any:
    *batch, tokens, width = content.shape
    ratio = len(bias)
    return content.new_empty(
        (*batch, tokens // ratio, width // 2 if ratio == 4 else width), dtype=dtype
    )


def _fake_gradients(
    d_entries: Tensor, content: Tensor, gate: Tensor, bias: Tensor, gains: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    return (
        content.new_empty(content.shape),
        content.new_empty(content.shape),
        bias.new_empty(bias.shape, dtype=torch.float32),
        bias.new_empty((0,) if gains is None else gains.shape, dtype=torch.float32),
    )


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
_kernels.impl(_compress_into, torch.library.fallthrough_kernel)
torch.library.register_autograd(_compress, _backward, setup_context=_save_inputs)
torch.library.register_autograd(_compress_backward, _refuse_second_derivatives)
torch.library.register_fake(_compress, _fake_entries)
torch.library.register_fake(_compress_into, lambda *arguments: None)
torch.library.register_fake(_compress_backward, _fake_gradients)
