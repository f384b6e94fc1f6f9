"""Ring attention: queries stay where they are, and keys and values go round the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from attentile import _arguments, _attention, _autocast, _ops
from attentile._parallel.agreement import agree


def zigzag_indices(lengths: int | Sequence[int], rank: int, world_size: int) -> Tensor:
    """The tokens that a rank holds for causal `ring_attention`, as int64 on the CPU.

    Each sequence is cut into 2 × `world_size` equal runs, and a rank takes the rank-th from each
    end. `lengths` is a batch's one length, or those of packed documents.
    """
    sizes = list(lengths) if isinstance(lengths, Sequence) else [lengths]
    if not 0 <= _arguments.integer("rank", rank) < _arguments.integer("world_size", world_size):
        raise ValueError(f"rank is {rank}; it must be from 0 to under world_size, {world_size}")
    runs = 2 * world_size
    for size in sizes:
        if _arguments.integer("lengths", size) < 0 or size % runs:
            raise ValueError(f"lengths has {size}; each must be a multiple of {runs}, so pad it")
    documents = torch.arange(sum(sizes)).split(sizes or [0])
    own = [x.view(runs, len(x) // runs)[[rank, runs - 1 - rank]].flatten() for x in documents]
    return torch.cat(own)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    deterministic: bool = False,
    check: bool = True,
) -> Tensor:
    """Self-attention over tokens that the group's ranks hold in equal shares.

    Gradients flow to q, k, v and `sinks`. That of `sinks` covers this rank's queries, so sum it
    over the ranks. The options that are not listed here are `attention`'s.

    Args:
        q: This rank's queries, [B, S, H, D], or [T, H, D] with `cu_seqlens`. With `causal`, they
            are the tokens that `zigzag_indices` names.
        k: The same tokens' keys, with Hk heads.
        v: Likewise for values.
        group: By default, all ranks.
        cu_seqlens: [B + 1], where this rank's share of each document starts. It is the same on
            every rank.
        max_seqlen: A bound on those shares.
        check: Compare the call with the other ranks', which waits for the device. Without it, ranks
            that disagree may hang.

    Returns:
        The output of this rank's queries.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument is wrong on any rank, or the ranks disagree.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    if all(isinstance(x, Tensor) for x in (q, k, v)):
        q, k, v = _autocast.with_keys(q, k, v)
    scores: dict[str, Any] = {"scale": scale, "softcap": softcap, "deterministic": deterministic}
    layout: dict[str, Any] = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}

    def validate() -> None:
        _attention.explain(q, k, v, causal=causal, sinks=sinks, **scores, **layout)
        if k.dtype != q.dtype or q.element_size() == 1:
            raise ValueError(f"k has dtype {k.dtype}; ring_attention takes no FP8")
        if k.shape[-3] != q.shape[-3]:
            raise ValueError(f"k has {k.shape[-3]} tokens; it must have q's {q.shape[-3]}")
        if max_seqlen is not None and _arguments.integer("max_seqlen", max_seqlen) < 0:
            raise ValueError(f"max_seqlen is {max_seqlen}; it must be 0 or more")
        if cu_seqlens is None:
            _check_halves([q.shape[1]], causal)
        elif check:
            _check_halves(_shares(cu_seqlens.tolist(), len(q), max_seqlen), causal)

    call = {"q": q, "k": k, "v": v, "causal": causal, "sinks": sinks, "cu_seqlens": cu_seqlens}
    agree("ring_attention", group, validate, call | scores, check)
    rows = q.shape[:-1]
    if cu_seqlens is None:
        batch, max_seqlen = q.shape[:2]
        cu_seqlens = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * max_seqlen
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    ring = _Ring(group, causal, cu_seqlens, max_seqlen, scores)
    out: Tensor = _RingAttention.apply(q, k, v, sinks, ring)  # type: ignore[no-untyped-call]
    return out.view(*rows, v.shape[-1])


