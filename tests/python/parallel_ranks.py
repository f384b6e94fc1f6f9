"""What each of four Gloo ranks runs for test_parallel.py. It writes each check's outcome."""

import itertools
import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from attentile import parallel
from attentile._reference import assert_accurate, assert_gradients_accurate

RANKS = 4
DOCUMENTS = [40, 0, 8, 88]


def inputs(packed, heads, dtype):
    torch.manual_seed(0)
    rows = (sum(DOCUMENTS),) if packed else (2, 72)
    shapes = [(heads[0], 32), (heads[1], 32), (heads[1], 24), (heads[0], 24)]
    return [torch.randn(*rows, *shape).to(dtype) for shape in shapes]


def starts(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def compare(attend, own, group, whole, options):
    """Holds what the ranks make together to the reference of one call."""
    shares = [x.index_select(-3, own) for x in whole]
    leaves = dict(zip("qkv", shares[:3], strict=True), sinks=options.pop("sinks").clone())
    sinks = leaves["sinks"].clone()
    out = attend(**{name: x.requires_grad_() for name, x in leaves.items()}, group=group)
    gradients = dict(
        zip(leaves, torch.autograd.grad(out, [*leaves.values()], shares[3]), strict=True)
    )

    def joined(share):
        shape = (*share.shape[:-3], whole[0].shape[-3], *share.shape[-2:])
        total = torch.zeros(shape).index_copy(-3, own, share.detach().float())
        dist.all_reduce(total, group=group)
        return total.to(share.dtype)

    dist.all_reduce(gradients["sinks"], group=group)
    gradients |= {name: joined(gradients[name]) for name in "qkv"}
    assert_accurate(joined(out), *whole[:3], sinks=sinks, **options)
    assert_gradients_accurate(gradients, whole[3], *whole[:3], sinks=sinks, **options)


def ring(group, packed, causal, dtype):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    whole = inputs(packed, (6, 2), dtype)
    options = {"causal": causal, "softcap": None if causal else 3.0}
    attend = partial(parallel.ring_attention, **options)
    if packed:
        attend = partial(attend, cu_seqlens=starts(DOCUMENTS) // ranks, max_seqlen=88 // ranks)
        options |= {"cu_seqlens_q": starts(DOCUMENTS), "cu_seqlens_k": starts(DOCUMENTS)}
    own = parallel.zigzag_indices(DOCUMENTS if packed else 72, rank, ranks)
    compare(attend, own, group, whole, options | {"sinks": torch.randn(6)})


def ulysses(group, packed, causal, dtype):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    whole = inputs(packed, (12, 3 if causal else 4), dtype)
    options = {"causal": causal, "window": (20, 5), "alibi_slopes": torch.rand(12) / 9}
    attend = partial(parallel.ulysses_attention, **options)
    if packed:
        attend = partial(attend, cu_seqlens=starts(DOCUMENTS))
        options |= {"cu_seqlens_q": starts(DOCUMENTS), "cu_seqlens_k": starts(DOCUMENTS)}
    own = torch.arange(whole[0].shape[-3]).chunk(ranks)[rank]
    compare(attend, own, group, whole, options | {"sinks": torch.randn(12)})


def refusals(attend):
    """The last rank alone is at fault."""
    q, k, v, _ = inputs(False, (4, 2), torch.float32)
    packed = {"q": q[0], "k": k[0], "v": v[0], "cu_seqlens": starts([40, 32])}
    for base, change, message in [
        ({}, {"q": q[:1], "k": k[:1], "v": v[:1]}, r"q is .*\[2, 72.* on rank 0, and .*\[1, 72"),
        ({}, {"causal": True}, "causal is .* on rank 0, and True on rank 3"),
        ({}, {"q": q.clone().requires_grad_()}, "with a gradient on rank 3"),
        ({}, {"k": k[..., :8]}, "its head_dim must be q's"),
        ({}, {"q": None}, "q has type NoneType"),
        (packed, {"cu_seqlens": starts([42, 30])}, "cu_seqlens is"),
    ]:
        own = change if dist.get_rank() == RANKS - 1 else {}
        with pytest.raises((TypeError, ValueError), match=message):
            attend(**{"q": q, "k": k, "v": v} | base | own)
    assert attend(q, k, v).isfinite().all()


def shapes_that_do_not_divide():
    q, k, v, _ = inputs(False, (6, 2), torch.float32)
    with pytest.raises(ValueError, match="the 4 ranks must divide"):
        parallel.ulysses_attention(q, k, v)
    with pytest.raises(ValueError, match="an odd number"):
        parallel.ring_attention(q[:, :7], k[:, :7], v[:, :7], causal=True)
    with pytest.raises(ValueError, match="an odd number"):
        parallel.ring_attention(q[0], k[0], v[0], causal=True, cu_seqlens=starts([7, 65]))
    with pytest.raises(ValueError, match="cu_seqlens decreases"):
        parallel.ring_attention(q[0], k[0], v[0], cu_seqlens=starts([8, 66]))


def checks():
    groups = {size: dist.new_subgroups(size)[0] for size in (1, 2, RANKS)}
    for check, size, packed, causal in itertools.product(
        (ring, ulysses), groups, (False, True), (False, True)
    ):
        dtype = torch.bfloat16 if packed == causal else torch.float32
        yield partial(check, groups[size], packed, causal, dtype)
    yield partial(refusals, parallel.ring_attention)
    yield partial(refusals, parallel.ulysses_attention)
    yield shapes_that_do_not_divide


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=RANKS, rank=rank
    )
    outcomes = []
    for check in checks():
        try:
            check()
            outcomes.append(None)
        except (Exception, pytest.fail.Exception):
            outcomes.append(f"{check}\n{traceback.format_exc()}")
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()
