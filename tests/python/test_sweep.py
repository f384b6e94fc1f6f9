"""`python -m attentile sweep`."""

import json

import pytest

import attentile
from attentile._bench import sweep
from attentile._bench.results import Result, save
from attentile._cli import main
from harness import cpu_only, not_emulated


@pytest.fixture
def few_points(monkeypatch, short_turns):
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(sweep._LENGTHS, device, (33, 100))
        monkeypatch.setitem(sweep._AXES, device, {"batch": (2,), "group": (7,), "page": (48,)})


@pytest.fixture
def saved(tmp_path):
    times = {
        "forward-batch:1:7": {"attentile": 10, "cudnn": 9},
        "forward-batch:4:7": {"attentile": 10, "cudnn": 25},
        "forward-batch:1:100": {"attentile": 10},
        "decode-page:8:7": {"attentile": 10, "cudnn-unpaged": 9.5},
    }
    save([Result(name, us, hardware="A card") for name, us in times.items()], tmp_path / "in.json")
    return str(tmp_path / "in.json")


@not_emulated
def test_every_grid_is_timed_beside_one_peer(few_points, tmp_path, capsys):
    assert main(["sweep", "--json", str(tmp_path / "run.json")]) == 0
    assert "Compared 14 of 14 points" in capsys.readouterr().out
    rows = json.loads((tmp_path / "run.json").read_text())
    assert {row["id"].partition(":")[0] for row in rows} == set(sweep.GRIDS)
    assert all(len(row["us"]) == 2 and "attentile" in row["us"] for row in rows)


@cpu_only
def test_a_wrong_result_is_not_timed(few_points, monkeypatch, capsys):
    attention = attentile.attention
    monkeypatch.setattr(attentile, "attention", lambda *qkv, **rest: 1.1 * attention(*qkv, **rest))
    assert main(["sweep", "--grids", "forward-group"]) == 1
    output = capsys.readouterr().out
    assert "forward-group:7:33: attentile failed" in output and "Compared 0 of 2" in output


@cpu_only
def test_saved_points_are_shown_and_drawn(saved, tmp_path, capsys):
    assert main(["sweep", "--from-json", saved, "--plot", str(tmp_path / "map.svg")]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["1", "0.90", "–"] in lines and ["4", "2.50"] in lines and ["8", "0.95"] in lines
    assert " ".join(lines[-1]) == "Compared 3 of 4 points; 1 under 0.95×."
    assert "<!-- 2.50 -->" in (tmp_path / "map.svg").read_text()


@cpu_only
def test_saved_points_are_selected_by_grid(saved, capsys):
    assert main(["sweep", "--from-json", saved, "--grids", "decode-page"]) == 0
    assert "Compared 1 of 1 points; 0 under" in capsys.readouterr().out
    assert main(["sweep", "--from-json", saved, "--grids", "decode-batch"]) == 1


@cpu_only
def test_a_benchmark_run_is_refused(tmp_path, capsys):
    save([Result("gpt2-1k", {"attentile": 1})], tmp_path / "run.json")
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", "--from-json", str(tmp_path / "run.json")])
    assert "'gpt2-1k' is not a point of a sweep" in capsys.readouterr().err


@pytest.mark.parametrize("name", sweep.GRIDS)
def test_gpu_grids_reach_from_one_token_to_128k(name):
    lengths = {point.lengths[0] for point in sweep.GRIDS[name].points("cuda")}
    assert min(lengths) == 1 and max(lengths) == 131072