def _shares(starts: list[int], tokens: int, bound: int | None) -> list[int]:
    shares = [end - begin for begin, end in pairwise(starts)]
    if min([starts[0], *shares, tokens - starts[-1]]) < 0:
        raise ValueError("cu_seqlens decreases, or leaves the range from 0 to q's tokens")
    if bound is not None and max(shares, default=0) > bound:
        raise ValueError(f"max_seqlen is {bound}; a document has {max(shares)} tokens here")
    return shares


def _check_halves(shares: list[int], causal: bool) -> None:
    if causal and any(share % 2 for share in shares):
        raise ValueError(
            "this rank has an odd number of a sequence's tokens; with causal, it must have those "
            "that zigzag_indices names"
        )


class _Transfer:
    """Sends tensors to the next rank, and receives the previous one's, in the background."""

    def __init__(self, tensors: Sequence[Tensor], group: Any) -> None:
        self._sent = self._received = [x.contiguous() for x in tensors]
        self._requests = []
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        if size == 1:
            return
        self._received = [torch.empty_like(x) for x in self._sent]
        sides = ((dist.isend, self._sent, rank + 1), (dist.irecv, self._received, rank - 1))
        self._requests = dist.batch_isend_irecv(
            [
                dist.P2POp(move, x, group=group, group_peer=peer % size)
                for move, side, peer in sides
                for x in side
            ]
        )

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received


@dataclass(frozen=True)
class _Ring:
    group: Any
    causal: bool
    starts: Tensor
    longest: int | None
    scores: dict[str, Any]

    def steps(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Iterator[_ops.Call]:
        """A call on each rank's keys, own ones first. The next keys travel while it runs."""
        rank, size = dist.get_rank(self.group), dist.get_world_size(self.group)
        for step in range(size):
            transfer = _Transfer((k, v), self.group) if step + 1 < size else None
            own = {"sinks": sinks, "causal": self.causal} if step == 0 else self._half(rank >= step)
            layout = {
                "cu_seqlens_q": self.starts, "cu_seqlens_k": self.starts,
                "max_seqlen_q": self.longest, "max_seqlen_k": self.longest, "return_lse": True,
            }  # fmt: skip
            yield _attention.make_call(q, k, v, self.scores | layout | own)
            if transfer is not None:
                k, v = transfer.wait()

    def _half(self, is_lower_rank: bool) -> dict[str, Any]:
        """All queries see a lower rank's early run, and only late ones see a higher rank's two."""
        if not self.causal:
            return {}
        halves = self.starts.diff() // 2
        if is_lower_rank:
            return {"seqlens_k": halves}
        middles = torch.cat([self.starts[:-1] + halves, self.starts[-1:]])
        return {"cu_seqlens_q": middles, "seqlens_q": halves}


class _RingAttention(torch.autograd.Function):
    """Takes packed tensors. Sums over the steps are kept in FP32."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: _Ring
    ) -> Tensor:
        steps = (_attention.run(call, None, None) for call in ring.steps(q, k, v, sinks))
        first, lse = next(steps)
        total = first.float()
        for part, part_lse in steps:
            lse = torch.logaddexp(lse, part_lse)
            share = (part_lse - lse).exp().masked_fill_(part_lse == -torch.inf, 0)
            total.lerp_(part.float(), share.T[..., None])
        out: Tensor = total.to(q.dtype)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        d_q, d_sinks = torch.zeros_like(q, dtype=torch.float32), None
        # The keys' gradients follow them round, a step behind, and so end at their own rank.
        sums: _Transfer | None = None
        for call in ctx.ring.steps(q, k, v, sinks):
            wants_sinks = call.sinks is not None and ctx.needs_input_grad[3]
            if torch.are_deterministic_algorithms_enabled():
                call = call._replace(deterministic=True)
            terms = _ops.attention_backward(d_out, None, out, lse, wants_sinks, False, False, *call)
            d_q += terms[0]
            d_sinks = terms[3] if wants_sinks else d_sinks
            if sums is None:
                totals = [x.float() for x in terms[1:3]]
            else:
                totals = [total.add_(x) for total, x in zip(sums.wait(), terms[1:3], strict=True)]
            sums = _Transfer(totals, ctx.ring.group)
        assert sums is not None
        return d_q, *sums.wait(), d_sinks, None
