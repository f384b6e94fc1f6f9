"""Makes sure that all ranks make the same call, so that a bad one raises and none hangs."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def agree(
    subject: str, group: Any, validate: Callable[[], None], arguments: dict[str, Any], check: bool
) -> None:
    """`validate` raises for what is wrong on this rank alone. `arguments` begins with q."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{subject} needs torch.distributed; call init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError("group does not include this rank")
    if not check:
        return validate()
    failure = None
    try:
        validate()
        own = {name: _describe(value) for name, value in arguments.items()}
    except (TypeError, ValueError, NotImplementedError) as error:
        failure, own = error, {"error": str(error)}

    digest = torch.tensor([zlib.crc32(repr(own).encode())], device=_device(group))
    digests = [torch.empty_like(digest) for _ in range(dist.get_world_size(group))]
    dist.all_gather(digests, digest, group=group)
    calls = [own] * len(digests)
    if len(torch.cat(digests).unique()) > 1:
        dist.all_gather_object(calls, own, group=group)
    if failure is not None:
        raise failure
    _compare(subject, calls)


def _device(group: Any) -> str:
    return "cuda" if dist.get_backend(group) == "nccl" else "cpu"


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    if not value.is_floating_point() and value.dim() <= 1:
        return f"{value.tolist()}"
    wants_gradient = value.requires_grad and torch.is_grad_enabled()
    return f"{value.dtype} {list(value.shape)}" + (" with a gradient" if wants_gradient else "")


def _compare(subject: str, calls: list[dict[str, str]]) -> None:
    for rank, call in enumerate(calls):
        if "error" in call:
            raise ValueError(f"{subject} failed on rank {rank}: {call['error']}")
    for rank, call in enumerate(calls):
        for name in {**calls[0], **call}:
            if (own := call.get(name)) != (first := calls[0].get(name)):
                raise ValueError(
                    f"{name} is {first} on rank 0, and {own} on rank {rank}; all ranks must make "
                    f"the same call of {subject}"
                )
