"""examples/million_tokens.py, at small lengths."""

import runpy
import sys
from pathlib import Path

import pytest

import attentile
from attentile import indexer
from harness import not_emulated

SCRIPT = str(Path(__file__).resolve().parents[2] / "examples" / "million_tokens.py")


@pytest.fixture
def run_example(monkeypatch):
    def run(*tokens):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--index-queries", "5", "--tokens", *tokens])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


def test_the_table_has_each_operator_at_each_length(run_example, capsys):
    run_example("128", "301")
    heading, _, *rows = capsys.readouterr().out.splitlines()[2:]
    assert "128 tokens" in heading and "301 tokens" in heading
    assert len(rows) == 4 and all(row.count("|") == 8 and "wrong" not in row for row in rows)


def with_a_wrong_gradient(index):
    def mistake(attention):
        def run(*inputs, **options):
            inputs = list(inputs)
            if inputs[index].requires_grad:
                inputs[index] = inputs[index].clone()
                inputs[index].register_hook(lambda gradient: 1.03 * gradient)
            return attention(*inputs, **options)

        return run

    return mistake


def with_a_window(attention):
    return lambda *inputs, **options: attention(*inputs, **options, window=(120, 0))


def with_fewer_keys(select):
    return lambda *inputs, ends, **options: select(*inputs, ends=ends // 2, **options)


@not_emulated
@pytest.mark.parametrize(
    ("module", "name", "mistake", "operators"),
    [
        *((attentile, "attention", with_a_wrong_gradient(i), ["Dense backward"]) for i in range(3)),
        (attentile, "attention", with_a_window, ["Dense forward", "Dense backward", "Decode"]),
        (indexer, "select", with_fewer_keys, ["`indexer.select`"]),
    ],
    ids=["d_q", "d_k", "d_v", "window", "selection"],
)
def test_a_wrong_result_fails(module, name, mistake, operators, run_example, monkeypatch, capsys):
    monkeypatch.setattr(module, name, mistake(getattr(module, name)))
    with pytest.raises(SystemExit, match="results differ"):
        run_example("128")
    rows = capsys.readouterr().out.splitlines()
    assert [row.split("|")[1].strip() for row in rows if "wrong" in row] == operators


def test_bad_argument_is_named(run_example, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example("5")
    assert "--tokens got 5" in capsys.readouterr().err
