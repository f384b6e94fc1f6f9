"""Benchmark results with made-up times."""

from attentile._bench.catalogue import select_rows
from attentile._bench.results import Result
from attentile._bench.targets import add_target
from attentile._bench.workloads import OPERATOR_FAMILIES
from attentile._cli.bench import _ceiling_kind


def result_of(name, us, hardware="NVIDIA H200", **fields):
    (row,) = select_rows([name])
    _, fp8_product = _ceiling_kind(row)
    result = Result(
        name,
        us,
        hardware,
        flops=row.flops,
        bytes=row.traffic_bytes,
        decode=row.family == "decode",
        fp8=row.family == "fp8",
        operator_family=row.family if row.family in OPERATOR_FAMILIES else "",
        read_gb_per_s=4300,
        product_tflop_per_s=1228 if fp8_product else 670,
        **fields,
    )
    add_target(result)
    return result
