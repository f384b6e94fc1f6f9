"""What the benchmark says of a whole run, in the terminal and as a page. The times are made up."""

from functools import partial

import pytest
import torch
from markdown_it import MarkdownIt

from attentile._bench import runner
from attentile._bench.catalogue import all_rows
from attentile._bench.ceilings import Ceilings
from attentile._bench.markdown import page
from attentile._bench.plot import draw
from attentile._bench.results import Result, load, save
from attentile._bench.standing import standing
from attentile._bench.targets import contested_rows
from attentile._bench.workloads import FAMILIES
from attentile._cli import bench, main
from bench_results import result_of


def rendered(text):
    return MarkdownIt().enable("table").render(text)


def test_every_dense_row_has_a_target_and_every_target_a_row():
    rows = {row.id: row.family for row in all_rows() if row.device == "cuda"}
    dense = {name for name, family in rows.items() if family in ("forward", "backward")}
    assert dense <= set(contested_rows()) <= set(rows)


def test_the_mean_is_geometric_and_over_the_best_peers():
    results = [
        result_of("gpt2-1k", {"attentile": 100, "cudnn": 400, "fa2": 900}),
        result_of("vit-197", {"attentile": 100, "cudnn": 100, "fa3-deterministic": 1}),
        result_of("causal-ranges-8k", {"attentile": 100, "attentile-dense": 1}),
        result_of("nsa-paper-64k", {"attentile": 100, "attentile-dense": 9000}),
    ]
    assert standing(results) == [
        "On NVIDIA H200, the geometric mean of the speed-ups over the best peer is 2.00×, "
        "in 2 of the 66 rows that have one."
    ]


def test_a_row_without_its_best_peer_or_our_time_is_named_and_not_counted():
    results = [
        result_of("gpt2-1k", {"attentile": 100, "cudnn": 110}, "NVIDIA H100"),
        result_of("prefill-2k", {"attentile": 100, "cudnn": 900}, "NVIDIA H100"),
        result_of("vit-197", {"cudnn": 100}, "NVIDIA H100", failures={"attentile": "wrong"}),
    ]
    mean, left_out = standing(results)
    assert "is 1.10×, in 1 of" in mean
    assert left_out == "Without our time or the best peer's: prefill-2k, vit-197."
    assert standing(results[1:]) == []


def test_rows_that_are_behind_are_named_apart_from_those_at_a_ceiling():
    results = [
        result_of("decode-1x8k", {"attentile": 20, "cudnn-unpaged": 15}),
        result_of("decode-64x4k", {"attentile": 250, "cudnn-unpaged": 240}),
        result_of("decode-tp8-32x4k", {"attentile": 20, "cudnn-unpaged": 19.7}),
        result_of("prefill-2k", {"attentile": 650, "cudnn": 700}),
    ]
    assert standing(results)[1:] == [
        "Under 0.98×: decode-1x8k (0.750×), prefill-2k (0.800×).",
        "Under 0.98×, but at 93% of a ceiling: decode-64x4k (0.960×).",
        "In 1 of those counted, the peer's time is from an earlier run.",
    ]


def test_a_row_just_behind_is_not_rounded_up_to_level():
    row = result_of("mla-decode-h128", {"attentile": 273.4, "flashmla": 267.8})
    assert standing([row])[1] == "Under 0.98×: mla-decode-h128 (0.979×)."


@pytest.mark.parametrize(("backend", "best_peer"), [("hopper", "fa3"), ("portable", None)])
def test_only_hoppers_kernels_are_set_against_recorded_times(backend, best_peer, monkeypatch):
    monkeypatch.setenv("ATTENTILE_BACKEND", backend)
    result = Result("prefill-2k", {}, "NVIDIA H200")
    runner.add_times(result, dict, 1, lambda _: None)
    assert result.best_peer == best_peer


def test_a_compiled_peer_is_compiled_for_every_row():
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    def peer(x):
        return x + 1

    def make_timers(size):
        torch.compile(peer, backend=count, dynamic=False)(torch.zeros(size))
        return {}

    for size in range(2, 14):
        runner.add_times(Result("row", {}), partial(make_timers, size), 1, lambda _: None)
    assert len(graphs) == 12


def test_a_rows_ceilings_do_not_depend_on_the_rows_beside_it(monkeypatch, tmp_path):
    expected = {
        "gpt2-1k": 9,
        "gpt2-1k/backward": 9,
        "decode-1x1k/host": None,
        "cpu-prefill-256": None,
        "cpu-decode-4x1k": 9,
    }
    monkeypatch.setattr(bench, "_runnable", lambda rows, _: rows)
    monkeypatch.setattr(bench, "_run_row", lambda row, *_: Result(row.id, {"attentile": 1}))
    monkeypatch.setattr(bench, "measure_ceilings", lambda *_, fp8: Ceilings(9, 8, 7))
    saved = tmp_path / "run.json"
    for rows in (list(expected), *([row] for row in expected)):
        assert main(["bench", "--rows", *rows, "--json", str(saved)]) == 0
        assert {x.id: x.read_gb_per_s for x in load(saved)} == {row: expected[row] for row in rows}


def test_one_command_makes_a_page_and_its_chart_from_a_saved_run(tmp_path, capsys):
    results = [
        result_of("prefill-2k", {"attentile": 500, "cudnn": 577}, failures={"fa2": "no"}),
        result_of("prefill-2k/backward", {"attentile": 1600}, extra_bytes={"attentile": 4e6}),
        result_of("indexer-decode-1x128k", {"attentile": 25, "attentile-logits-only": 7}),
    ]
    saved, written = tmp_path / "run.json", tmp_path / "docs" / "run.md"
    chart = tmp_path / "the chart.svg"
    written.parent.mkdir()
    save(results, saved)
    files = ("--from-json", saved, "--markdown", written, "--plot", chart)
    assert main(["bench", *map(str, files)]) == 0
    assert "is 1.42×, in 3 of" in " ".join(capsys.readouterr().out.split())

    text = written.read_text(encoding="utf-8")
    assert "is 1.42×, in 3 of" in text
    assert "| Row | attentile | cudnn | fa2 | fa3 | Speed-up | Rate | Shape |" in text
    assert "| b=8 s=2048 hq=32 hk=8 d=128 causal |" in text
    assert r"| 500.0 | 577.0 | failed | 520.0\* | **1.04×** | 550 TFLOP/s, 82% of product |" in text
    assert r"| prefill-2k/backward | 1600 (+4 MB) | 1717\* | **1.07×** |" in text
    assert r"| indexer-decode-1x128k | 25.0 | 7.0 (1.20×) | 64.1\* | 8.4\* | **2.56×** |" in text
    html = rendered(text)
    assert html.count("<table>") == 3
    assert '<img src="../the%20chart.svg"' in html
    assert "<li>" not in html
    assert chart.exists()


def test_a_chart_of_many_families_shows_speed_ups(tmp_path):
    results = [
        result_of("gpt2-1k", {"attentile": 100, "cudnn": 125}),
        result_of("prefill-2k/backward", {"attentile": 1800}),
        result_of("decode-1x1k", {"attentile": 5, "cudnn-unpaged": 7.5}),
        result_of("causal-ranges-8k", {"attentile": 100, "attentile-dense": 90}),
    ]
    draw(results, tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert all(label in text for label in ("1.25×", "prefill-2k/backward*", "0.95×", "1.50×"))
    assert "causal-ranges-8k" not in text


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_a_table_without_empty_columns(family):
    text = page([Result("a|b", {"attentile": 5}, operator_family=family)])
    assert "| Row | attentile |\n" in text
    assert "<td>a|b</td>" in rendered(text)
