"""The benchmark's operator rows. Nothing here depends on how long a call takes."""

from dataclasses import replace

import pytest
import torch

import attentile
from attentile import mla
from attentile._bench import indexer, sparse_rows, v4_decode
from attentile._bench.catalogue import all_rows, select_rows
from attentile._bench.inputs import input_set_count
from attentile._bench.operator_runner import run_operator
from attentile._bench.results import load, save
from attentile._cli import main
from attentile.compat import deep_gemm, flash_mla
from bench_results import result_of
from harness import ON_CPU, ON_GPU

OURS = {"attentile"}
OUR_INDEXERS = {"attentile", "attentile-logits-only"}
DEEP_GEMMS = {"deepgemm+torch.topk", "deepgemm-logits-only"}
GPU_ROWS = [
    row for row in all_rows() if getattr(row, "family", "") == "v32" and row.device == "cuda"
]
needs_cpu_backend = pytest.mark.skipif(not ON_CPU, reason="runs cpu-* rows")


def row_named(name):
    (row,) = select_rows([name])
    return row


@needs_cpu_backend
def test_family_runs_and_redraws_without_compiling(short_turns, monkeypatch, tmp_path, capsys):
    monkeypatch.delattr(torch, "compile")
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    arguments = ["--rows", "cpu-*", "--family", "v32", "--rounds", "1", "--peers", "none"]
    assert main(["bench", *arguments, "--json", str(saved)]) == 0
    results = load(saved)
    assert {result.id: set(result.us) for result in results} == {
        "cpu-prepare-query": OURS,
        "cpu-indexer-prefill": OUR_INDEXERS,
        "cpu-indexer-decode": OUR_INDEXERS,
        "cpu-sparse-prefill": OURS,
        "cpu-sparse-decode": OURS,
    }
    assert all(result.read_gb_per_s and not result.failures for result in results)

    capsys.readouterr()
    assert main(["bench", "--from-json", str(saved), "--family", "v32", "--plot", str(chart)]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert f"cpu-prepare-query attentile {results[0].us['attentile']:.1f}" in table
    assert "cpu-sparse-decode" in chart.read_text()


@needs_cpu_backend
@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_peers_calls_suit_the_drop_ins_for_their_packages(stage, short_turns, monkeypatch):
    monkeypatch.setattr(indexer, "gpu_package", lambda device, name: deep_gemm)
    monkeypatch.setattr(sparse_rows, "gpu_package", lambda device, name: flash_mla)
    for operator, expected in {
        "indexer": OUR_INDEXERS | DEEP_GEMMS,
        "sparse": OURS | {"flashmla"},
    }.items():
        result = run_operator(row_named(f"cpu-{operator}-{stage}"), {*DEEP_GEMMS, "flashmla"}, 1)
        assert (set(result.us), result.failures) == (expected, {})


@needs_cpu_backend
def test_v4_decode_gives_flash_mla_the_same_job(short_turns, monkeypatch):
    monkeypatch.setattr(v4_decode, "gpu_package", lambda device, name: flash_mla)
    result = run_operator(row_named("cpu-v4-decode"), {"flashmla"}, 1)
    assert (set(result.us), result.failures) == ({"attentile", "attentile-fused", "flashmla"}, {})


@needs_cpu_backend
def test_failing_contenders_are_reported_and_not_timed(short_turns, monkeypatch):
    def broken(device, name):
        raise ImportError("no such kernel")

    monkeypatch.setattr(indexer, "gpu_package", broken)
    select = indexer._indexer.select
    monkeypatch.setattr(
        indexer._indexer, "select", lambda q, k, w, *a, **o: select(q, k, -w, *a, **o)
    )
    result = run_operator(row_named("cpu-indexer-decode"), DEEP_GEMMS, 1)
    assert set(result.us) == {"attentile-logits-only"}
    assert "best keys" in result.failures.pop("attentile")
    assert result.failures == dict.fromkeys(DEEP_GEMMS, "ImportError: no such kernel")


@needs_cpu_backend
def test_command_fails_when_our_result_is_wrong(short_turns, monkeypatch, capsys):
    monkeypatch.setattr(mla, "sparse_attention", lambda q, *_, **options: q[..., :512])
    assert main(["bench", "--rows", "cpu-sparse-prefill", "--rounds", "1"]) == 1
    assert "attentile failed" in capsys.readouterr().out


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    "name", ["prepare-query-16", "indexer-decode-1x128k", "v32-sparse-decode-b1"]
)
def test_gpu_rows_replay_from_graphs(name, short_turns):
    result = run_operator(row_named(name), (), 1)
    assert (set(result.us), result.failures) == (set(row_named(name).contenders()), {})


