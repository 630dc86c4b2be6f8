"""Proposals for what most often breaks a clean merge: an import whose name moved, or that upstream dropped."""

import ast
from collections.abc import Iterator, Sequence

from forkq.base.text import encode
from forkq.base.tree import File
from forkq.check.postcondition.names import defines
from forkq.check.soundness import Finding
from forkq.check.soundness.modules import Modules
from forkq.merge.files import Carried
from forkq.merge.imports import Imported, edit_imports, imports_of, rewrite, statement
from forkq.merge.outline import Item, Source, Splice
from forkq.merge.release import Release


class Mender:
    """*modules* are those of the new release, with every patch on it."""

    def __init__(self, modules: Modules, release: Release) -> None:
        self.modules, self.release = modules, release

    def mend(self, carried: Carried, file: File, findings: Sequence[Finding]) -> File | None:
        """*file*, which is a version of *carried*, with other imports, if that may help."""
        dead = {(finding.depends_on, finding.subject) for finding in findings if finding.kind == "import"}
        undefined = {finding.subject for finding in findings if finding.kind == "name"}
        if not (source := Source.read(carried.path, file)):
            return None
        text = source.spliced(self._redirected(source, dead))
        old = Source.read(carried.edit.path, carried.edit.after) if carried.edit.after and undefined else None
        if old and (redirected := Source.read(source.path, File(encode(text)))):
            restored, like = list(self._restored(source, old, undefined)), list(imports_of(old.root.children))
            text = redirected.spliced(edit_imports(redirected.root, None, restored, [], like))
        return File(encode(text), file.mode) if text != source.text else None

    def _redirected(self, source: Source, dead: set[tuple[str | None, str]]) -> Iterator[Splice]:
        statements: dict[Item, list[Imported]] = {}
        for run in source.root.walk() if dead else ():
            for name, item in imports_of([run]).items():
                statements.setdefault(item, []).append(name)
        for item, names in statements.items():
            module = self.modules.absolute(source.path, item.node) if isinstance(item.node, ast.ImportFrom) else ""
            moved = {name: home for name in names if (module, name.name) in dead and (home := self._home(name, module))}
            homes = (
                [home for home in moved.values() if home.module == m] for m in {h.module: 0 for h in moved.values()}
            )
            text = rewrite(item, [name for name in names if name not in moved])
            text += "".join(statement(group, item.indent) for group in homes)
            yield from [source.replace_lines(item.first, item.end, text)] if moved else ()

    def _restored(self, source: Source, old: Source, undefined: set[str]) -> Iterator[Imported]:
        for name, item in imports_of(old.root.children).items():
            if name.binds.partition(".")[0] not in undefined:
                continue
            module = self.modules.absolute(old.path, item.node) if isinstance(item.node, ast.ImportFrom) else name.name
            if not self.modules.owns(module) or (
                self.modules.exists(module) and (not name.module or self.modules.provides(module, name.name))
            ):
                yield name.moved(old.path, source.path)
            elif name.module and (moved := self._home(name, module)):
                yield moved

    def _home(self, name: Imported, old_module: str) -> Imported | None:
        """*name* from the one module that newly has it. One that had it before is a namesake, or was its source."""
        stem, old = self.modules.prefix + old_module.replace(".", "/"), self.release.old
        was_defined = any(defines(old, stem + end, name.name) for end in (".py", "/__init__.py"))
        was_module = any(f"{stem}/{name.name}{end}" in old for end in (".py", "/__init__.py"))
        homes = []
        for home in self.modules.homes(name.name):
            path = self.modules.source(home) or ""
            if not defines(self.modules.tree, path, name.name):
                homes += [home.rpartition(".")[0]] * (was_module and path not in old)
            elif not (was_module or (was_defined and defines(old, path, name.name))):
                homes.append(home)
        return name._replace(module=homes[0]) if len(homes) == 1 else None
