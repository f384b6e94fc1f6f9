"""The command line. Each command is a module whose `run` returns the exit status."""

import argparse
from collections.abc import Sequence

from rich.console import Console

from attentile._cli import bench, check, fp8, info, sweep


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m attentile")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"info": info, "check": check, "bench": bench, "sweep": sweep, "fp8": fp8}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, usage_error=command.error)
    bench.add_arguments(commands.choices["bench"])
    sweep.add_arguments(commands.choices["sweep"])
    fp8.add_arguments(commands.choices["fp8"])

    arguments = parser.parse_args(argv)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120  # Rich would squeeze the tables of a log into 80 columns.
    status: int = arguments.run(arguments, console)
    return status
