"""``forkq init --ci``: a GitHub workflow for a queue, and a ``.dockerignore``."""

from importlib.resources import files
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.queue import Queue, with_lines

_NOT_FOR_IMAGES = (".git", ".forkq", ".venv*", "checkouts", "dist", "resolutions", "**/__pycache__")


def write_ci(queue: Queue) -> list[Path]:
    workflow, ignored = queue.root / ".github/workflows/forkq.yml", queue.root / ".dockerignore"
    text = files("forkq.outputs").joinpath("workflow.yml").read_bytes()
    if workflow.exists() and workflow.read_bytes() != text:
        raise ForkqError(f"{workflow} exists and would be overwritten", "Move it away, and merge the two by hand.")
    queue.commit({workflow: text, ignored: with_lines(ignored, _NOT_FOR_IMAGES)})
    return [workflow, ignored]
