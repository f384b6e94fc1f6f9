"""Random inputs for a workload, and the check of an output against them."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attentile._bench.workloads import Workload
from attentile._reference import assert_accurate

# Calls take turns over this much input, so that a GPU's L2 cache cannot serve them.
_GPU_WORKING_SET_BYTES = 200_000_000
_CHECKED_ROWS = 48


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
        return torch.randn(shape, dtype=dtype, device=workload.device, generator=generator)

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


def check_output(workload: Workload, inputs: Inputs, out: Tensor) -> None:
    """Raises AssertionError unless `out` is finite and samples of it match the FP64 reference.

    The samples are the first, middle and last rows of the first, longest and last sequences, on
    one head each, so that the check stays cheap at any length.
    """
    shape = (*inputs.q.shape[:-1], workload.value_dim)
    if out.shape != shape:
        raise AssertionError(f"the output has shape {tuple(out.shape)}, not {shape}")
    if not out.isfinite().all():
        raise AssertionError("the output holds NaN or infinity")

    lengths, starts = workload.lengths, sequence_starts(workload)
    q, k, v, out = (tensor.reshape(1, -1, *tensor.shape[-2:]) for tensor in (*inputs, out))
    sequences = (0, lengths.index(max(lengths)), len(lengths) - 1)
    heads = (0, workload.heads // 2 - 1, workload.heads - 1)
    for sequence, head in zip(sequences, heads, strict=True):
        start, length = starts[sequence], lengths[sequence]
        kv_head = head // (workload.heads // workload.kv_heads)
        count = min(length, _CHECKED_ROWS)
        for first in (start, start + (length - count) // 2, start + length - count):
            rows = slice(first, first + count)
            # Causal masks align bottom-right, so the keys have to end where the rows do.
            keys = slice(start, rows.stop if workload.causal else start + length)
            assert_accurate(
                out[:, rows, head, None],
                q[:, rows, head, None],
                k[:, keys, kv_head, None],
                v[:, keys, kv_head, None],
                causal=workload.causal,
                window=workload.window,
            )
