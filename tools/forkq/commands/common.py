"""What every command shares: the queue, ``--json``, and errors without tracebacks."""

import errno
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkq.base.errors import ForkqError, Problem, redact

if TYPE_CHECKING:
    from forkq.queue import Queue

REFUSED, CONFLICT = 1, 3
PATH = click.Path(path_type=Path)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SYSTEM_HINTS = {
    errno.ENOSPC: "Free some space and run the command again; nothing is lost.",
    errno.EDQUOT: "Free some space and run the command again; nothing is lost.",
    errno.EFBIG: "Raise the limit on file sizes and run the command again; nothing is lost.",
    errno.EACCES: "Run the command as a user who may use that path, or choose another.",
    errno.EPERM: "Run the command as a user who may use that path, or choose another.",
    errno.EROFS: "Make that file system writable, or choose another path.",
}


@dataclass
class Session:
    folder: Path | None
    as_json: bool = False

    @property
    def queue(self) -> "Queue":
        from forkq.queue import Queue

        return Queue.find(self.folder)

    def report(self, data: dict[str, Any], lines: Iterable[object]) -> None:
        """Print *data* under ``--json``, else *lines*."""
        if self.as_json:
            click.echo(json.dumps(data, indent=2, default=str))
        else:
            for line in lines:
                click.echo(printable(str(line)))


def command(name: str, example: str) -> Callable[[Callable[..., int | None]], click.Command]:
    """Make a command of a function that takes the session and returns an exit status."""

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def run(as_json: bool, **options: Any) -> None:
            session: Session = click.get_current_context().obj
            session.as_json = as_json
            try:
                sys.exit(function(session, **options) or 0)
            except BrokenPipeError:
                raise
            except OSError as error:
                _refuse(session, _explained(error))
            except ForkqError as error:
                _refuse(session, error)

        epilog = "\b\nExample:\n" + "\n".join(f"  {line}" for line in example.split("\n"))
        made = click.command(name, epilog=epilog, short_help=(function.__doc__ or "").split("\n")[0])(run)
        return click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(made)

    return decorate


def _explained(error: OSError) -> ForkqError:
    from forkq.base.transaction import COMMITTED, PREPARED, STAGED

    path = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | os.PathLike) else ""
    if path.endswith((PREPARED, COMMITTED, STAGED)):
        path = str(Path(path).parent)
    hint = _SYSTEM_HINTS.get(error.errno or 0, "Check the path, and run the command again.")
    return ForkqError(f"{path}{': ' if path else ''}{error.strerror or error}", hint)


def _refuse(session: Session, error: ForkqError) -> None:
    message, hint = redact(error.message), error.hint and redact(error.hint)
    if session.as_json:
        session.report({"error": message, "hint": hint, "problems": problems_json(error.problems)}, ())
    for line in filter(None, (*error.problems, f"error: {message}", hint)):
        notice(str(line))
    sys.exit(error.status)


def notice(line: str) -> None:
    click.echo(printable(line), err=True)


def printable(text: str) -> str:
    """*text* without the characters that would steer a terminal. Patches come from anyone."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def problems_json(problems: Iterable[Problem]) -> list[dict[str, Any]]:
    return [asdict(problem) for problem in problems]


def shown(path: Path) -> Path:
    """*path* as short as it can be typed from here."""
    path = path.absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
