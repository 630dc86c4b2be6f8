"""The ``forkq`` command. Commands import what they need when they run, so that ``--help`` is quick."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from forkq import __version__
from forkq.base import limits
from forkq.commands import COMMANDS
from forkq.commands.common import Session


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use


@click.group(
    cls=_Group,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="""\b
Example:
  forkq wheels vllm/0.35.0

Exit status: 0 fine, 1 a check failed or input was refused, 2 usage, 3 conflicts need a person.""",
)
@click.option(
    "-C",
    "folder",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The queue. By default the nearest one above the working folder, else the one shipped with forkq.",
)
@click.version_option(__version__, message="forkq %(version)s")
@click.pass_context
def forkq(context: click.Context, folder: Path | None) -> None:
    """Keep a fork of vLLM or SGLang as a queue of patches, and build it into wheels in seconds."""
    context.obj = Session(folder)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.disable()  # syntax trees are many small objects: collecting them slows parsing down
    sys.setrecursionlimit(limits.RECURSION)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        forkq.main(arguments, prog_name="forkq")
    except SystemExit as end:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(int(end.code or 0))  # skips freeing every syntax tree, which is slow
