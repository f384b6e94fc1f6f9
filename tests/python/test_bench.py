"""The benchmark's logic. Nothing here depends on how long a call takes."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import attentile
from attentile._bench import ceilings, contenders, fp8_contenders, runner, timing
from attentile._bench.catalogue import all_rows, select_rows
from attentile._bench.checks import check_decode, check_fp8_output, check_gradients, check_output
from attentile._bench.decode_contenders import DECODE_PEERS, OUR_DECODE_CONTENDERS
from attentile._bench.fp8_contenders import FP8_PEERS
from attentile._bench.fp8_parts import VARIANTS, Measurements
from attentile._bench.inputs import make_input_sets, page_table, prequantised
from attentile._bench.masks import BlockSparse
from attentile._bench.results import Result, load, save
from attentile._bench.runner import run_workload
from attentile._bench.workloads import DecodeWorkload, Workload
from attentile._cli import main
from attentile._library import selected_backend, selected_device
from attentile.compat import flash_attn_3
from bench_results import result_of
from harness import ON_GPU

SHAPES = {
    "full": {"lengths": (70, 70), "packed": False, "causal": False},
    "causal": {"lengths": (70, 70), "packed": False, "causal": True},
    "window": {"lengths": (300,), "packed": False, "causal": True, "visible_keys": 9},
    "packed": {"lengths": (3, 230, 20), "packed": True, "causal": True},
}
needs_cpu_backend = pytest.mark.skipif(selected_backend() != "cpu", reason="cpu-* rows are FP32")


def small(name, **changes):
    workload = Workload(name, "cpu", heads=4, kv_heads=2, head_dim=64, value_dim=64, **SHAPES[name])
    return replace(workload, **changes)


@pytest.mark.parametrize("name", SHAPES)
def test_flops_count_visible_pairs(name):
    workload = small(name)
    pairs = 0
    for length in workload.lengths:
        visible = torch.ones(length, length)
        visible = visible.tril() if workload.causal else visible
        pairs += int(visible.triu(1 - (workload.visible_keys or length)).sum())
    assert workload.flops == pairs * 4 * 2 * (64 + 64)
    assert small(name, backward=True).flops == 2.5 * workload.flops


def test_rows_are_selected_by_id_and_glob():
    rows = select_rows(["gpt2-1k", "window-128*", "decode-1x1k*", "video-sparse-32k"])
    assert [(row.id, type(row)) for row in rows] == [
        ("gpt2-1k", Workload),
        ("window-128-gptoss", Workload),
        ("window-128-gptoss/backward", Workload),
        ("video-sparse-32k", BlockSparse),
        ("decode-1x1k", DecodeWorkload),
        ("decode-1x1k/host", DecodeWorkload),
    ]
    assert rows[1].window == (127, 0)
    assert (rows[1].backward, rows[2].backward) == (False, True)
    assert len({row.id for row in all_rows()}) == len(all_rows())


@pytest.mark.parametrize(
    ("row", "us", "rate"),
    [
        ("prefill-llama8b-8k", 1780.7, "618 TFLOP/s"),
        ("vit-197", 165.9, "1868 GB/s"),
        ("prefill-llama8b-8k/backward", 5150, "534 TFLOP/s"),
        ("vit-197/backward", 552.1, "1122 GB/s"),
        ("decode-1x1k", 7.5, "561 GB/s"),
        ("decode-skewed", 130.8, "3070 GB/s"),
        ("decode-fp8kv-64x4k", 242.4, "2219 GB/s"),
        ("mla-decode-h16", 153.2, "3972 GB/s"),
        ("mla-decode-h128-mtp", 1018.8, "573 TFLOP/s"),
        ("fp8-video-32k", 8688.7, "759 TFLOP/s"),
        ("fp8-prefill-16k", 3179.6, "692 TFLOP/s"),
    ],
)
def test_rate_is_in_the_unit_that_bounds_the_row(row, us, rate):
    (workload,) = select_rows([row])
    result = Result(row, {"peer": us}, flops=workload.flops, bytes=workload.traffic_bytes)
    result.decode = workload.family == "decode"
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


@pytest.mark.parametrize("name", SHAPES)
def test_check_passes_right_gradients_and_no_others(name):
    workload = small(name, backward=True)
    (inputs,) = make_input_sets(workload)
    out = contenders.PEERS["sdpa"](workload)(*inputs)
    d_out = torch.randn(out.shape)

    def check(which, spoil):
        def backward(d_out):
            gradients = list(torch.autograd.grad(out, inputs, d_out, retain_graph=True))
            gradients[which] = spoil(gradients[which])
            return gradients

        check_gradients(workload, inputs, d_out, backward)

    check(0, lambda gradient: gradient)
    for which in range(3):
        for spoil in (lambda x: 1.01 * x, lambda x: x + 1e-20):
            with pytest.raises(AssertionError):
                check(which, spoil)


@needs_cpu_backend
@pytest.mark.parametrize("backward", [False, True])
def test_failing_peers_are_reported_and_not_timed(backward):
    def broken(workload):
        raise ImportError("no such kernel")

    peers = {
        "broken": broken,
        "wrong": lambda workload: lambda q, k, v: q + k.mean() + v.mean(),
        **contenders.PEERS,
    }
    result = run_workload(small("packed", backward=backward), peers, rounds=1)
    assert set(result.us) == {"attentile", "sdpa", *["attentile-deterministic"] * backward}
    assert set(result.failures) == {"broken", "wrong"}
    assert "no such kernel" in result.failures["broken"]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_gpu_rows_replay_from_graphs():
    (workload,) = select_rows(["prefill-512"])
    assert len(make_input_sets(workload)) * workload.input_bytes > 200e6
    result = run_workload(workload, {"cudnn": contenders.PEERS["cudnn"]}, rounds=1)
    assert (set(result.us), result.failures) == ({"attentile", "cudnn"}, {})


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_gpu_backward_rows_report_memory():
    (workload,) = select_rows(["prefill-512/backward"])
    result = run_workload(workload, {"fa2": contenders.PEERS["fa2"]}, rounds=1)
    assert result.failures == {}
    assert set(result.us) == {"attentile", "attentile-deterministic", "fa2"}
    assert result.extra_bytes["fa2"] > workload.input_bytes  # Its FP32 dQ alone is larger.
    assert 0 <= result.extra_bytes["attentile"] < 2.1 * workload.input_bytes


def test_backward_rows_show_memory_and_ignore_deterministic_peers(tmp_path, capsys):
    us = {"attentile": 100, "attentile-deterministic": 125, "fa3": 150, "fa3-deterministic": 110}
    backward = Result("gpt2-1k/backward", us, extra_bytes={"attentile": 3e6, "fa3": 268e6})
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    save([Result("gpt2-1k", {"attentile": 50, "cudnn": 55}), backward], saved)
    assert main(["bench", "--from-json", str(saved), "--plot", str(chart)]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert "gpt2-1k 50.0 55.0 1.10×" in table
    assert "attentile 100.0 3 MB 1.50× attentile-deterministic 125.0 – 1.20×" in table
    assert all(text in chart.read_text() for text in ("forward", "backward", "+268 MB"))


@needs_cpu_backend
def test_command_saves_and_redraws(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    saved, chart = tmp_path / "run.json", tmp_path / "run.png"
    rows = "cpu-prefill-256,video-sparse-32k"
    assert main(["bench", "--rows", rows, "--rounds", "1", "--json", str(saved)]) == 0
    assert "not run: 1 as there is no GPU." in capsys.readouterr().out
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


def test_pages_are_shuffled_and_each_has_one_owner():
    (workload,) = select_rows(["cpu-decode-skewed"])
    table = page_table(workload)
    pages = [
        page
        for row, n in zip(table.tolist(), workload.page_counts, strict=True)
        for page in row[:n]
    ]
    assert pages != sorted(pages) == list(range(128 + 7 * 7))
    assert torch.equal(table, page_table(workload))


@needs_cpu_backend
@pytest.mark.parametrize("row", ["cpu-decode-skewed", "cpu-decode-fp8kv", "cpu-mla-decode"])
def test_decode_check_passes_a_right_output_and_no_other(row):
    (workload,) = select_rows([row])
    (inputs,) = make_input_sets(workload)
    call, table = OUR_DECODE_CONTENDERS["attentile"](workload), page_table(workload)
    check_decode(workload, inputs, table, call)
    # The check's queries are sharp, so one wrong page of many may carry no weight.
    table[0, 1::2] = table[1, 0]
    with pytest.raises(AssertionError):
        check_decode(workload, inputs, table, call)


@needs_cpu_backend
def test_decode_family_runs_and_redraws(short_turns, tmp_path, capsys):
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    arguments = ["--rows", "cpu-*", "--family", "decode", "--rounds", "1"]
    assert main(["bench", *arguments, "--json", str(saved)]) == 0
    results, ours = load(saved), {"attentile", "attentile-invariant"}
    assert {result.id: set(result.us) for result in results} == {
        "cpu-decode-1x16": {*ours, "sdpa-unpaged"},
        "cpu-decode-1x16/host": {"attentile", "attentile-preallocated"},
        "cpu-decode-4x1k": {*ours, "sdpa-unpaged"},
        "cpu-decode-skewed": ours,
        "cpu-decode-draft4": {*ours, "sdpa-unpaged"},
        "cpu-decode-fp8kv": ours,
        "cpu-mla-decode": ours,
    }
    bare = [row.id for row in results if not (row.read_gb_per_s and row.product_tflop_per_s)]
    assert bare == ["cpu-decode-1x16/host"]

    capsys.readouterr()
    assert main(["bench", "--from-json", str(saved), "--plot", str(chart)]) == 0
    assert f"cpu-decode-1x16 {results[1].us['attentile']:.1f}" in " ".join(
        capsys.readouterr().out.split()
    )
    assert "cpu-mla-decode" in chart.read_text()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("row", ["decode-1x1k", "decode-1x1k/host", "mla-decode-1x32k"])
def test_gpu_decode_rows_run(row):
    (workload,) = select_rows([row])
    assert len(make_input_sets(workload)) * workload.input_bytes > 200e6
    result = run_workload(workload, {"cudnn-unpaged": DECODE_PEERS["cudnn-unpaged"]}, rounds=1)
    assert result.failures == {}
    assert len(result.us) == (3 if row == "decode-1x1k" else 2)


def test_recorded_times_stand_in_only_for_absent_peers_on_their_card():
    us = {"attentile": 150, "cudnn-unpaged": 900}
    result = result_of("decode-draft4-32x4k", us)
    assert (result.recorded_us, result.best_peer_us, result.target) == ({"fa3": 164.7}, 164.7, 1)
    assert result_of("decode-draft4-32x4k", us | {"fa3": 170}).best_peer_us == 170
    result = result_of("decode-draft4-32x4k", us, "NVIDIA H100 80GB HBM3")
    assert (result.recorded_us, result.best_peer_us, result.target) == ({}, 900, None)

    rows = [row for row in all_rows() if isinstance(row, DecodeWorkload) and row.device == "cuda"]
    without_target = [row.id for row in rows if not result_of(row.id, {}).target]
    assert without_target == ["decode-1x1k/host", "decode-1x8k/host"]


def test_decode_table_sets_rows_against_targets_and_ceilings(tmp_path, capsys):
    results = [
        result_of("decode-1x8k", {"attentile": 20, "attentile-invariant": 22}),
        result_of("decode-64x4k", {"attentile": 265, "cudnn-unpaged": 240}),
        result_of("mla-decode-h128", {"attentile": 250, "attentile-invariant": 200}),
    ]
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    save(results, saved)
    assert main(["bench", "--from-json", str(saved), "--plot", str(chart)]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert "decode-1x8k 20.0 22.0 (1.10) 15.5* 18.7* – 0.78× 0.97 missed 1679 (39%)" in table
    assert "decode-64x4k 265.0 – 240.0 318.8* – 0.91× 0.95 met 4056 (94%)" in table
    assert "250.0 200.0 (0.80) – – 270.2* 1.08× 0.95 met 2559 (60%) 584 (87%)" in table
    assert "recorded earlier" in chart.read_text()


OUR_FP8_NAMES = {"attentile", "attentile-16bit", "attentile-prequantised"}


@pytest.mark.parametrize("name", ["full", "causal"])
def test_fp8_check_passes_8_bit_rounding_and_no_fault(name):
    workload = small(name, fp8=True, lengths=(400,))
    (inputs,) = make_input_sets(workload)
    sdpa = contenders.PEERS["sdpa"](workload)
    rounded = [x.to(torch.float8_e4m3fn).bfloat16() for x in inputs]
    out = sdpa(*rounded)
    check_fp8_output(workload, inputs, out)
    with pytest.raises(AssertionError):
        check_output(workload, inputs, out)

    lost_values = rounded[2].index_fill(1, torch.arange(100, 116), 0)
    for wrong in (1.1 * out, sdpa(*rounded[:2], lost_values)):
        with pytest.raises(AssertionError, match="relative L2 error"):
            check_fp8_output(workload, inputs, wrong)
    out[0, 100, 0, 0] = torch.nan
    with pytest.raises(AssertionError, match="NaN"):
        check_fp8_output(workload, inputs, out)


def test_the_fp8_ceiling_multiplies_in_fp8():
    left, right = torch.randn(2, 64, 64, device=selected_device())
    product = ceilings._fp8_product(left, right)()
    left, right = (x.to(torch.float8_e4m3fn).float() for x in (left, right))
    torch.testing.assert_close(product.float(), left @ right.T, rtol=2**-7, atol=2**-5)


def test_prequantised_inputs_fill_as_much_memory():
    workload = small("full", fp8=True)
    storages = {x.data_ptr(): x.nbytes for s in prequantised(make_input_sets(workload)) for x in s}
    assert sum(storages.values()) == workload.input_bytes


@needs_cpu_backend
def test_fp8_family_runs_and_redraws(short_turns, tmp_path, capsys):
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    arguments = ["--rows", "cpu-*", "--family", "fp8", "--rounds", "1"]
    assert main(["bench", *arguments, "--json", str(saved)]) == 0
    results = load(saved)
    assert [result.id for result in results] == ["cpu-fp8-full-d64", "cpu-fp8-prefill-512"]
    for result in results:
        assert (set(result.us), result.failures) == ({*OUR_FP8_NAMES, "sdpa"}, {})
        assert result.best_peer_us == result.us["sdpa"]
        assert result.kernel and result.product_tflop_per_s

    capsys.readouterr()
    assert main(["bench", "--from-json", str(saved), "--plot", str(chart)]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert f"attentile-16bit {results[1].us['attentile-16bit']:.1f}" in table
    assert "attentile-prequantised: " in chart.read_text()


@needs_cpu_backend
def test_fp8_peers_get_their_layout_mask_and_scales(short_turns, monkeypatch):
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False):
        assert tensor_layout == "NHD"
        return attentile.fp8_attention(q, k, v, causal=is_causal)

    def flash_attn_func(q, k, v, causal, window_size, q_descale, k_descale, v_descale):
        assert (q.dtype, q_descale.shape) == (torch.float8_e4m3fn, (2, 2))
        scales = {"q_scale": q_descale, "k_scale": k_descale, "v_scale": v_descale}
        return attentile.attention(q, k, v, causal=causal, window=window_size, **scales)

    package = SimpleNamespace(sageattn=sageattn, flash_attn_func=flash_attn_func)
    monkeypatch.setattr(fp8_contenders, "gpu_package", lambda device, name: package)
    result = run_workload(small("causal", fp8=True), FP8_PEERS, rounds=1)
    assert result.failures == {}
    assert set(result.us) == {*OUR_FP8_NAMES, "sdpa", "sage2", "fa3-fp8-prequantised"}


@needs_cpu_backend
def test_a_wrong_8_bit_contender_fails_alone(short_turns, monkeypatch):
    monkeypatch.setattr(attentile, "fp8_attention", lambda q, k, v, **_: torch.zeros_like(q))
    result = run_workload(small("full", fp8=True), FP8_PEERS, rounds=1)
    assert result.failures == {"attentile": "AssertionError: the relative L2 error 1 exceeds 0.08"}
    assert set(result.us) == {"attentile-16bit", "attentile-prequantised", "sdpa"}


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_gpu_fp8_rows_run(short_turns):
    (workload,) = select_rows(["fp8-image-4k"])
    result = run_workload(workload, {"cudnn-bf16": FP8_PEERS["cudnn-bf16"]}, rounds=1)
    assert (set(result.us), result.failures) == ({*OUR_FP8_NAMES, "cudnn-bf16"}, {})


def test_fp8_targets_need_the_peers_that_they_are_over():
    results = [result_of(row.id, {}) for row in select_rows(["fp8-*"])]
    assert [result.best_peer_us for result in results] == [8688.7, 423, 9404.1, 3179.6]
    assert {(result.target, result.prequantised_target) for result in results} == {(1.15, 0.95)}
    for peer, targets in {
        "cudnn-bf16": (None, None),
        "sage2": (1.15, None),
        "fa3-fp8-prequantised": (None, 0.95),
    }.items():
        result = result_of("fp8-video-32k", {"attentile": 1, peer: 2}, "NVIDIA H100 80GB HBM3")
        assert (result.target, result.prequantised_target) == targets


def test_fp8_table_sets_prequantised_inputs_against_each_other(tmp_path, capsys):
    us = {"attentile": 350, "attentile-16bit": 400, "attentile-prequantised": 340}
    saved = tmp_path / "run.json"
    later_us = {"attentile": 3000, "attentile-prequantised": 2500, "fa3-fp8-prequantised": 2400}
    save([result_of("fp8-image-4k", us), result_of("fp8-prefill-16k", later_us)], saved)
    assert main(["bench", "--from-json", str(saved)]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert "attentile 350.0 745 (61%) 1.21× 1.15 met attentile-16bit 400.0 652 (53%) 1.06×" in table
    assert "340.0 767 (62%) 0.92× 0.95 missed fa3-fp8-prequantised 313.3*" in table
    assert "attentile 3000.0 733 (60%) 1.06× 1.15 missed" in table
    assert "2500.0 880 (72%) 0.96× 0.95 met fa3-fp8-prequantised 2400.0" in table
    assert "product 1228 TFLOP/s" in table


@pytest.mark.skipif(selected_backend().startswith("emulated"), reason="times many calls")
def test_every_fp8_variant_is_checked_and_timed(short_turns, monkeypatch):
    fp8_attention = attentile.fp8_attention

    def wrong_repair(*inputs, **options):
        return fp8_attention(*inputs, **options) * (2 if "repair_tau" in options else 1)

    monkeypatch.setattr(attentile, "fp8_attention", wrong_repair)
    measurements = Measurements()
    measurements.add_times(select_rows(["fp8-image-4k"])[0] if ON_GPU else small("full", fp8=True))
    *right, wrong = measurements.figures.values()
    assert [(len(f.us), f.failures) for f in right] == [(1, {})] * (len(VARIANTS) - 1)
    assert wrong.us == {}
    assert "relative L2 error" in next(iter(wrong.failures))


def test_files_without_the_later_fields_load(tmp_path):
    saved = tmp_path / "run.json"
    saved.write_text('[{"id": "gpt2-1k/backward", "us": {"attentile": 400, "fa3": 500}}]')
    (result,) = load(saved)
    assert (result.family, result.speedup("attentile")) == ("backward", 1.25)


def test_our_drop_ins_are_not_peers(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_attn_3.flash_attn_interface)
    assert contenders.real_package("flash_attn_interface") is None
    assert contenders.real_package("json") is json


@needs_cpu_backend
def test_a_failing_row_does_not_end_the_run(monkeypatch, tmp_path):
    def make_or_fail(workload):
        if workload.id == "cpu-prefill-256":
            raise torch.OutOfMemoryError("no room")
        return make_input_sets(workload)

    monkeypatch.setattr(runner, "make_input_sets", make_or_fail)
    saved, rows = tmp_path / "run.json", "cpu-prefill-256,cpu-decode-1x16/host"
    assert main(["bench", "--rows", rows, "--rounds", "1", "--json", str(saved)]) == 1
    failed, timed = load(saved)
    assert "no room" in failed.failures["attentile"]
    assert "attentile" in timed.us


@pytest.mark.parametrize(
    "arguments",
    [
        ["--rows", "no-such-row"],
        ["--peers", "no-such-peer"],
        ["--family", "no-such-family"],
        ["--rounds", "0"],
        ["--json", "no-such-folder/run.json"],
        ["--plot", "run.txt"],
        ["--markdown", "no-such-folder/run.md"],
        ["--from-json", "no-such-file.json"],
        ["--from-json", __file__],
    ],
)
def test_bad_argument_is_named_before_anything_runs(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert arguments[1] in capsys.readouterr().err
