"""DeepSeek-V4's attention: a window of recent tokens and compressed entries, in one softmax."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import _arguments, _autocast, _ops
from attentile._autograd import is_traced
from attentile._library import ops
from attentile._sparse_autograd import Operators

_attention = ops.v4_attention.default
_attention_out = ops.v4_attention_out.default


class Call(NamedTuple):
    """The operators' arguments, in order."""

    q: Tensor
    kv: Tensor
    compressed: Tensor | None
    sinks: Tensor | None
    indices: Tensor | None
    rotary_table: Tensor | None
    seqlens_k: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    cu_seqlens_compressed: Tensor | None
    page_table: Tensor | None
    compressed_page_table: Tensor | None
    ratio: int
    window: int
    k_offset: int
    slots: bool
    scale: float | None
    num_splits: int
    sm_margin: int
    return_lse: bool
    deterministic: bool


_operators = Operators("v4_attention", "v4.attention", Call, ("kv", "compressed"))


def attention(
    q: Tensor,
    kv: Tensor,
    compressed: Tensor | None = None,
    *,
    ratio: int = 0,
    indices: Tensor | None = None,
    window: int = 128,
    scale: float | None = None,
    sinks: Tensor | None = None,
    rotary_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    k_offset: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_compressed: Tensor | None = None,
    page_table: Tensor | None = None,
    compressed_page_table: Tensor | None = None,
    slots: bool = False,
    deterministic: bool = False,
    num_splits: int = 0,
    sm_margin: int | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention over a window of recent tokens and over compressed entries, under one softmax.

    An entry has 512 channels, and is the key and the value of all heads. The queries are the last
    tokens of their sequence. The one at position p sees the tokens from p - window + 1 to p, and
    the compressed entries under (p + 1) // ratio, or those of them that its indices name.

    Gradients flow from the output and the LSE to q, `sinks` and caches that are not quantised.

    Args:
        q: [B, S, H, 512], or [T, H, 512] with `cu_seqlens_q`.
        kv: An entry for each token, the queries' own included: [B, N, 512], or [N, 512] with
            `cu_seqlens_k`, or [pages, page_size, 512] with `page_table`. It has q's dtype, or is
            the 584-byte format. An axis of 1 may precede the last. It is never copied. Never
            slice the entries of a 584-byte page, which moves its scales; pass `seqlens_k`.
        compressed: An entry for each `ratio` tokens, in kv's format. Its layout is its own, by
            `cu_seqlens_compressed` or `compressed_page_table`.
        indices: [B, S, K] or [T, K], of a sequence's compressed entries, as from `indexer.select`.
            One that the token cannot see, such as -1, is skipped; a repeated one counts each time.
        scale: Multiplies q·k, and is positive. The default is 512 ** -0.5.
        sinks: [H], a logit for each head that joins the softmax and has no value.
        rotary_table: [positions, 64], 32 cosines and then 32 sines, in float32 or q's dtype. The
            output's last 64 channels, in interleaved pairs, are turned back by row p.
        seqlens_k: [B], how many tokens each sequence has in `kv`. The default is all.
        k_offset: The position of kv's first token, for a `kv` that has dropped the earlier ones.
        slots: The indices are slots of `compressed`, page * page_size + place, and all count.
        deterministic: The gradients have the same bits in every run.
        num_splits: A GPU cuts a token's keys into at most this many parts, and its bits then depend
            on no other token. 0 chooses by the shapes.
        sm_margin: How many of the GPU's multiprocessors to leave free for other kernels.
        workspace: A uint8 vector of at least `workspace_bytes`, to allocate none.
        return_lse: Also returns the float32 LSE, [B, H, S] or [H, T], which includes the sinks.
        out: Where to write the output.

    Returns:
        The output, shaped like `q`; with `return_lse`, (output, LSE).

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value.
        NotImplementedError: The back end cannot serve the call, or it lacks a needed gradient.
    """
    call = make_call(
        q, kv, compressed, ratio=ratio, indices=indices, window=window, scale=scale, sinks=sinks,
        rotary_table=rotary_table, seqlens_k=seqlens_k, k_offset=k_offset,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        cu_seqlens_compressed=cu_seqlens_compressed, page_table=page_table,
        compressed_page_table=compressed_page_table, slots=slots, num_splits=num_splits,
        sm_margin=sm_margin, return_lse=return_lse, deterministic=deterministic,
    )  # fmt: skip
    out, lse = run(call, out, workspace)
    return (out, lse) if call.return_lse else out


def workspace_bytes(q: Tensor, kv: Tensor, compressed: Tensor | None = None, **options: Any) -> int:
    """The size of the `workspace` that `attention` needs for these arguments."""
    return plan(q, kv, compressed, **options)[1]


def plan(
    q: Tensor, kv: Tensor, compressed: Tensor | None = None, *, out: object = None,
    workspace: object = None, **options: Any,
) -> tuple[str, int]:  # fmt: skip
    """The plan's description, and its workspace's size. Runs nothing."""
    call = make_call(q, kv, compressed, **options)
    if out is None:
        call = _under_autocast(call)
    try:
        description, size = _ops.below_autograd(ops.explain_v4_attention.default, call)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return description, size


def make_call(
    q: object, kv: object, compressed: object = None, *, ratio: object = 0, indices: object = None,
    window: object = 128, scale: object = None, sinks: object = None, rotary_table: object = None,
    seqlens_k: object = None, k_offset: object = 0, cu_seqlens_q: object = None,
    cu_seqlens_k: object = None, cu_seqlens_compressed: object = None, page_table: object = None,
    compressed_page_table: object = None, slots: object = False, num_splits: object = 0,
    sm_margin: object = None, return_lse: object = False, deterministic: object = False,
) -> Call:  # fmt: skip
    def optional(name: str, value: object) -> Tensor | None:
        return None if value is None else _arguments.tensor(name, value, q)

    return Call(
        _arguments.tensor("q", q, q),
        _arguments.tensor("kv", kv, q),
        optional("compressed", compressed),
        optional("sinks", sinks),
        optional("indices", indices),
        optional("rotary_table", rotary_table),
        optional("seqlens_k", seqlens_k),
        optional("cu_seqlens_q", cu_seqlens_q),
        optional("cu_seqlens_k", cu_seqlens_k),
        optional("cu_seqlens_compressed", cu_seqlens_compressed),
        optional("page_table", page_table),
        optional("compressed_page_table", compressed_page_table),
        _arguments.integer("ratio", ratio),
        _arguments.integer("window", window),
        _arguments.integer("k_offset", k_offset),
        _arguments.flag("slots", slots),
        None if scale is None else _arguments.real("scale", scale),
        _arguments.integer("num_splits", num_splits),
        0 if sm_margin is None else _arguments.integer("sm_margin", sm_margin),
        _arguments.flag("return_lse", return_lse),
        _arguments.flag("deterministic", deterministic),
    )


def _under_autocast(call: Call) -> Call:
    if _autocast.active_dtype(call.q) is None:
        return call
    q, kv, compressed = _autocast.with_keys(call.q, call.kv, call.compressed)
    return call._replace(q=q, kv=kv, compressed=compressed)


def run(
    call: Call, out: Tensor | None = None, workspace: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output, and the LSE, which is empty unless the call asks for it."""
    if out is None:
        call = _under_autocast(call)
    if workspace is not None:
        _arguments.tensor("workspace", workspace, call.q)
        out = call.q.new_empty(call.q.shape) if out is None else out
    if out is not None:
        _arguments.tensor("out", out, call.q)
    traced = is_traced()
    try:
        if out is None:
            out, lse = (_attention if traced else _operators.attend)(*call)
        else:
            lse = (_attention_out if traced else _operators.attend_into)(out, workspace, *call)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    return out, lse


def _fake_lse(*arguments: Any) -> Tensor:
    call = Call(*arguments)
    q = call.q
    shape = (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])
    return q.new_empty(shape if call.return_lse else (0,), dtype=torch.float32)


torch.library.register_fake(
    _attention, lambda q, *rest: (q.new_empty(q.shape), _fake_lse(q, *rest))
)
torch.library.register_fake(_attention_out, lambda out, workspace, *rest: _fake_lse(*rest))
