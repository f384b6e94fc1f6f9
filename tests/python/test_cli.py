"""`python -m attentile info` and `check`."""

import os
import subprocess
import sys
from pathlib import Path

import attentile
from attentile._cli import main
from attentile._library import selected_backend


def test_module_runs_without_importing_optional_packages():
    environment = {**os.environ, "PYTHONPATH": str(Path(attentile.__file__).parents[1])}
    command = [sys.executable, "-X", "importtime", "-m", "attentile", "info"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert f"back end selected {selected_backend()} " in " ".join(run.stdout.split())
    assert attentile.__version__ in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"transformers", "matplotlib"}


def test_check_passes(capsys):
    assert main(["check"]) == 0
    assert f"checks passed on {selected_backend()}." in capsys.readouterr().out


def test_check_fails_on_a_kernel_that_ignores_an_option(monkeypatch, capsys):
    attention = attentile.attention
    monkeypatch.setattr(
        attentile, "attention", lambda *qkv, window=None, **options: attention(*qkv, **options)
    )
    assert main(["check"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED") == 2
    assert "FAILED  window" in output


def test_check_fails_on_wrong_gradients(monkeypatch, capsys):
    attention = attentile.attention
    monkeypatch.setattr(
        attentile,
        "attention",
        lambda q, *kv, **options: attention(2 * q - q.detach(), *kv, **options),
    )
    assert main(["check"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED") == output.count("FAILED  gradients") == 4
