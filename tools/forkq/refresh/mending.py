"""Proposals for what most often breaks a clean merge: an import whose name moved, or that upstream dropped."""

import ast
from collections.abc import Iterator, Sequence

from forkq.base.text import encode
from forkq.base.tree import File
from forkq.check.soundness import Finding
from forkq.check.soundness.modules import Modules
from forkq.merge.import_lines import Imported, edit_imports, imports_of, relative_to, rewrite_import
from forkq.merge.outline import Source, Splice
from forkq.merge.release import Release


class Mender:
    """*modules* are those of the new release, with every patch on it."""

    def __init__(self, modules: Modules, release: Release) -> None:
        self.modules, self.release = modules, release

    def mend(self, source: Source, old: Source | None, findings: Sequence[Finding]) -> File | None:
        """*source* with other imports, if that helps. *old* is the patched file of the old release."""
        dead = {(finding.depends_on, finding.subject) for finding in findings if finding.kind == "import"}
        undefined = {finding.subject for finding in findings if finding.kind == "name"}
        text = source.spliced(list(self._redirected(source, dead)))
        if old and undefined and text and (redirected := Source.read(source.path, File(encode(text)))):
            restored, like = list(self._restored(source, old, undefined)), list(imports_of(old.root.children))
            text = redirected.spliced(edit_imports(redirected.root, restored, [], like))
        return File(encode(text), source.file.mode) if text and text != source.text else None

    def _redirected(self, source: Source, dead: set[tuple[str | None, str]]) -> Iterator[Splice]:
        for item in source.root.walk():
            if isinstance(item.node, ast.ImportFrom):
                module, names = self.modules.absolute(source.path, item.node), list(imports_of([item]))
                now = [(self._at_home(name) or name) if (module, name.name) in dead else name for name in names]
                if now != names:
                    yield rewrite_import(item, now)

    def _restored(self, source: Source, old: Source, undefined: set[str]) -> Iterator[Imported]:
        for name, item in imports_of(old.root.children).items():
            if name.binds.partition(".")[0] not in undefined:
                continue
            module = self.modules.absolute(old.path, item.node) if isinstance(item.node, ast.ImportFrom) else name.name
            if not self.modules.owns(module) or (
                self.modules.exists(module) and (not name.module or self.modules.provides(module, name.name))
            ):
                yield relative_to(name, old.path, source.path)
            elif name.module and (moved := self._at_home(name)):
                yield moved

    def _at_home(self, name: Imported) -> Imported | None:
        """*name* from the one module that has it; of several, the one that did not before."""
        homes = self.modules.homes(name.name)
        if len(homes) > 1:
            newly = {self.modules.name_of(path) for path in self.release.newly_defining(name.name, "")}
            homes = [home for home in homes if home in newly]
        if len(homes) != 1:
            return None
        is_module = not self.modules.provides(homes[0], name.name)
        return name._replace(module=homes[0].rpartition(".")[0] if is_module else homes[0])
