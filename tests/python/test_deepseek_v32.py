"""examples/deepseek_v32.py, whose sizes are the model's on a GPU and small elsewhere."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest

from attentile import indexer, mla
from harness import not_emulated

SCRIPT = str(Path(__file__).resolve().parents[2] / "examples" / "deepseek_v32.py")


@pytest.fixture
def run_example(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps", "2", *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


def test_the_layer_matches_the_plain_one(run_example, capsys):
    run_example()
    report = capsys.readouterr().out.splitlines()[1:]
    assert len(report) >= 4 and all(line.endswith("[right]") for line in report)


@not_emulated
@pytest.mark.parametrize(
    ("module", "mistake"), [(indexer, {"interleaved": True}), (mla, {"norm_eps": 0.3})]
)
def test_a_wrong_selection_or_output_fails_the_check(module, mistake, run_example, monkeypatch):
    monkeypatch.setattr(module, "write_cache", partial(module.write_cache, **mistake))
    with pytest.raises(SystemExit, match="results differ"):
        run_example("--small")


def test_bad_argument_is_named(run_example, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example("--steps", "0")
    assert "--steps got 0" in capsys.readouterr().err
