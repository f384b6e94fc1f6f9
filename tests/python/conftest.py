"""One suite for every back end. ATTENTILE_BACKEND chooses; unset, the GPU or else the CPU."""

import fcntl
import zlib

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import attentile
import harness
from attentile import _library
from sparse_inputs import kernel  # noqa: F401 (a fixture)
from v4_inputs import v4_kernel  # noqa: F401 (a fixture)

# Shrinking can take minutes, so the GPU reports a failing example as it found it.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate, *([] if harness.ON_GPU else [Phase.shrink])],
)
settings.load_profile("seeded")


def pytest_configure():
    if harness.BACKEND.name not in _library.built_backends():
        raise pytest.UsageError(
            f"ATTENTILE_BACKEND is {harness.BACKEND.name!r}; this build has "
            f"{', '.join(_library.built_backends())}"
        )


def pytest_collection_modifyitems(config, items):
    # Parallel workers are dealt runs of neighbours, and the slow tests are neighbours.
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))


def pytest_report_header():
    return f"attentile back end: {harness.BACKEND.name}, from {_library.directory()}"


@pytest.fixture(scope="session")
def backend():
    """The back end under test: its `name`, the `device` of its tensors, and its `dtypes`."""
    return harness.BACKEND


@pytest.fixture
def fresh_compiler():
    from torch._functorch import config

    torch.compiler.reset()
    # This cache lies on disk, and its keys leave out whether two inputs overlap. So it would hand
    # one test the graph of another.
    with config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def short_turns(monkeypatch):
    """For the benchmark's timers."""
    monkeypatch.setattr("attentile._bench.timing._WARM_UP_SECONDS", 1e-3)
    monkeypatch.setattr("attentile._bench.timing._TIMED_SECONDS", 1e-3)


@pytest.fixture
def much_memory(tmp_path_factory):
    """Parallel workers share one GPU, so they take turns at tests that need a large part of it."""
    with (tmp_path_factory.getbasetemp().parent / "much_memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded_and_error_free(request):
    harness.seed_everything(request.node.name)
    yield
    attentile.check_errors()
