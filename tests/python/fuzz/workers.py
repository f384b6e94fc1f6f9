"""Runs cases in other processes, so that a crash or a hang costs one case and names it."""

import multiprocessing
import os
import time
from multiprocessing.connection import wait

import torch

from fuzz.cases import Outcome, run_case
from harness import ON_GPU

# As in the Makefile: one thread each, and a malloc that keeps the memory of freed tensors.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
}


def _is_device_lost():
    """After some errors, every CUDA call of the process fails."""
    try:
        if ON_GPU:
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _serve(connection):
    while (number := connection.recv()) is not None:
        outcome = run_case(number)
        is_lost = outcome.verdict == "wrong" and _is_device_lost()
        connection.send((outcome, is_lost))


class _Worker:
    def __init__(self):
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self.number, self.since = None, 0.0

    def give(self, number):
        self.number, self.since = number, time.monotonic()
        self.connection.send(number)

    def take(self):
        """The outcome, and whether this worker is of no more use."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            message = f"the process ended with status {self._process.exitcode}"
            return Outcome(self.number, "wrong", message), True

    def dismiss(self):
        """Lets it end by itself, since a sanitizer reports at the exit."""
        self.connection.send(None)

    def end(self, patience=0):
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def run_cases(numbers, count, *, jobs, seconds, patience):
    """Yields Outcomes until `count` are not refusals, or `numbers` or the `seconds` run out."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    deadline, idle, busy = time.monotonic() + seconds, [], []
    try:
        while time.monotonic() < deadline:
            while len(busy) < min(jobs, count) and (number := next(numbers, None)) is not None:
                busy.append(idle.pop() if idle else _Worker())
                busy[-1].give(number)
            if not busy:
                break
            ready = wait([worker.connection for worker in busy], timeout=0.25)
            for worker in list(busy):
                if worker.connection in ready:
                    outcome, is_spent = worker.take()
                elif time.monotonic() - worker.since > patience:
                    message = f"no result after {patience:g} s"
                    outcome, is_spent = Outcome(worker.number, "wrong", message), True
                else:
                    continue
                busy.remove(worker)
                if is_spent:
                    worker.end()
                else:
                    idle.append(worker)
                count -= outcome.verdict != "refused"
                yield outcome
    finally:
        for worker in busy:
            worker.end()
        for worker in idle:
            worker.dismiss()
        for worker in idle:
            worker.end(patience)
