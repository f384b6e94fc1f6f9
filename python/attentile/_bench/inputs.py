"""Random inputs for a workload."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attentile._bench.workloads import Workload

# Calls take turns over this much input, so that a GPU's L2 cache cannot serve them.
_GPU_WORKING_SET_BYTES = 200_000_000


class Inputs(NamedTuple):
    """[B, S, H, D] tensors, or [T, H, D] for a packed workload."""

    q: Tensor
    k: Tensor
    v: Tensor


def make_input_sets(workload: Workload) -> list[Inputs]:
    on_gpu = workload.device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    generator = torch.Generator(workload.device).manual_seed(0)
    lengths = workload.lengths
    tokens = (sum(lengths),) if workload.packed else (len(lengths), lengths[0])

    def normal(heads: int, size: int) -> Tensor:
        shape = (*tokens, heads, size)
        tensor = torch.randn(shape, dtype=dtype, device=workload.device, generator=generator)
        return tensor.requires_grad_(workload.backward)

    count = _GPU_WORKING_SET_BYTES // workload.input_bytes + 1 if on_gpu else 1
    return [
        Inputs(
            normal(workload.heads, workload.head_dim),
            normal(workload.kv_heads, workload.head_dim),
            normal(workload.kv_heads, workload.value_dim),
        )
        for _ in range(count)
    ]


def sequence_starts(workload: Workload) -> list[int]:
    """Where each sequence starts among all the tokens, and where the last one ends."""
    return [0, *accumulate(workload.lengths)]
