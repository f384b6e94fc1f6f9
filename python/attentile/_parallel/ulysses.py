"""Ulysses attention: the ranks trade their shares of the tokens for shares of the heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attentile import _arguments, _attention
from attentile._parallel.agreement import agree

_SHARED_OPTIONS = {
    "scale", "causal", "window", "chunk", "softcap", "key_mask", "dropout", "deterministic",
    "sm_margin",
}  # fmt: skip


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    check: bool = True,
    **options: Any,
) -> Tensor:
    """Self-attention over tokens that the group's ranks hold in equal runs, in the ranks' order.

    Gradients flow to q, k, v and `sinks`. That of `sinks` covers some of the heads, so sum it over
    the ranks.

    Args:
        q: This rank's queries, [B, S, H, D], or [T, H, D] with `cu_seqlens`. The ranks divide H.
        k: The same tokens' keys, with Hk heads.
        v: Likewise for values.
        group: By default, all ranks.
        sinks: As in `attention`, for all heads.
        alibi_slopes: Likewise.
        cu_seqlens: [B + 1], where each document starts among the tokens of all ranks.
        max_seqlen: A bound on the documents' whole lengths.
        check: As in `ring_attention`.
        options: `attention`'s `scale`, `causal`, `window`, `chunk`, `softcap`, `key_mask` (of all
            tokens), `dropout`, `deterministic` and `sm_margin`.

    Returns:
        The output of this rank's queries.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument is wrong on any rank, or the ranks disagree.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    by_head = {"sinks": sinks, "alibi_slopes": alibi_slopes}
    layout: dict[str, Any] = {
        "cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens, "max_seqlen_q": max_seqlen,
        "max_seqlen_k": max_seqlen,
    }  # fmt: skip

    def validate() -> None:
        if unknown := options.keys() - _SHARED_OPTIONS:
            raise TypeError(
                f"ulysses_attention() got an unexpected keyword argument {min(unknown)!r}"
            )
        ranks = dist.get_world_size(group)
        whole = [_whole(name, x, q, ranks) for name, x in zip("qkv", (q, k, v), strict=True)]
        _attention.explain(whole[0], whole[1], whole[2], **by_head, **layout, **options)
        if q.shape[-2] % ranks:
            raise ValueError(f"q has {q.shape[-2]} heads; the {ranks} ranks must divide them")

    call = {"q": q, "k": k, "v": v, **by_head, "cu_seqlens": cu_seqlens, **options}
    agree("ulysses_attention", group, validate, call, check)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    # Each rank needs whole key heads, so too few are repeated.
    copies = ranks // math.gcd(ranks, k.shape[-2])
    if copies > 1:
        k, v = (x.repeat_interleave(copies, -2) for x in (k, v))
    q, k, v = (_Trade.apply(x, -2, -3, group) for x in (q, k, v))  # type: ignore[no-untyped-call]
    heads = slice(rank * q.shape[-2], (rank + 1) * q.shape[-2])
    own: dict[str, Any] = {name: x[..., heads] for name, x in by_head.items() if x is not None}
    out = _attention.attention(q, k, v, **own, **layout, **options)
    return _Trade.apply(out, -3, -2, group)  # type: ignore[no-any-return, no-untyped-call]


def _whole(name: str, share: Tensor, q: Tensor, ranks: int) -> Tensor:
    """Stands in for the tokens of all ranks, without their memory."""
    if _arguments.tensor(name, share, q).dim() not in (3, 4):
        return share
    if share.element_size() == 1:
        raise ValueError(f"{name} has dtype {share.dtype}; ulysses_attention takes no FP8")
    return share.new_empty(()).expand(*share.shape[:-3], ranks * share.shape[-3], *share.shape[-2:])


class _Trade(torch.autograd.Function):
    """Deals one axis out among the ranks, and joins what they send along another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dealt: int, joined: int, group: Any) -> Tensor:
        ctx.back = (joined, dealt, group)
        sent = torch.stack(x.tensor_split(dist.get_world_size(group), dealt)).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received.movedim(0, joined - 1).flatten(joined - 1, joined)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Trade.apply(gradient, *ctx.back), None, None, None  # type: ignore[no-untyped-call]
