"""Runs both passes of one long sequence across several ranks, and checks them against one rank.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each rank takes a GPU if there are enough, and otherwise all run on the CPU.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import attentile
from attentile import parallel


def both_passes(attend: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """`inputs` are q, k, v and the output's gradient."""
    leaves = [x.clone().requires_grad_() for x in inputs[:3]]
    out = attend(*leaves, causal=True)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # A model would make only its own share. Here each rank makes all, to have something to check.
    torch.manual_seed(0)
    share = 8192 if on_gpu else 128
    whole = [
        torch.randn(1, ranks * share, heads, 64).to("cuda" if on_gpu else "cpu", torch.bfloat16)
        for heads in (4 * ranks, 2, 2, 4 * ranks)
    ]
    expected = both_passes(attentile.attention, whole)

    layouts: dict[Callable[..., Tensor], Tensor] = {
        parallel.ring_attention: parallel.zigzag_indices(ranks * share, rank, ranks),
        parallel.ulysses_attention: torch.arange(rank * share, (rank + 1) * share),
    }
    for attend, own in layouts.items():
        results = both_passes(attend, [x[:, own] for x in whole])
        error = max(
            float((x.float() - y[:, own]).norm() / y[:, own].float().norm())
            for x, y in zip(results, expected, strict=True)
        )
        print(f"rank {rank}, {attend.__name__}: relative difference {error:.4f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
