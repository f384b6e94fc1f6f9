"""Random inputs for a workload."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attentile._bench.workloads import AnyWorkload, DecodeWorkload, Workload

# A power of two, so that an FP8 cache's real values are exact in BF16.
FP8_SCALE = 1 / 16

# Calls take turns over this much input, so that a GPU's L2 cache cannot serve them.
_GPU_WORKING_SET_BYTES = 200_000_000
# Inputs too small to fill that in so many sets are bound by the launch, wherever they lie.
_MOST_INPUT_SETS = 512


class Inputs(NamedTuple):
    """[B, S, H, D] tensors, or [T, H, D] if packed. A paged k and v are [pages, page, Hk, D]."""

    q: Tensor
    k: Tensor
    v: Tensor


def input_set_count(device: str, input_bytes: int) -> int:
    if device != "cuda":
        return 1
    return min(_GPU_WORKING_SET_BYTES // input_bytes + 1, _MOST_INPUT_SETS)


def make_input_sets(workload: AnyWorkload) -> list[Inputs]:
    generator = torch.Generator(workload.device).manual_seed(0)
    count = input_set_count(workload.device, workload.input_bytes)
    if isinstance(workload, DecodeWorkload):
        return [_decode_inputs(workload, generator) for _ in range(count)]
    return [_dense_inputs(workload, generator) for _ in range(count)]


def prequantised(input_sets: Sequence[Inputs]) -> list[Inputs]:
    """The sets in E4M3, in units of FP8_SCALE. Two copies of each fill as much memory as before."""
    return [
        Inputs(*((tensor / FP8_SCALE).to(torch.float8_e4m3fn) for tensor in inputs))
        for inputs in (*input_sets, *input_sets)
    ]


def sequence_starts(workload: Workload) -> list[int]:
    """Where each sequence starts among all the tokens, and where the last one ends."""
    return [0, *accumulate(workload.lengths)]


def query_dtype(workload: AnyWorkload) -> torch.dtype:
    return torch.bfloat16 if workload.device == "cuda" or workload.fp8 else torch.float32


def cache_dtype(workload: DecodeWorkload) -> torch.dtype:
    return torch.float8_e4m3fn if workload.fp8 else query_dtype(workload)


def key_lengths(workload: DecodeWorkload) -> Tensor:
    return torch.tensor(workload.lengths, dtype=torch.int32, device=workload.device)


def page_table(workload: DecodeWorkload, *, shuffled: bool = True) -> Tensor:
    """The same on every call: the input sets share it, as a model's layers do."""
    count, generator = sum(workload.page_counts), torch.Generator().manual_seed(0)
    pages = torch.randperm(count, generator=generator) if shuffled else torch.arange(count)
    table = pad_sequence(list(pages.split(workload.page_counts)), batch_first=True)
    return table.to(workload.device, torch.int32)


def _dense_inputs(workload: Workload, generator: torch.Generator) -> Inputs:
    dtype, lengths = query_dtype(workload), workload.lengths
    tokens = (sum(lengths),) if workload.packed else (len(lengths), lengths[0])

    def normal(heads: int, size: int) -> Tensor:
        shape = (*tokens, heads, size)
        tensor = torch.randn(shape, dtype=dtype, device=workload.device, generator=generator)
        return tensor.requires_grad_(workload.backward)

    return Inputs(
        normal(workload.heads, workload.head_dim),
        normal(workload.kv_heads, workload.head_dim),
        normal(workload.kv_heads, workload.value_dim),
    )


def _decode_inputs(workload: DecodeWorkload, generator: torch.Generator) -> Inputs:
    dtype, stored = query_dtype(workload), cache_dtype(workload)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=workload.device, generator=generator)

    def pool(size: int) -> Tensor:
        values = normal(sum(workload.page_counts), workload.page_size, workload.kv_heads, size)
        return values.div_(FP8_SCALE).to(stored) if workload.fp8 else values

    q = normal(len(workload.lengths), workload.queries, workload.heads, workload.head_dim)
    k = pool(workload.head_dim)
    v = k[..., : workload.value_dim] if workload.latent else pool(workload.value_dim)
    # A peer that needs its queries in the cache's type then solves the same problem.
    return Inputs(q.to(stored).to(dtype), k, v)
