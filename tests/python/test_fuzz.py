"""A slice of the fuzzer, and planted faults that it must find."""

import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attentile
from attentile import _library
from fuzz import calls
from fuzz.allocations import GuardedAllocations
from fuzz.calls import Fault, call
from fuzz.cases import family_of, run_case
from fuzz.draws import Case
from fuzz.families import FAMILIES
from fuzz.placement import Placement
from fuzz.workers import run_cases
from harness import DEVICE, ON_CPU, cpu_only, gpu_only, lengths, not_emulated

CASES_FOR_EACH_SHARE = 5
every_family = pytest.mark.parametrize("family", FAMILIES)


def numbers_of(family, start, stop):
    numbers = (number for number in itertools.count() if family_of(number) == family)
    return list(itertools.islice(numbers, start, stop))


def assert_none_wrong(numbers):
    for outcome in map(run_case, numbers):
        assert outcome.verdict != "wrong", f"case {outcome.number}: {outcome.message}"


@every_family
@pytest.mark.memcheck
def test_first_cases(family):
    assert_none_wrong(numbers_of(family, 0, 2))


@every_family
def test_further_cases(family):
    assert_none_wrong(numbers_of(family, 2, CASES_FOR_EACH_SHARE * FAMILIES[family][1]))


def test_a_case_follows_from_its_number_alone(monkeypatch):
    placed = []

    def record(*arguments):
        placement = Placement(*arguments)
        tensors = placement.tensors.values()
        placed.append([(x.shape, x.stride(), x.float().nansum().item()) for x in tensors])
        return placement

    monkeypatch.setattr(calls, "Placement", record)
    first, second = numbers_of("append", 0, 2)
    runs = []
    for number in (first, second, first):
        placed.clear()
        run_case(number)
        runs.append(repr(placed))
    assert runs[0] == runs[2] != runs[1]


def spoil(x):
    """Changes the last element that is a number."""
    values = x.float().nan_to_num(0, 0, 0)
    x[(-1,) * x.dim()] = (values.abs().max() + 1 + values[(-1,) * x.dim()].abs()).to(x.dtype)


def caught(family, monkeypatch, choose):
    """Whether spoiling the tensor that `choose` takes from each call fails an early case."""
    run = calls._run

    def spoiled_run(function, arguments, *others):
        results = run(function, arguments, *others)
        if (x := choose(results, arguments)) is not None and x.numel() > 0:
            spoil(x.data)
        return results

    monkeypatch.setattr(calls, "_run", spoiled_run)
    outcomes = map(run_case, numbers_of(family, 0, 12))
    return any(outcome.message.startswith("AssertionError") for outcome in outcomes)


@cpu_only
@every_family
def test_a_wrong_result_is_found(family, monkeypatch):
    def result_or_cache(results, arguments):
        caches = [arguments[name] for name in ("cache", "k_cache") if name in arguments]
        return [*results.values, *caches, None][0]

    assert caught(family, monkeypatch, result_or_cache)


@cpu_only
@pytest.mark.parametrize(
    "family",
    ["dense", "custom-masks", "merge", "kl-loss", "sparse", "v4-attention", "v4-compress",
     "nsa-compress", "nsa-entries", "nsa-selection", "nsa"],
)  # fmt: skip
def test_a_wrong_gradient_is_found(family, monkeypatch):
    assert caught(family, monkeypatch, lambda results, _: [None, *results.gradients.values()][-1])


def beside(x, step):
    """The element just before `x` for a step of -1, or just after it for 1."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((), (), x.storage_offset() + (last + 1 if step > 0 else -1))


@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize("name", ["x", "out", "workspace"])
def test_a_stray_write_is_found(name, step, monkeypatch):
    def stray(**tensors):
        beside(tensors[name], step).fill_(0)

    case = Case(0)
    monkeypatch.setattr(case, "chance", lambda probability: probability >= 0.5)
    tensors = {"x": torch.ones(3, 5), "out": torch.ones(3, 5)}
    with pytest.raises(AssertionError, match=rf"written .*\b{name}\b"):
        call(case, stray, tensors, written=["out"], workspace_bytes=lambda **_: 32)


def test_an_input_lies_in_nan():
    results = call(Case(0), lambda x: beside(x, 1), {"x": torch.ones(3, 5)})
    assert results.values[0].isnan()


def new_lists():
    return attentile.topk(torch.ones(2, 9, device=DEVICE), 4)


def new_output():
    return attentile.attention(*torch.ones(3, 1, 4, 1, 64, dtype=torch.bfloat16, device=DEVICE))


@pytest.mark.parametrize("allocate", [new_lists, pytest.param(new_output, marks=gpu_only)])
def test_a_write_beside_a_new_tensor_is_found(allocate):
    with GuardedAllocations() as allocations:
        result = allocate()
    allocations.assert_bands_untouched()
    beside(result, 1).fill_(0)
    with pytest.raises(AssertionError, match="written outside"):
        allocations.assert_bands_untouched()


@pytest.mark.parametrize(
    ("end", "fault", "message"),
    [
        (9, Fault("range"), "nothing reported"),
        (10, Fault("page_table"), "was reported as"),
        (10, None, "range" if ON_CPU else "sound input was reported"),
    ],
)
def test_a_missing_or_wrong_report_is_found(end, fault, message):
    arguments = {"scores": torch.ones(1, 9), "k": 4, "ends": lengths([end]).cpu()}
    with pytest.raises((AssertionError, ValueError), match=message):
        call(Case(0), attentile.topk, arguments, fault=fault)


@pytest.mark.parametrize(
    ("message", "verdict"), [("a cache is never copied", "refused"), ("not today", "wrong")]
)
def test_only_documented_refusals_are_excused(message, verdict, monkeypatch):
    @functools.wraps(attentile.topk)
    def refuse(**arguments):
        raise NotImplementedError(message)

    monkeypatch.setattr(attentile, "topk", refuse)
    assert run_case(*numbers_of("topk", 0, 1)).verdict == verdict


@cpu_only
def test_a_hung_case_is_named():
    (outcome,) = run_cases(itertools.count(7), 1, jobs=1, seconds=60, patience=0)
    assert (outcome.number, outcome.verdict) == (7, "wrong") and "no result" in outcome.message


@not_emulated
def test_the_command_counts_its_cases():
    command = [sys.executable, Path(__file__).parent / "fuzz", "--cases", "5", "--only", "topk"]
    environment = os.environ | {"PYTHONPATH": str(Path(_library.__file__).parents[1])}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert run.stdout.splitlines()[1].split()[:4] == ["topk", "5", "0", "0"]
    assert "5 of 5 cases finished" in run.stdout
