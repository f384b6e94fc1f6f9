"""examples/llama_speed.py, with its small model."""

import runpy
import sys
from pathlib import Path

import pytest

import attentile
from harness import not_emulated

pytestmark = not_emulated

SCRIPT = str(Path(__file__).resolve().parents[2] / "examples" / "llama_speed.py")


@pytest.fixture
def run_example(monkeypatch, short_turns):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--tiny", *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


def test_the_table_has_each_step(run_example, capsys):
    run_example("--tokens", "70", "--decode-batch", "3")
    heading, _, *rows = capsys.readouterr().out.splitlines()[2:]
    assert heading.startswith("| ms | attentile |")
    names = [row.split("|")[1].strip() for row in rows]
    assert names == ["Prefill, 1 × 70", "Decoding step, 3 × 70", "Training step, 1 × 70"]
    assert all(row.count("|") == heading.count("|") for row in rows)


@pytest.mark.parametrize(("step", "queries"), [("prefill", 96), ("decoding", 1)])
def test_wrong_attention_is_not_timed(step, queries, run_example, monkeypatch):
    attention = attentile.attention

    def forgetful(q, k, v, **options):
        return attention(q, k, v, **options, window=(3, 0) if q.shape[1] == queries else None)

    monkeypatch.setattr(attentile, "attention", forgetful)
    with pytest.raises(SystemExit, match=f"In {step}, attentile's logits differ"):
        run_example()


def test_bad_argument_is_named(run_example, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example("--decode-batch", "0")
    assert "--decode-batch got 0" in capsys.readouterr().err
