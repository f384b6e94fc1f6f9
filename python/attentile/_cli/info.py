"""Show the card, the back ends and the build."""

import platform
from argparse import Namespace

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

import attentile
from attentile import _library


def run(arguments: Namespace, console: Console) -> int:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    capability = torch.backends.cpu.get_cpu_capability()
    facts = {
        "attentile": attentile.__version__,
        "libraries": str(_library.directory()),
        "back ends built": ", ".join(_library.built_backends()),
        "GPUs built for": ", ".join(f"{x}.{y}" for x, y in _library.built_architectures())
        or "none",
        "back end selected": _library.selected_backend(),
        "kernel for a causal 4k call": _sample_kernel(),
        "GPU": "\n".join(map(_describe_gpu, range(torch.cuda.device_count()))) or "none",
        "CPU": f"{platform.machine()}, {capability}, threads: {torch.get_num_threads()}",
        "PyTorch": f"{torch.__version__}, {cuda}",
        "Python": platform.python_version(),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(name, Text(value))
    console.print(table)
    return 0


def _describe_gpu(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    return (
        f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, "
        f"{card.total_memory / 2**30:.0f} GiB"
    )


def _sample_kernel() -> str:
    # People run this command when something is wrong, so it reports a refusal and goes on.
    try:
        x = torch.empty(1, 4096, 8, 128, dtype=torch.bfloat16, device=_library.selected_device())
        return attentile.explain(x, x, x, causal=True)
    except (AssertionError, RuntimeError, ValueError) as error:
        return f"none: {error}"
