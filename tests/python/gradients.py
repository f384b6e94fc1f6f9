"""The backward pass, run and checked."""

import pytest
import torch

import attentile
from attentile import _dropout
from attentile._attention import attention_with_seed
from attentile._reference import assert_accurate, assert_gradients_accurate
from harness import DEVICE, randn

DIFFERENTIABLE = ("q", "k", "v", "sinks", "key_bias", "mask")

both_modes = pytest.mark.parametrize("deterministic", [False, True], ids=["default", "repeatable"])


def random_d_out(q, v):
    return randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype)


def random_d_lse(q):
    return randn(*q.shape[:-1]).mT.contiguous()


def leave_junk_in_freed_memory(tensors):
    """An element that a run fails to write must not pass by holding an earlier result, or zero."""
    sizes = [x.numel() * width for x in tensors for width in {x.element_size(), 4}]
    junk = [torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE) for size in sizes]
    del junk


def _forward_and_backward(d_out, d_lse, seed, wanted, arguments):
    leaves = {
        name: x.detach().requires_grad_()
        for name in wanted
        if (x := arguments.get(name)) is not None and x.is_floating_point()
    }
    arguments = arguments | leaves | {"return_lse": True}
    results = (
        attentile.attention(**arguments) if seed is None else attention_with_seed(seed, **arguments)
    )
    used = [pair for pair in zip(results, (d_out, d_lse), strict=True) if pair[1] is not None]
    outputs, output_gradients = zip(*used, strict=True)
    leave_junk_in_freed_memory(leaves.values())
    gradients = torch.autograd.grad(outputs, list(leaves.values()), output_gradients)
    return results, dict(zip(leaves, gradients, strict=True))


def differentiate(d_out, q, k, v, *, d_lse=None, seed=None, wanted=DIFFERENTIABLE, **options):
    """The gradients, by name, of those `wanted` inputs that are there."""
    return _forward_and_backward(d_out, d_lse, seed, wanted, {"q": q, "k": k, "v": v} | options)[1]


def keep_mask(seed, q, k, options):
    batch = q.shape[0] if q.dim() == 4 else len(options["cu_seqlens_q"]) - 1
    return _dropout.keep_mask(
        seed, options["dropout"], batch, q.shape[-2], q.shape[-3], k.shape[-3]
    )


def check_gradients(q, k, v, *, d_out=..., d_lse=None, wanted=DIFFERENTIABLE, **options):
    """Runs both passes, holds the gradients to the reference, and returns them by name.

    With dropout, which the forward's own tests leave out, it checks the output too.
    """
    d_out = random_d_out(q, v) if d_out is ... else d_out
    seed = _dropout.draw_seed(DEVICE) if options.get("dropout") else None
    arguments = {"q": q, "k": k, "v": v} | options
    (out, lse), gradients = _forward_and_backward(d_out, d_lse, seed, wanted, arguments)
    if seed is not None:
        arguments["keep"] = keep_mask(seed, q, k, options)
        assert_accurate(out, lse=lse, **arguments)
    assert_gradients_accurate(gradients, d_out, d_lse=d_lse, **arguments)
    return gradients
