"""Ring and Ulysses attention. The checks that need several ranks are in parallel_ranks.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import attentile
from attentile import parallel
from attentile._reference import assert_accurate, assert_gradients_accurate
from gradients import random_d_out
from harness import ON_GPU, batched, cpu_only, randn

HERE = Path(__file__).parent
PATHS = os.pathsep.join([str(Path(attentile.__file__).parents[1]), *sys.path])
ENVIRONMENT = os.environ | {"PYTHONPATH": PATHS, "GLOO_SOCKET_IFNAME": "lo"}


@cpu_only
def test_one_two_and_four_ranks_equal_one_process_and_fail_together(tmp_path):
    command = [sys.executable, HERE / "parallel_ranks.py", tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)], env=ENVIRONMENT) for rank in range(4)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(4):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert outcomes == [None] * 27, "\n".join(filter(None, outcomes))


@cpu_only
def test_the_example():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    example = HERE.parents[1] / "examples" / "context_parallel.py"
    run = subprocess.run(
        [*launcher, *rendezvous, "--local-addr", "127.0.0.1", example],
        env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True, text=True, timeout=300, check=True,
    )  # fmt: skip
    differences = [float(x) for x in re.findall(r"difference (\S+)", run.stdout)]
    assert len(differences) == 4
    assert max(differences) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("attend", [parallel.ring_attention, parallel.ulysses_attention])
def test_a_group_of_one_rank(attend, tmp_path, monkeypatch):
    q, k, v = batched(2, 100, 100, (4, 2))
    with pytest.raises(RuntimeError, match="init_process_group"):
        attend(q, k, v)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        inputs = {"q": q, "k": k, "v": v, "sinks": randn(4)}
        leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
        out, d_out = attend(**leaves, causal=True), random_d_out(q, v)
        gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    finally:
        dist.destroy_process_group()
    assert_accurate(out.detach(), **inputs, causal=True)
    named = dict(zip(leaves, gradients, strict=True))
    assert_gradients_accurate(named, d_out, **inputs, causal=True)


def test_zigzag_gives_each_rank_as_much_causal_work():
    assert parallel.zigzag_indices([8, 4], 1, 2).tolist() == [2, 3, 4, 5, 9, 10]
    shares = [parallel.zigzag_indices(48, rank, 4) for rank in range(4)]
    assert torch.cat(shares).sort().values.tolist() == list(range(48))
    assert len({int(share.sum()) for share in shares}) == 1
    with pytest.raises(ValueError, match="multiple of 8"):
        parallel.zigzag_indices([16, 12], 0, 4)
    with pytest.raises(ValueError, match="rank is 4"):
        parallel.zigzag_indices(16, 4, 4)
