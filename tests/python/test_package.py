"""The public names, loading, and the questions that run nothing."""

import ctypes
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attentile
from attentile import _library
from harness import BACKEND, DEVICE, batched, lengths


def test_public_names():
    names = {"attention", "check_errors", "explain", "is_supported", "__version__"}
    names |= {"append_kv", "fp8_attention", "merge_states", "mla", "schedule", "workspace_bytes"}
    names |= {"indexer", "masks", "nsa", "topk", "v4"}
    assert set(attentile.__all__) == names
    assert all(hasattr(attentile, name) for name in names)


def run_script(script, *first_paths):
    paths = [*map(str, first_paths), str(Path(attentile.__file__).parents[1]), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )


def test_subpackages_are_imported_on_first_use():
    script = """
import sys, attentile
assert not {"attentile.compat", "attentile.integrations"} & sys.modules.keys()
assert callable(attentile.compat.install) and callable(attentile.integrations.transformers.register)
assert not hasattr(attentile, "absent")
"""
    run = run_script(script)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("version", ["1.13.1", "2.9.1+cu128", "2.9.0a0+git145a3a7"])
def test_an_old_pytorch_gets_one_message(version, tmp_path):
    """This PyTorch has nothing but a version, so any earlier use of it would fail differently."""
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    errors = run_script("import attentile", tmp_path).stderr
    assert errors.count("Traceback") == 1
    assert errors.splitlines()[-1] == (
        f"ImportError: attentile needs PyTorch 2.10 or later, and this is {version}. "
        f"Upgrade it: {sys.executable} -m pip install --upgrade 'torch>=2.10'"
    )


@pytest.mark.parametrize("version", ["2.10.0a0+git145a3a7", "2.10.0+cpu", "2.100.1", "3.0.0.dev1"])
def test_later_pytorch_versions_are_accepted(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    runpy.run_path(attentile._requirements.__file__)


def test_version_is_the_c_librarys():
    library = ctypes.CDLL(str(_library.directory() / "libattentile.so"))
    library.attentile_version.restype = ctypes.c_char_p
    assert attentile.__version__ == library.attentile_version().decode()


@pytest.mark.parametrize(
    ("contents", "message"), [(None, "is not built.*Run `make`"), (b"damaged", "did not load")]
)
def test_missing_or_damaged_library_is_explained(contents, message, tmp_path, monkeypatch):
    if contents is not None:
        (tmp_path / "libattentile_torch.so").write_bytes(contents)
    monkeypatch.setenv("ATTENTILE_LIBRARY_DIR", str(tmp_path))
    spec = importlib.util.spec_from_file_location("library_copy", _library.__file__)
    with pytest.raises(ImportError, match=message):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_explain_names_the_back_end_and_kernel():
    fields = dict(pair.split("=") for pair in attentile.explain(*batched(1, 9, 9)).split())
    assert fields["backend"] == BACKEND.name
    assert fields["kernel"] and fields["tile"]


def test_questions_run_nothing():
    """A run would need terabytes, write `out`, and report the bad length."""
    one = torch.ones((), dtype=torch.bfloat16, device=DEVICE)
    huge = one.expand(64, 2**24, 8, 100)
    assert attentile.is_supported(huge, huge, huge, causal=True, return_lse=True) is True
    q, k, v = batched(1, 9, 9)
    out = torch.zeros_like(q)
    assert attentile.is_supported(q, k, v, out=out, seqlens_k=lengths([-1]))
    attentile.check_errors()
    assert not out.any()
