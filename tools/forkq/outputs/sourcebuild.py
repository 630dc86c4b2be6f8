"""Building a patched source tree with upstream's own build back end."""

import os
import subprocess
import sys
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.tree import parents, write_file
from forkq.queue.apply import Stack


def build_from_source(stack: Stack, scratch: Path, *, isolated: bool) -> Path:
    """Build in *scratch* and give the wheel. The build's output goes to standard error."""
    pin = stack.upstream.pin
    source, out = scratch / "source", scratch / "out"
    for path, file in stack.tree.items():
        write_file(source / path, file)
    folders = [source / folder for folder in (*parents(pin.package_path), "")]
    project = next((f for f in folders if (f / "pyproject.toml").exists() or (f / "setup.py").exists()), None)
    if project is None:
        raise ForkqError(
            f"the source of {pin.name} has no pyproject.toml or setup.py", "Check the pin's source_prefix."
        )
    # There is no git history here to read the version from. setuptools-scm takes the variable if it knows the
    # project's name, and otherwise an sdist's PKG-INFO. Its unnamed variable would also reach build dependencies.
    if not (project / "PKG-INFO").exists():
        metadata = f"Metadata-Version: 2.1\nName: {pin.name.upstream}\nVersion: {pin.name.version}\n"
        (project / "PKG-INFO").write_text(metadata)
    scm_version = f"SETUPTOOLS_SCM_PRETEND_VERSION_FOR_{pin.name.upstream.upper().replace('-', '_')}"
    defaults = {scm_version: str(pin.name.version), "SOURCE_DATE_EPOCH": "315532800"}
    options = [] if isolated else ["--no-isolation", "--skip-dependency-check"]
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", str(out), *options, str(project)]
    status = subprocess.run(
        command, env=defaults | os.environ, cwd=scratch, stdin=subprocess.DEVNULL, stdout=2
    ).returncode
    wheels = list(out.glob("*.whl"))
    if status or len(wheels) != 1:
        raise ForkqError(
            f"upstream's build of {pin.name} failed; its output is above",
            f"`forkq checkout {pin.name}` gives the patched source to work on.",
        )
    return wheels[0]
