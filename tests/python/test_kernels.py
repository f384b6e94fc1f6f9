"""Every row of the table of Hopper kernels, whether or not the planner would choose it."""

import re
from pathlib import Path

import pytest
import torch

import attentile
from harness import ON_EMULATOR, ON_GPU, batched, check, coin, hopper_kernels_only, packed, randn

TABLE = Path(__file__).parents[2] / "src/hopper/kernels.cmake"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def kernels():
    for row in re.findall(r"^forward_kernel\((.*)\)", TABLE.read_text(), re.MULTILINE):
        head, value, rows, keys, q_stages, kv_stages, source, scores, *emulated = row.split()
        for dtype in emulated if ON_EMULATOR else DTYPES:
            name = (
                f"{dtype}_d{head}v{value}_{rows}x{keys}_q{q_stages}kv{kv_stages}_{source}_{scores}"
            )
            marks = [pytest.mark.memcheck] if dtype == "bf16" else []
            yield pytest.param(name, DTYPES[dtype], (int(head), int(value)), id=name, marks=marks)


@hopper_kernels_only
@pytest.mark.parametrize(("name", "dtype", "sizes"), list(kernels()))
def test_kernel(name, dtype, sizes, monkeypatch):
    monkeypatch.setenv("ATTENTILE_HOPPER_KERNEL", name)
    shape = {"dtype": dtype, "sizes": sizes}
    batch = 40 if ON_GPU else 1  # several tiles for each multiprocessor

    q, k, v = batched(batch, 197, 197, heads=(4, 4), **shape)
    assert name in attentile.explain(q, k, v)
    check(q, k, v)
    q, k, v = batched(batch, 130, 1100, heads=(3, 1), **shape)
    k *= torch.linspace(0.5, 4, 1100, device=k.device)[:, None, None]  # keeps raising the maxima
    check(q, k, v, causal=True)
    if name.endswith("general"):
        check(q, k, v, mask=coin(3, 130, 1100), key_mask=coin(batch, 1100), window=(300, 5))
    q, k, v, layout = packed([300, 1, 0, 45] * batch, [300, 210, 9, 0] * batch, **shape)
    check(q, k, v, causal=True, window=(127, 0), sinks=randn(2), **layout)