def test_only_what_is_read_counts_towards_the_input_sets():
    row = row_named("v32-sparse-decode-b1")
    assert row.input_bytes == replace(row, s=2 * row.s).input_bytes
    assert all(input_set_count("cuda", row.input_bytes) < 400 for row in GPU_ROWS)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("prepare-query-8k", "722 GB/s"),
        ("indexer-prefill-64k", "544 TFLOP/s"),
        ("indexer-decode-1x128k", "270 GB/s"),
        ("v32-sparse-prefill", "553 TFLOP/s"),
        ("v32-sparse-decode", "392 TFLOP/s"),
        ("v4-sparse-prefill", "454 TFLOP/s"),
        ("v4-pro-decode", "375 TFLOP/s"),
    ],
)
def test_rate_is_in_the_unit_that_bounds_the_row(name, rate):
    assert (
        result_of(name, {"attentile": result_of(name, {}).best_peer_us}).rate("attentile") == rate
    )


def test_targets_need_the_peers_that_they_are_over():
    without_target = [row.id for row in GPU_ROWS if not result_of(row.id, {}).target]
    assert without_target == ["v32-sparse-prefill-overlap"]
    for peer, target in {"deepgemm-logits-only": None, "deepgemm+torch.topk": 1.4}.items():
        result = result_of("indexer-prefill-64k", {peer: 5000}, "NVIDIA H100 80GB HBM3")
        assert result.target == target


def test_table_sets_logits_alone_against_each_other(tmp_path, capsys):
    saved = tmp_path / "run.json"
    results = [
        result_of("prepare-query-8k", {"attentile": 500, "torch.compile": 1000}),
        result_of("indexer-prefill-64k", {"attentile": 6000, "attentile-logits-only": 4000}),
    ]
    save(results, saved)
    assert main(["bench", "--from-json", str(saved)]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert "attentile 500.0 4033 (94%) 2.00× 3.30 met torch.compile 1000.0" in table
    assert "710 (58%) 1.31× 1.40 missed deepgemm+torch.topk 7836.9*" in table
    assert "1065 (87%) 1.12× – deepgemm-logits-only 4489.1*" in table


@pytest.mark.parametrize(
    ("name", "met_us", "missed_us", "wanted"),
    [
        ("v4-two-segment-decode", 300, 330, "80% of read"),
        ("v4-compress-32k", 90, 93, "75% of copy"),
        ("v4-sparse-backward", 2850, 2880, "300 TFLOP/s"),
    ],
)
def test_a_row_without_a_peer_is_set_against_its_rate(
    name, met_us, missed_us, wanted, tmp_path, capsys
):
    for us, verdict in ((met_us, "met"), (missed_us, "missed")):
        result = result_of(name, {"attentile": us})
        result.copy_gb_per_s = 4000
        save([result], tmp_path / "run.json")
        assert main(["bench", "--from-json", str(tmp_path / "run.json")]) == 0
        table = " ".join(capsys.readouterr().out.split())
        assert f"{wanted} {verdict}" in table
        assert "copy 4000 GB/s" in table


@needs_cpu_backend
def test_mask_rows_fail_without_their_masks(short_turns, monkeypatch):
    rows = select_rows(["cpu-block-sparse*", "cpu-prefix-lm*"])
    assert all(set(run_operator(row, ["flex"], 1).us) == OURS for row in rows)
    attention = attentile.attention
    monkeypatch.setattr(attentile, "attention", lambda *tensors, **_: attention(*tensors))
    assert all("errs by" in run_operator(row, (), 1).failures["attentile"] for row in rows)


@needs_cpu_backend
def test_nsa_rows_run_beside_our_dense_attention(short_turns, monkeypatch):
    rows = select_rows(["cpu-nsa*"])
    for row in rows:
        result = run_operator(row, ["attentile-dense", "flex"], 1)
        dense = set() if "compression" in row.id else {"attentile-dense"}
        assert (set(result.us), result.failures) == (OURS | dense, {})
    monkeypatch.setattr("attentile._nsa.attention.attend_window", lambda *_, **options: None)
    assert all("errs by" in run_operator(row, (), 1).failures["attentile"] for row in rows[2:])


@pytest.mark.parametrize(
    ("name", "tflop_per_s", "target"),
    [
        ("nsa-compression-64k", 358, 1.35),
        ("nsa-16k/backward", 105, 1.3),
        ("nsa-64k", 71, 1.8),
        ("video-sparse-32k", 387, 1.25),
        ("prefix-lm-documents/backward", 309, 1.3),
    ],
)
def test_some_rows_have_times_recorded_on_an_h100(name, tflop_per_s, target):
    us = result_of(name, {}, "NVIDIA H100 80GB HBM3").best_peer_us
    result = result_of(name, {"attentile": us}, "NVIDIA H100 80GB HBM3")
    assert (result.tflop_per_s("attentile"), result.target) == (
        pytest.approx(tflop_per_s, rel=0.04),
        target,
    )
    assert result_of(name, {}).best_peer_us == {"nsa-64k": 60420}.get(name)
