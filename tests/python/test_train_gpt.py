"""examples/train_gpt.py, on a tiny setting."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from attentile._library import selected_backend

SCRIPT = str(Path(__file__).resolve().parents[2] / "examples" / "train_gpt.py")


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    def run(arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments.split()])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


@pytest.mark.skipif(selected_backend().startswith("emulated"), reason="too many steps to emulate")
def test_the_attentions_learn_alike(run_example, tmp_path):
    sizes = "--layers 1 --heads 2 --head-dim 32 --context 96 --batch 2 --steps 30 --seeds 2"
    run_example(f"{sizes} --nsa")
    report = json.loads((tmp_path / "train_gpt.json").read_text())
    for ours, theirs in zip(report["runs"]["attentile"], report["runs"]["sdpa"], strict=True):
        assert ours["losses"][-1] < ours["losses"][0] - 0.5
        tolerance = 1e-4 if selected_backend() == "cpu" else 1e-2
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=tolerance)
    for sparse, dense in zip(report["runs"]["nsa"], report["runs"]["attentile"], strict=True):
        assert sparse["losses"] != dense["losses"]
        assert sparse["losses"][-1] < sparse["losses"][0] - 0.5
    assert report["largest_gap"] < report["median_spread"]
    assert (tmp_path / "train_gpt.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    ["--steps 0", "--head-dim 7", "--text missing", "--context 99999999", "--json missing/a.json"],
)
def test_bad_argument_is_named(run_example, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        run_example(arguments)
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
