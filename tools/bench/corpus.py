"""A manifest of public patch queues, read from clones and imported onto their pinned releases."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forkq.base.errors import ForkqError
from forkq.base.git import Repository
from forkq.importer.diffs import read_diffs
from forkq.importer.scripts import ScriptOptions, run_script
from forkq.importer.transport import to_text
from forkq.patch import write_patch
from forkq.queue.apply import Stack, Step
from forkq.queue.pinning import Origin, make_pin
from forkq.upstream import Upstream
from forkq.upstream.fetch import open_upstream
from forkq.upstream.index import Index
from forkq.upstream.pin import SeriesName

MANIFEST = Path(__file__).with_name("data") / "public-queues.jsonl"
Entry = dict[str, Any]


@dataclass(frozen=True)
class Corpus:
    manifest: Path
    clones: Path
    _releases: dict[tuple[str, str], Upstream] = field(default_factory=dict)
    _origins: dict[str, Origin] = field(default_factory=dict)

    def release(self, engine: str, version: str) -> Upstream:
        """The last few stay in memory."""
        if not (upstream := self._releases.pop((engine, version), None)):
            pin = make_pin(SeriesName.parse(f"{engine}/{version}"), self._origin(engine), Path.cwd())
            upstream = open_upstream(pin, Path.cwd())
        self._releases[engine, version] = upstream
        if len(self._releases) > 4:
            del self._releases[next(iter(self._releases))]
        return upstream

    def _origin(self, engine: str) -> Origin:
        """Sdists if every release in the manifest has one, since queues patch build files too."""
        if engine not in self._origins:
            entries = [entry for entry in self.entries() if entry["engine"] == engine]
            needed = {e["base"] for e in entries} | {
                t["version"] for e in entries for t in e.get("targets", {}).values()
            }
            with_sdist = {str(version) for version, link in Index().links(engine) if not link.is_wheel}
            self._origins[engine] = Origin(sdist=needed <= with_sdist)
        return self._origins[engine]

    def entries(self) -> Iterator[Entry]:
        for number, line in enumerate(self.manifest.read_text().splitlines(), 1):
            try:
                yield from [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise ForkqError(f"{self.manifest}:{number} is not JSON: {error}", "Write one object a line.") from None

    def read(self, repo: str, reference: str) -> bytes:
        """The file ``commit:path`` of the clone of *repo*, which is ``owner/name``."""
        owner, _, name = repo.partition("/")
        folders = (self.clones / path for path in (repo, f"{owner}+{name}", f"{owner}__{name}", name))
        if not (folder := next((f for f in folders if f.is_dir()), None)):
            raise ForkqError(f"there is no clone of {repo}", f"Clone it to {self.clones / repo}.")
        return next(Repository(folder / "repo" if (folder / "repo/HEAD").exists() else folder).blobs([reference]))

    def load(self, entry: Entry, version: str, reference: str) -> tuple[Stack, list[Step]]:
        """The entry's earlier patches and then the file *reference*, on release *version*; and that file's steps."""
        stack = Stack(self.release(entry["engine"], version))
        commit = reference.partition(":")[0]
        for earlier in entry.get("after", ()):
            self._push(stack, entry, f"{commit}:{earlier}")
        first = len(stack.steps)
        self._push(stack, entry, reference)
        return stack.require(reference), stack.steps[first:]

    def _push(self, stack: Stack, entry: Entry, reference: str) -> None:
        name = reference.rpartition("/")[2]
        text = to_text(name, self.read(entry["repo"], reference), [])
        if entry["kind"] == "script":
            drafts = iter([run_script(name, text, [], stack, ScriptOptions())])
        else:
            drafts = read_diffs(name, text, [], stack, drop_native=True)
        for draft in drafts:
            stack.push_text(f"{len(stack.steps)}-{name}", write_patch(str(draft.header), draft.edits))
