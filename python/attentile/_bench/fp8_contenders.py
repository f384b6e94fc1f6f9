"""The contenders of the fp8 rows. Their calls take BF16, or E4M3 if they are prequantised."""

from functools import partial

import torch
from torch import Tensor

import attentile
from attentile._bench.contenders import (
    OUR_CONTENDERS,
    PEERS,
    Call,
    Contender,
    attentile_options,
    flash_package_call,
    gpu_package,
)
from attentile._bench.inputs import FP8_SCALE
from attentile._bench.results import FA3_PREQUANTISED, OURS, OURS_PREQUANTISED, SIXTEEN_BIT_SUFFIX
from attentile._bench.workloads import Workload

SAGE = "sage2"
# The others compute in 16 bits, and are checked as strictly as on any row.
EIGHT_BIT_CONTENDERS = (OURS, OURS_PREQUANTISED, FA3_PREQUANTISED, SAGE)


def _ours(workload: Workload) -> Call:
    return partial(attentile.fp8_attention, **attentile_options(workload))


def _ours_prequantised(workload: Workload) -> Call:
    scale, options = _scale(workload), attentile_options(workload)
    return partial(attentile.attention, q_scale=scale, k_scale=scale, v_scale=scale, **options)


def _fa3_prequantised(workload: Workload) -> Call | None:
    if not (package := gpu_package(workload.device, "flash_attn_interface")):
        return None
    scale = _scale(workload)
    return flash_package_call(workload, package, q_descale=scale, k_descale=scale, v_descale=scale)


def _sage(workload: Workload) -> Call | None:
    if not (package := gpu_package(workload.device, "sageattention")):
        return None
    return partial(package.sageattn, tensor_layout="NHD", is_causal=workload.causal)


def _scale(workload: Workload) -> Tensor:
    return torch.full((len(workload.lengths), workload.kv_heads), FP8_SCALE, device=workload.device)


OUR_FP8_CONTENDERS: dict[str, Contender[Workload]] = {
    OURS: _ours,
    OURS + SIXTEEN_BIT_SUFFIX: OUR_CONTENDERS[OURS],
    OURS_PREQUANTISED: _ours_prequantised,
}
FP8_PEERS: dict[str, Contender[Workload]] = {
    "cudnn-bf16": PEERS["cudnn"],
    "fa3-bf16": PEERS["fa3"],
    FA3_PREQUANTISED: _fa3_prequantised,
    SAGE: _sage,
    "sdpa": PEERS["sdpa"],
}
