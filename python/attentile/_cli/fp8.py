"""Show the error of each option of fp8_attention, and on a GPU its time, as a Markdown table."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.console import Console

from attentile import _library
from attentile._bench.catalogue import select_rows
from attentile._bench.fp8_inputs import KINDS, load_layers, random_inputs
from attentile._bench.fp8_parts import TIMED_ROWS, Measurements
from attentile._bench.fp8_report import Report, as_json, as_markdown
from attentile._bench.runner import hardware_name
from attentile._bench.workloads import Workload
from attentile._cli.arguments import output_path, positive

_CPU_QUERIES = 1024


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--keys",
        type=positive,
        nargs="*",
        default=[4096, 65536],
        metavar="N",
        help="lengths of the random inputs (4096 65536); with no N, those are left out",
    )
    parser.add_argument(
        "--queries",
        type=positive,
        metavar="N",
        help=f"their queries (as many as keys; without a GPU at most {_CPU_QUERIES})",
    )
    parser.add_argument(
        "--qkv",
        type=Path,
        metavar="FILE",
        help="your own data: a torch.save of one [q, k, v] a layer, each [batch, tokens, heads, "
        "head size] in BF16 or FP16",
    )
    parser.add_argument(
        "--no-causal", dest="causal", action="store_false", help="those layers have no mask"
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="save the figures")


def run(arguments: Namespace, console: Console) -> int:
    try:
        layers = load_layers(arguments.qkv, causal=arguments.causal) if arguments.qkv else []
    except (OSError, ValueError) as error:
        arguments.usage_error(str(error))
    if not layers and not arguments.causal:
        arguments.usage_error("--no-causal describes the file of --qkv, which is missing")
    if not layers and not arguments.keys:
        arguments.usage_error("--keys got no length; it takes one or more, unless there is --qkv")

    device = _library.selected_device().type
    on_gpu = device == "cuda"
    queries = {
        keys: arguments.queries or (keys if on_gpu else min(keys, _CPU_QUERIES))
        for keys in arguments.keys
    }
    timed = [row for row in select_rows(TIMED_ROWS) if on_gpu and isinstance(row, Workload)]
    timed.sort(key=lambda row: row.head_dim)
    measurements = Measurements()
    report = Report(
        backend=_library.selected_backend(),
        hardware=hardware_name(device),
        queries=queries,
        layers=len(layers),
        causal_layers=arguments.causal,
        timed_rows={row.head_dim: row.id for row in timed},
        variants=measurements.figures,
    )

    # The standard output holds the Markdown alone, so that it can be sent to a file.
    with Console(stderr=True).status("") as status:
        for keys, count in queries.items():
            for kind in KINDS:
                status.update(f"{kind}, {keys} keys")
                measurements.add_random(kind, random_inputs(kind, count, keys))
        for index, layer in enumerate(layers):
            status.update(f"layer {index} of {len(layers)}")
            measurements.add_layer(index, layer, causal=arguments.causal)
        for row in timed:
            status.update(f"timing {row.id}")
            measurements.add_times(row)

    sys.stdout.write(as_markdown(report))
    if arguments.json:
        arguments.json.write_text(as_json(report))
    return int(any(figures.failures for figures in report.variants.values()))
