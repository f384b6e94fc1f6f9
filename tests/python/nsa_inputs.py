"""What the tests of NSA share: lists, layouts, and checks that take one sequence at a time."""

import itertools

import pytest
import torch

import attentile
from attentile._reference import assert_accurate, assert_gradients_accurate
from gradients import leave_junk_in_freed_memory, random_d_lse, random_d_out
from harness import DEVICE, ON_CPU


def positions(queries, keys):
    """Of queries that are the last of `keys` tokens."""
    return torch.arange(keys - queries, keys, device=DEVICE)


def random_lists(q, k_heads, blocks, count):
    """With repeats, and with blocks that are negative or past the last."""
    shape = (*q.shape[:-2], k_heads, count)
    return torch.randint(-1, blocks + 1, shape, dtype=torch.int32, device=DEVICE)


def spans(sizes, first=0):
    ends = list(itertools.accumulate(sizes, initial=first))
    return [slice(begin, end) for begin, end in itertools.pairwise(ends)]


def run_both_passes(attend, q, k, v, *, with_d_lse=True):
    """`attend` returns (output, LSE). Gives those, their gradients, and the inputs' by name."""
    leaves = {name: x.detach().requires_grad_() for name, x in zip("qkv", (q, k, v), strict=True)}
    leave_junk_in_freed_memory([q, k, v])
    out, lse = attend(*leaves.values())
    d_out, d_lse = random_d_out(q, v), random_d_lse(q) * with_d_lse
    leave_junk_in_freed_memory([q, k, v])
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), (d_out, d_lse))
    return out, lse, d_out, d_lse, dict(zip(leaves, gradients, strict=True))


def check_both_passes(attend, q, k, v, mask, **options):
    """Holds a batched call to dense attention under `mask`."""
    out, lse, d_out, d_lse, gradients = run_both_passes(attend, q, k, v)
    assert_accurate(out, q, k, v, lse=lse, mask=mask, **options)
    assert_gradients_accurate(gradients, d_out, q, k, v, d_lse=d_lse, mask=mask, **options)


def check_each_sequence(attend, q, k, v, places, mask_of):
    """Likewise for each (queries, keys) of `places`, which index the tensors. The rest is 0."""
    out, lse, d_out, d_lse, gradients = run_both_passes(attend, q, k, v)
    unused = {"out": out.detach().clone(), **{name: x.clone() for name, x in gradients.items()}}
    empty_lse = lse.detach().mT.clone()
    for rows, keys in places:
        inputs = (q[rows][None], k[keys][None], v[keys][None])
        mask = mask_of(rows, inputs[0].shape[1], inputs[1].shape[1])
        assert_accurate(out[rows][None], *inputs, lse=lse.mT[rows].mT[None], mask=mask)
        own = {name: x[rows if name == "q" else keys][None] for name, x in gradients.items()}
        own_d_lse = d_lse.mT[rows].mT[None]
        assert_gradients_accurate(own, d_out[rows][None], *inputs, d_lse=own_d_lse, mask=mask)
        for name, x in unused.items():
            x[keys if name in "kv" else rows] = 0
        empty_lse[rows] = -torch.inf
    assert not any(x.any() for x in unused.values())
    assert empty_lse.isneginf().all()


def assert_reported(message, call):
    """The CPU raises at once. A GPU returns a result, and sets the flag."""
    if ON_CPU:
        with pytest.raises(ValueError, match=message):
            call()
        return None
    result = call()
    with pytest.raises(ValueError, match=message):
        attentile.check_errors()
    return result
