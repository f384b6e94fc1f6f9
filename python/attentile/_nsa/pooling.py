"""Mean pooling of tokens into compressed entries."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attentile import _arguments, _ops
from attentile._library import ops
from attentile._transforms import refuse_transforms

_compress = ops.nsa_compress.default
_compress_into = ops.nsa_compress_into.default
_compress_backward = ops.nsa_compress_backward.default

MOST_TOKENS = 2**28


def compress(
    x: Tensor,
    *,
    length: int = 32,
    stride: int = 16,
    cu_seqlens: Tensor | None = None,
    seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    out: Tensor | None = None,
    out_page_table: Tensor | None = None,
    new_tokens: int | None = None,
) -> Any:
    """Gives each sequence its entries: entry c is the mean of `length` tokens from c * stride.

    Gradients flow to `x`, except with `page_table` or `out`.

    Args:
        x: Keys or values: [B, S, Hk, D], or [T, Hk, D] with `cu_seqlens`. With `page_table`,
            [pages, page_size, Hk, D].
        length: The tokens of an entry.
        stride: The tokens from one entry's first to the next one's.
        cu_seqlens: [B + 1], where each packed sequence starts, and where the last ends.
        seqlens: [B], how many of each sequence's tokens are in use. The rest may hold NaN.
        page_table: [B, pages_per_sequence], the pages of `x` that hold each sequence.
        out: A cache of entries to update: [B, N, Hk, D], or a pool with `out_page_table`.
        out_page_table: Like `page_table`, for `out`.
        new_tokens: Needed with `out`. Only the entries that end within a sequence's last
            `new_tokens` tokens are written, so 1 suits a decoding step.

    Returns:
        The entries, [B, N, Hk, D]. With `cu_seqlens`, (entries, cu_entries): those are packed, and
        start where `cu_entries` says. Rows that no sequence fills are zeros. With `out`, None.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The call needs a gradient that it cannot have.
    """
    x = _arguments.tensor("x", x, x)
    length, stride = check_rule(length, stride)
    given = {
        "cu_seqlens": cu_seqlens, "seqlens": seqlens, "page_table": page_table, "out": out,
        "out_page_table": out_page_table,
    }  # fmt: skip
    for name, tensor in given.items():
        if tensor is not None:
            _arguments.tensor(name, tensor, x, "x")
    refuse_transforms("attentile.nsa.compress", [x])
    wants_gradient = x.requires_grad or (out is not None and out.requires_grad)
    if (out is not None or page_table is not None) and wants_gradient and torch.is_grad_enabled():
        raise NotImplementedError(
            "an argument requires grad, but attentile.nsa.compress with page_table or out is "
            "forward only; use torch.no_grad(), or detach it"
        )
    try:
        if out is None:
            if out_page_table is not None or new_tokens is not None:
                raise ValueError("out_page_table or new_tokens was given without out")
            return _compress_all(x, length, stride, cu_seqlens, seqlens, page_table)
        if new_tokens is None or _arguments.integer("new_tokens", new_tokens) < 0:
            raise ValueError(f"new_tokens is {new_tokens}; with out it must be 0 or more")
        _compress_into(
            out,
            out_page_table,
            new_tokens,
            x,
            length,
            stride,
            cu_seqlens,
            None,
            seqlens,
            page_table,
        )
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return None


def check_rule(length: object, stride: object) -> tuple[int, int]:
    rule = (_arguments.integer("length", length), _arguments.integer("stride", stride))
    if min(rule) < 1:
        raise ValueError(f"length is {length} and stride {stride}; each must be 1 or more")
    return rule


def entry_count(tokens: int, length: int, stride: int) -> int:
    return max(tokens - length + stride, 0) // stride


def _compress_all(
    x: Tensor, length: int, stride: int, starts: Tensor | None, used: Tensor | None,
    table: Tensor | None,
) -> Any:  # fmt: skip
    """Wrong shapes pass through here, for the operator to report."""
    tokens = x.shape[-3] if x.dim() >= 3 else 0
    _arguments.size_within("x", tokens, "tokens", MOST_TOKENS)
    if starts is None or starts.dim() != 1 or len(starts) == 0:
        room = tokens * (table.shape[1] if table is not None and table.dim() == 2 else 1)
        _arguments.size_within("page_table", room, "tokens to a sequence", MOST_TOKENS)
        entries = entry_count(room, length, stride)
        return _compress(x, entries, length, stride, starts, None, used, table)
    if len(starts) == 1 and x.dim() == 3:
        return x[:0].clone(), starts.new_zeros(1, dtype=torch.int32)
    counts = (starts.diff() + (stride - length)).clamp(min=0) // stride
    entry_starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    most = (tokens + (len(starts) - 1) * max(stride - length, 0)) // stride
    return _compress(x, most, length, stride, starts, entry_starts, used, table), entry_starts


def _save_options(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, length, stride, *tensors = inputs
    ctx.sizes = (x.shape[-3], length, stride)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_entries: Tensor) -> tuple[Tensor | None, ...]:
    return _compress_backward(d_entries, *ctx.sizes, *ctx.saved_tensors), *[None] * 7


def _refuse_second_derivatives(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("attentile.nsa.compress has no second derivatives")


def _fake_side(other: Tensor, rows: int, *options: Any) -> Tensor:
    table = options[-1]
    batch = other.shape[:-3] if table is None else table.shape[:1]
    return other.new_empty((*batch, rows, *other.shape[-2:]))


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
_kernels.impl(_compress_into, torch.library.fallthrough_kernel)
torch.library.register_autograd(_compress, _backward, setup_context=_save_options)
torch.library.register_autograd(_compress_backward, _refuse_second_derivatives)
torch.library.register_fake(_compress, _fake_side)
torch.library.register_fake(_compress_into, lambda *arguments: None)
torch.library.register_fake(_compress_backward, _fake_side)
