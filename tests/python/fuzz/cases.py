"""From a case's number to its outcome."""

import contextlib
import functools
import random
import re
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

import harness
from fuzz.draws import Case
from fuzz.families import FAMILIES

_WHEEL = [name for name, (_, share) in FAMILIES.items() for _ in range(share)]
random.Random(0).shuffle(_WHEEL)

# The refusals that the back ends document. Any other is a failure.
_LIMITS = [r"a cache is never copied", r"(back end|indexer|a GPU) takes multiples of"]
if harness.ON_EMULATOR:
    _LIMITS.append(r"no \w+ kernel in this build")


class Outcome(NamedTuple):
    number: int
    verdict: str  # "right", "wrong" or "refused"
    message: str = ""
    is_hostile: bool = False
    guarded_allocations: int = 0
    seconds: float = 0
    traceback: str = ""


def family_of(number):
    return _WHEEL[number % len(_WHEEL)]


@functools.cache
def _helpers():
    folder = Path(harness.__file__).parent
    modules = [sys.modules.get(path.stem) for path in folder.glob("*.py")]
    return [module for module in modules if hasattr(module, "DEVICE")]


@contextlib.contextmanager
def _helpers_on_the_host():
    """Inputs and references stay on the CPU, which leaves a shared GPU only the call itself."""
    for module in _helpers():
        module.DEVICE = torch.device("cpu")
    try:
        yield
    finally:
        for module in _helpers():
            module.DEVICE = harness.BACKEND.device


def run_case(number):
    case, started = Case(number), time.perf_counter()
    verdict, message, details = "right", "", ""
    harness.seed_everything(number)
    try:
        with _helpers_on_the_host():
            FAMILIES[family_of(number)][0](case)
    except Exception as error:
        message = " ".join(str(error).split())
        if isinstance(error, NotImplementedError) and re.search("|".join(_LIMITS), message):
            verdict = "refused"
        else:
            verdict, details = "wrong", traceback.format_exc()
            message = f"{type(error).__name__}: {message[:300]}; in {case.last_call}"
    seconds = time.perf_counter() - started
    return Outcome(
        number, verdict, message, case.is_hostile, case.guarded_allocations, seconds, details
    )
