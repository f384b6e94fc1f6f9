"""examples/deepseek_v4.py, whose sizes are the model's on a GPU and small elsewhere."""

import runpy
import sys
from pathlib import Path

import pytest

from attentile import v4
from harness import not_emulated

SCRIPT = str(Path(__file__).resolve().parents[2] / "examples" / "deepseek_v4.py")


@pytest.fixture
def run_example(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps", "2", *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


@pytest.mark.parametrize("ratio", [pytest.param("0", marks=not_emulated), "4", "128"])
def test_the_layer_matches_the_plain_one(ratio, run_example, capsys):
    run_example("--ratio", ratio)
    report = capsys.readouterr().out.splitlines()[1:]
    assert len(report) >= 4 and all(line.endswith("[right]") for line in report)


@not_emulated
@pytest.mark.parametrize(
    ("ratio", "function", "mistake"),
    [
        ("0", "attention", {"sinks": None}),
        ("0", "attention", {"rotary_table": None}),
        ("4", "prepare_query", {"index_weight_scale": -1.0}),
        ("4", "compress", {"norm_eps": 0.3}),
        ("128", "compress", {"norm_weight": None}),
    ],
)
def test_a_mistake_fails_the_check(ratio, function, mistake, run_example, monkeypatch):
    right = getattr(v4, function)
    monkeypatch.setattr(v4, function, lambda *tensors, **given: right(*tensors, **given | mistake))
    with pytest.raises(SystemExit, match="results differ"):
        run_example("--small", "--ratio", ratio)


def test_bad_argument_is_named(run_example, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example("--steps", "0")
    assert "--steps got 0" in capsys.readouterr().err
