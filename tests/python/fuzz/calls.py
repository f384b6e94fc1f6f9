"""The one way from a case's tensors, which are on the host, to the back end and back."""

import contextlib
import os
import re
from typing import NamedTuple

import torch

import attentile
from fuzz.allocations import GuardedAllocations
from fuzz.placement import Placement
from harness import BACKEND, ON_CPU

NO_ALLOCATION_GUARDS = "ATTENTILE_FUZZ_NO_ALLOCATION_GUARDS"


class Fault(NamedTuple):
    """Bad input that was made on purpose."""

    message: str  # a regex that its report must match
    must_be_reported: bool = True  # not so if the call may have no need to read it


class Results(NamedTuple):
    values: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]


def unwritten(*shape, dtype):
    """An `out` in which an element that is never written cannot pass."""
    return torch.full(shape, torch.nan if dtype.is_floating_point else -7).to(dtype)


def _is_index(x):
    return torch.is_tensor(x) and x.dtype in (torch.int32, torch.int64)


def _describe(function, arguments):
    def text(x):
        if not torch.is_tensor(x):
            return repr(x)
        if _is_index(x) and x.dim() == 1 and len(x) <= 6:
            return str(x.tolist())
        return f"{x.dtype}{list(x.shape)}"

    listed = ", ".join(f"{name}={text(x)}" for name, x in arguments.items() if x is not None)
    return f"{function.__name__}({listed})".replace("torch.", "")


def _run(function, arguments, wanted, upstream):
    leaves = {name: arguments[name].requires_grad_() for name in wanted}
    values = function(**arguments)
    values = [] if values is None else list(values) if isinstance(values, tuple) else [values]
    gradients = []
    if leaves:
        outputs = [values[index] for index in upstream]
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(outputs, [*leaves.values()], [*upstream.values()])
    return Results(values, dict(zip(leaves, gradients, strict=True)))


def _read_error_flag():
    try:
        attentile.check_errors()
    except ValueError as error:
        return str(error)
    return None


def _check_report(report, fault):
    if report is None:
        assert not (fault and fault.must_be_reported), f"nothing reported {fault.message!r}"
    else:
        assert fault, f"sound input was reported: {report}"
        assert re.search(fault.message, report), f"{fault.message!r} was reported as: {report}"


def _call_once(
    case, function, arguments, layouts, written, workspace_bytes, wanted, upstream, fault
):
    tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    incoming = {index: x for index, x in enumerate(upstream) if x is not None}
    placement = Placement(case, tensors | incoming, layouts, written)
    placed = arguments | {name: placement.tensors[name] for name in tensors}
    incoming = {index: placement.tensors[index] for index in incoming}

    allocations = GuardedAllocations()
    if workspace_bytes and not wanted and case.chance(0.5):
        scratch = torch.empty(workspace_bytes(**placed), dtype=torch.uint8, device=BACKEND.device)
        placed["workspace"] = allocations.guarded_like(scratch)
    # A dispatch mode rules out the library's shorter paths, so some calls go without.
    is_guarded = case.chance(0.75) and NO_ALLOCATION_GUARDS not in os.environ
    results = raised = None
    try:
        with allocations if is_guarded else contextlib.nullcontext():
            results = _run(function, placed, wanted, incoming)
    except ValueError as error:
        if not (ON_CPU and fault):
            raise
        raised = str(error)
    finally:
        flagged = _read_error_flag()
    placement.copy_back()
    allocations.assert_bands_untouched()
    case.guarded_allocations += allocations.count
    _check_report(raised or flagged, fault)
    if results is None:
        return None
    gradients = {name: x.cpu() for name, x in results.gradients.items()}
    return Results([x.detach().cpu() for x in results.values], gradients)


def _scrambled(case, arguments, written):
    """The arguments with rubbish in some of their lengths and indices, if they have any."""
    names = [name for name, x in arguments.items() if _is_index(x) and x.numel() > 0]
    names = [name for name in names if name not in written]
    if not names:
        return None
    copies = {name: x.clone() for name in written if (x := arguments.get(name)) is not None}
    chosen = case.sample(names, min(case.pick(1, 1, 2), len(names)))
    return arguments | copies | {name: case.scrambled(arguments[name]) for name in chosen}


def call(
    case, function, arguments, *, layouts=None, written=(), workspace_bytes=None, wanted=(),
    upstream=(), fault=None,
):  # fmt: skip
    """Runs `function(**arguments)`, and checks its report and all the memory around its tensors.

    The arguments named in `written` are updated in place. Those in `wanted` get gradients from
    `upstream`, which has a gradient or None for each result. Returns the Results on the host, or
    None if the CPU raised for the `fault`.
    """
    settings = (layouts or {}, written, workspace_bytes, wanted, upstream)
    # Such a call has no one right result. It must keep to its tensors, and not harm the next.
    if case.chance(0.12) and (rubbish := _scrambled(case, arguments, written)):
        case.last_call, case.is_hostile = f"scrambled {_describe(function, rubbish)}", True
        _call_once(case, function, rubbish, *settings, Fault("", must_be_reported=False))
    case.last_call = _describe(function, arguments)
    case.is_hostile |= fault is not None
    return _call_once(case, function, arguments, *settings, fault)
