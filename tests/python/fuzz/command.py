"""Runs a range of seeded random calls, and holds each to its reference."""

import argparse
import collections
import itertools
import math
import os
import re
import time

from fuzz.calls import NO_ALLOCATION_GUARDS
from fuzz.cases import family_of
from fuzz.families import FAMILIES
from fuzz.workers import run_cases
from harness import BACKEND

# So that a run ends even if the back end refuses a whole family.
_TRIES_FOR_EACH_CASE = 10


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def _parse(arguments):
    parser = argparse.ArgumentParser(prog="python tests/python/fuzz", description=__doc__)
    add = parser.add_argument
    add("--cases", type=_positive, default=1000, help="how many, not counting refusals")
    add("--first", type=int, default=0, help="the first case's number")
    add("--only", nargs="+", choices=FAMILIES, metavar="FAMILY", help=", ".join(FAMILIES))
    add("--jobs", type=_positive, default=1, help="how many processes")
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    add("--patience", type=float, default=120, help="seconds after which a case counts as hung")
    add("--traceback", action="store_true", help="show where each failure was found")
    add("--no-allocation-guards", action="store_true", help="leave those to a sanitizer")
    return parser.parse_args(arguments)


def _print_row(name, outcomes):
    verdicts = collections.Counter(outcome.verdict for outcome in outcomes)
    hostile = sum(outcome.is_hostile for outcome in outcomes if outcome.verdict != "refused")
    guarded = sum(outcome.guarded_allocations for outcome in outcomes)
    milliseconds = 1000 * sum(outcome.seconds for outcome in outcomes) / max(len(outcomes), 1)
    print(
        f"{name:14}{verdicts['right']:8}{verdicts['wrong']:8}{verdicts['refused']:8}"
        f"{hostile:10}{guarded:13}{milliseconds:11.0f}"
    )


def _print_summary(outcomes):
    print("family           right   wrong refused bad input  allocations  ms a case")
    for name in FAMILIES:
        if own := [outcome for outcome in outcomes if family_of(outcome.number) == name]:
            _print_row(name, own)
    _print_row("all", outcomes)
    refusals = (outcome.message for outcome in outcomes if outcome.verdict == "refused")
    reasons = collections.Counter(re.sub(r"\b\d+\b", "N", message) for message in refusals)
    for reason, count in reasons.most_common(5):
        print(f"{count} refused: {reason}")


def main(arguments=None):
    """Returns the exit status: 1 if a case is wrong, or if none was finished."""
    options, started = _parse(arguments), time.monotonic()
    if options.no_allocation_guards:
        os.environ[NO_ALLOCATION_GUARDS] = "1"
    numbers = (
        number
        for number in itertools.count(options.first)
        if not options.only or family_of(number) in options.only
    )
    outcomes = []
    for outcome in run_cases(
        itertools.islice(numbers, _TRIES_FOR_EACH_CASE * options.cases), options.cases,
        jobs=options.jobs, seconds=options.seconds, patience=options.patience,
    ):  # fmt: skip
        outcomes.append(outcome)
        if outcome.verdict == "wrong":
            family = family_of(outcome.number)
            print(f"case {outcome.number} ({family}): {outcome.message}", flush=True)
            if options.traceback:
                print(outcome.traceback)
    _print_summary(outcomes)
    finished = sum(outcome.verdict != "refused" for outcome in outcomes)
    wrong = sum(outcome.verdict == "wrong" for outcome in outcomes)
    last = max((outcome.number for outcome in outcomes), default=options.first)
    print(
        f"{finished} of {options.cases} cases finished on {BACKEND.name} in "
        f"{time.monotonic() - started:.0f} s, from {options.first} to {last}; {wrong} wrong"
    )
    return int(wrong > 0 or finished == 0)
