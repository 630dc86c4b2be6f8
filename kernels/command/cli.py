"""The command line. It exits with 1 if something failed, and with 2 for wrong usage."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from .. import tuning
from ..device import INTERPRETED
from . import catalog
from .bench import bench
from .check import check
from .machine import CommandError, Machine
from .tune import tune

SUMMARIES = {
    "check": "Compare each family of kernels, and each tuned layer, with its reference. Exits 1 unless all pass.",
    "bench": "Time layers beside cuBLAS and the read floor, and print a Markdown table.",
    "tune": "Search for faster launch configurations, check their results, and write a table for this GPU.",
}


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= catalog.LARGEST):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number up to {catalog.LARGEST}")
    return int(text)


def _rows(text: str) -> list[int]:
    return sorted(set(map(_positive, text.split(","))))


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=tuning.COMMAND, description="Check, time and tune forkq's kernels on this GPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    forms = "\n".join(f"  {kind.syntax}" for kind in catalog.KINDS.values())
    for name, summary in SUMMARIES.items():
        epilog = f"A layer is named by its shape:\n{forms}\n\nExample:\n  {tuning.COMMAND} {name} {catalog.TIMED[0]}"
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        command.add_argument("layers", nargs="*", metavar="LAYER", help="take these instead of the usual")
        command.add_argument("--rows", type=_rows, metavar="N,N", help="batch sizes, such as 1,16")
        if name == "tune":
            command.add_argument("--seconds", type=_positive, default=540, help="the time budget (default: 540)")
            command.add_argument("--out", type=Path, metavar="DIR", help="write here, such as QUEUE/kernels/tuned")
        command.add_argument("--untuned", action="store_true", help="leave aside the tables that an engine would read")
    options = parser.parse_args(arguments)
    try:  # only now, or an unknown flag's value would be reported as a bad layer
        options.layers = [catalog.layer_named(name) for name in options.layers]
    except ValueError as error:
        commands.choices[options.command].error(f"argument LAYER: {error}")
    return options


def main(arguments: Sequence[str] | None = None, machine: Machine | None = None) -> int:
    options = _options(arguments)
    try:
        if machine is None:
            machine = Machine.here()
            if machine.device == "cpu" and options.command != "check":
                cause = "TRITON_INTERPRET is set" if INTERPRETED else f"torch {torch.__version__} finds none"
                raise CommandError(f"{options.command} needs a GPU, and {cause}. Only check works without one.")
        return int(not _run(options, machine))
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


@torch.no_grad()
def _run(options: argparse.Namespace, machine: Machine) -> bool:
    torch.manual_seed(0)  # so that a failure can be repeated
    tuned = [name for name, _ in machine.gpu.table.entries]
    if options.untuned:
        machine = replace(machine, gpu=machine.gpu._replace(table=tuning.Table()))
    usual = catalog.CHECKED if options.command == "check" else catalog.TIMED
    named = options.layers or [catalog.layer_named(name) for name in dict.fromkeys([*usual, *tuned])]
    layers = list({layer.name: layer for layer in named}.values())
    if options.command == "tune":
        return tune(machine, layers, options.rows, options.seconds, options.out or tuning.cache_folder())
    return (check if options.command == "check" else bench)(machine, layers, options.rows)
