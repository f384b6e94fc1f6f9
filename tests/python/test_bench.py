"""The benchmark's logic. Nothing here depends on how long a call takes."""

import json

import pytest
import torch

from attentile._bench import contenders, timing
from attentile._bench.inputs import check_output, make_input_sets
from attentile._bench.results import Result
from attentile._bench.runner import run_workload
from attentile._bench.workloads import Unimplemented, Workload, all_rows, select_rows
from attentile._cli import main
from attentile._library import selected_backend

SHAPES = {
    "full": {"lengths": (70, 70), "packed": False, "causal": False},
    "causal": {"lengths": (70, 70), "packed": False, "causal": True},
    "window": {"lengths": (150,), "packed": False, "causal": True, "visible_keys": 9},
    "packed": {"lengths": (3, 130, 20), "packed": True, "causal": True},
}
needs_cpu_backend = pytest.mark.skipif(selected_backend() != "cpu", reason="cpu-* rows are FP32")


def small(name):
    return Workload(name, "cpu", heads=4, kv_heads=2, head_dim=64, value_dim=64, **SHAPES[name])


@pytest.mark.parametrize("name", SHAPES)
def test_flops_count_visible_pairs(name):
    workload = small(name)
    pairs = 0
    for length in workload.lengths:
        visible = torch.ones(length, length)
        visible = visible.tril() if workload.causal else visible
        pairs += int(visible.triu(1 - (workload.visible_keys or length)).sum())
    assert workload.flops == pairs * 4 * 2 * (64 + 64)


def test_rows_are_selected_by_id_and_glob():
    rows = select_rows(["gpt2-1k", "window-128*", "decode-1x1k"])
    assert [(row.id, type(row)) for row in rows] == [
        ("gpt2-1k", Workload),
        ("window-128-gptoss", Workload),
        ("window-128-gptoss/backward", Unimplemented),
        ("decode-1x1k", Unimplemented),
    ]
    assert rows[1].window == (127, 0)
    assert len({row.id for row in all_rows()}) == len(all_rows())


@pytest.mark.parametrize(
    ("row", "us", "rate"),
    [("prefill-llama8b-8k", 1780.7, "618 TFLOP/s"), ("vit-197", 165.9, "1868 GB/s")],
)
def test_rate_is_in_the_unit_that_bounds_the_row(row, us, rate):
    (workload,) = select_rows([row])
    result = Result(row, {"peer": us}, flops=workload.flops, bytes=workload.traffic_bytes)
    assert result.rate("peer") == rate


def test_rounds_rotate_and_give_the_median():
    order = []

    class Scripted:
        def __init__(self, name, seconds):
            self.name, self.seconds = name, iter(seconds)

        def take_turn(self):
            order.append(self.name)
            return next(self.seconds)

    scripts = {"a": [1, 9, 2], "b": [5, 4, 6], "c": [7, 7, 0]}
    timers = {name: Scripted(name, seconds) for name, seconds in scripts.items()}
    assert timing.median_seconds(timers, 3) == {"a": 2, "b": 5, "c": 7}
    assert "".join(order) == "abcbcacab"


@pytest.mark.parametrize("name", SHAPES)
def test_check_passes_a_right_output_and_no_other(name):
    workload = small(name)
    (inputs,) = make_input_sets(workload)
    out = contenders.PEERS["sdpa"](workload)(*inputs).contiguous()
    check_output(workload, inputs, out)
    for index, value in [(-1, 5.0), (out.numel() // 3, torch.nan)]:
        wrong = out.clone()
        wrong.view(-1)[index] = value
        with pytest.raises(AssertionError):
            check_output(workload, inputs, wrong)


@needs_cpu_backend
def test_failing_peers_are_reported_and_not_timed():
    def broken(workload):
        raise ImportError("no such kernel")

    peers = {
        "broken": broken,
        "wrong": lambda workload: lambda q, k, v: torch.zeros_like(q),
        **contenders.PEERS,
    }
    result = run_workload(small("packed"), peers, rounds=1)
    assert set(result.us) == {"attentile", "sdpa"}
    assert set(result.failures) == {"broken", "wrong"}
    assert "no such kernel" in result.failures["broken"]


@pytest.mark.skipif(selected_backend() != "hopper", reason="needs a GPU")
def test_gpu_rows_replay_from_graphs():
    (workload,) = select_rows(["prefill-512"])
    assert len(make_input_sets(workload)) * workload.input_bytes > 200e6
    result = run_workload(workload, {"cudnn": contenders.PEERS["cudnn"]}, rounds=1)
    assert (set(result.us), result.failures) == ({"attentile", "cudnn"}, {})


@needs_cpu_backend
def test_command_saves_and_redraws(tmp_path, capsys):
    saved, chart = tmp_path / "run.json", tmp_path / "run.png"
    rows = "cpu-prefill-256,decode-1x1k"
    assert main(["bench", "--rows", rows, "--rounds", "1", "--json", str(saved)]) == 0
    assert "lacks the operator: decode-1x1k" in capsys.readouterr().out
    (row,) = json.loads(saved.read_text())
    assert (row["id"], set(row["us"])) == ("cpu-prefill-256", {"attentile", "sdpa"})

    assert main(["bench", "--from-json", str(saved), "--plot", str(chart)]) == 0
    assert f"{row['us']['sdpa'] / row['us']['attentile']:.2f}×" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


@needs_cpu_backend
def test_command_fails_when_our_output_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr("attentile.attention", lambda q, k, v, **options: torch.zeros_like(q))
    assert main(["bench", "--rows", "cpu-prefill-256", "--peers", "none"]) == 1
    assert "attentile failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [
        ["--rows", "no-such-row"],
        ["--peers", "no-such-peer"],
        ["--rounds", "0"],
        ["--json", "no-such-folder/run.json"],
        ["--plot", "run.txt"],
        ["--from-json", "no-such-file.json"],
        ["--from-json", __file__],
    ],
)
def test_bad_argument_is_named_before_anything_runs(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert arguments[1] in capsys.readouterr().err
