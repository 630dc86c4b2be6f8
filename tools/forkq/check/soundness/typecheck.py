"""Attributes, methods, enum members and arguments that are not there, as the type checker finds them.

Engines are far from fully typed, so most of a type checker's errors in them are harmless. Only the rules whose
errors are exceptions at run time are used, and a finding is certain only if nothing in the tree can excuse it.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from forkq.base import syntax
from forkq.base.tree import Changes, Edit, Overlay
from forkq.check.soundness.classes import Classes
from forkq.check.soundness.finding import Finding, beyond
from forkq.check.soundness.modules import Modules
from forkq.check.soundness.references import tolerates
from forkq.check.soundness.ty_runner import Diagnostic, run_ty
from forkq.upstream import Upstream

_ATTRIBUTE_RULES = ("missing-attribute", "missing-union-attribute")
_CALL_RULES = {
    "unknown-argument": "it takes no argument {}",
    "missing-argument": "the argument {} is missing",
    "too-many-positional-arguments": "it takes fewer positional arguments",
    "parameter-already-assigned": "{} is given twice",
    "positional-only-parameter-as-kwarg": "it takes {} only by position",
}
# Rules that are never certain, each with the part of its message or notes that marks an exception at run time.
_OTHER_RULES = {
    "abstract-class-instantiation": r"Cannot instantiate",
    "incompatible-method-override": r"parameter `\w+` is missing|unexpected extra parameter `\w+`",
    "index-out-of-bounds": r"Index -?\d+ is out of bounds",
    "invalid-assignment": r"values to unpack|read-only property `\w+`",
    "invalid-await": r"is not awaitable",
    "invalid-dataclass-field-order": r"Required field `\w+`",
    "not-callable": r"(?<!`object`)(?<!`None`) is not callable",
    "unused-coroutine": r"is not awaited",
}
_MISSING = re.compile(r"(?:Object of type|Class) `(?P<types>.+)` has no attribute `(?P<name>\w+)`")
_MISSING_IN_UNION = re.compile(r"Attribute `(?P<name>\w+)` is not defined on (?P<types>.+) in union `(?P<union>.+)`")
_METHOD = re.compile(r"`(\w+)\.(\w+)`")
_UNINFORMATIVE = {"None", "Unknown", "Any", "object", "Module"}


def check_types(upstream: Upstream, changes: Changes, edits: Sequence[Edit]) -> Iterator[Finding]:
    """The findings in the files of *edits* that upstream's own files lack. *changes* are all that differs from it."""
    edits = [edit for edit in edits if edit.path.startswith(upstream.pin.package_path)]
    patched = _TypeCheck(upstream, changes, [edit.path for edit in edits])
    suspects = [edit for edit in edits if patched.findings_in(edit.path)]
    stock = _of_stock(upstream, *(edit.source for edit in suspects if edit.source in upstream.tree))
    for edit in suspects:
        new = beyond(stock.findings_in(edit.source), patched.findings_in(edit.path), edit)
        yield from filter(None, map(patched.assess, new))


@lru_cache(maxsize=2)
def _of_stock(upstream: Upstream, *paths: str) -> "_TypeCheck":
    return _TypeCheck(upstream, {}, paths)


class _TypeCheck:
    """One run of ty, as findings. A subject names no type, since types are renamed between releases."""

    def __init__(self, upstream: Upstream, changes: Changes, paths: Sequence[str]) -> None:
        self.modules = Modules(Overlay(upstream.tree, changes), upstream.pin.source_prefix, built=upstream.built)
        self._package = upstream.pin.package_path
        self._diagnostics: dict[Finding, Diagnostic] = {}
        for diagnostic in run_ty(upstream, changes, paths, [*_ATTRIBUTE_RULES, *_CALL_RULES, *_OTHER_RULES]):
            self._diagnostics |= dict.fromkeys(self._describe(diagnostic), diagnostic)

    @cached_property
    def classes(self) -> Classes:
        return Classes(self.modules, self._package)

    def findings_in(self, path: str) -> list[Finding]:
        """They are not certain until they are assessed, which reads the whole tree."""
        return [finding for finding in self._diagnostics if finding.path == path]

    def assess(self, finding: Finding) -> Finding | None:
        """*finding* with its certainty and the module that it depends on; None if it is most likely no fault."""
        diagnostic = self._diagnostics[finding]
        if finding.kind == "member":
            name, owners = self._missing_member(diagnostic)
            if any(self.classes.may_be_registered(owner, name) for owner in owners):
                return None
            certain, provider = self._is_certainly_missing(diagnostic, name, owners), min(owners)
        elif finding.kind == "call" and (call := self._call_at(diagnostic)):
            method = _METHOD.search(diagnostic.message)
            certain, provider = self._certainly_misfits(diagnostic, call), method[1] if method else _called(call)
        else:
            return finding
        homes = self.modules.homes(provider, near=finding.path)
        return replace(finding, certain=certain, depends_on=homes[0] if homes else None)

    def _describe(self, diagnostic: Diagnostic) -> Iterator[Finding]:
        finding = Finding("type", "", diagnostic.path, diagnostic.line, diagnostic.message, certain=False)
        if diagnostic.rule in _ATTRIBUTE_RULES:
            name, owners = self._missing_member(diagnostic)
            if owners:
                message = f"{' or '.join(sorted(owners))} has no attribute {name}"
                yield replace(finding, kind="member", subject=name, message=message)
        elif diagnostic.rule in _CALL_RULES and (call := self._call_at(diagnostic)):
            # One finding for each argument: upstream's own call may lack some of those that ty lists.
            about = re.split(r" (?:of|to) (?:function|bound method|class|`)", diagnostic.message)[0]
            for argument in re.findall(r"`\w+`", about) or [""]:
                misfit = _CALL_RULES[diagnostic.rule].format(argument)
                message = f"the call of {ast.unparse(call.func)} does not fit its definition: {misfit}"
                subject = f"{_called(call)}: {misfit}"
                yield replace(finding, kind="call", subject=subject, line=call.lineno, message=message)
        elif pattern := _OTHER_RULES.get(diagnostic.rule):
            message = "; ".join([diagnostic.message, *(note for note in diagnostic.notes if re.search(pattern, note))])
            if match := re.search(pattern, message):
                yield replace(finding, subject=f"{diagnostic.rule}: {match[0].strip()}", message=message)

    def _missing_member(self, diagnostic: Diagnostic) -> tuple[str, set[str]]:
        """The member's name and the classes that lack it; no classes if the object may be of one that has it.

        A module's attributes are left to the check of references, and setting a new attribute raises nothing.
        """
        match = _MISSING.fullmatch(diagnostic.message) or _MISSING_IN_UNION.fullmatch(diagnostic.message)
        if not match:
            return "", set()
        owners = self._class_names(match["types"], diagnostic)
        possible = self._class_names(match.groupdict().get("union", ""), diagnostic)
        return match["name"], owners if owners >= possible else set()

    def _is_certainly_missing(self, diagnostic: Diagnostic, name: str, owners: set[str]) -> bool:
        source = "".join(self.modules.tree[diagnostic.path].lines)
        return (
            diagnostic.rule == "missing-attribute"
            and not re.search(rf"hasattr\([^()]*[\"']{name}[\"']", source)
            and not self._is_excused(diagnostic, "AttributeError")
            and all(owner in self.classes.paths and self.classes.certainly_lacks(owner, name) for owner in owners)
        )

    def _certainly_misfits(self, diagnostic: Diagnostic, call: ast.Call) -> bool:
        name = _called(call)
        if self._is_excused(diagnostic, "TypeError") or any("Union variant" in note for note in diagnostic.notes):
            return False
        if name in self.classes.paths:
            return self.classes.has_known_constructor(name) and "`object." not in diagnostic.message
        if method := _METHOD.search(diagnostic.message):
            exact = ast.unparse(call.func).startswith("super().")
            return method[1] in self.classes.paths and (exact or self.classes.is_only_definition(*method.groups()))
        return f"function `{name}`" in diagnostic.message and bool(self.modules.homes(name))

    def _class_names(self, types: str, diagnostic: Diagnostic) -> set[str]:
        """The classes in a type as ty prints it, such as ``type[A[int]] | None``. ``Self`` is the enclosing class."""
        if "Self@" in types:
            scopes = [node for node in self._around(diagnostic) if isinstance(node, ast.ClassDef)]
            return {scope.name for scope in scopes[-1:]}
        types = re.sub(r"type\[([\w.]+)|<class '([\w.]+)", r"\1\2", types)
        while (shorter := re.sub(r"\[[^][]*\]|[&] ~\S+", "", types)) != types:
            types = shorter
        return {name.rpartition(".")[2] for name in re.findall(r"[\w.]+", types)} - _UNINFORMATIVE

    def _around(self, diagnostic: Diagnostic) -> list[ast.AST]:
        """The nodes that span the diagnostic's line, the outermost first."""
        module = self.modules.parsed(diagnostic.path)
        nodes: list[ast.AST] = [module] if module else []
        for node in nodes:  # the list grows
            nodes += (
                child
                for child in ast.iter_child_nodes(node)
                if not hasattr(child, "lineno")
                or (syntax.first_line(child) if isinstance(child, ast.stmt) else child.lineno)
                <= diagnostic.line
                <= syntax.last_line(child)
            )
        return nodes

    def _call_at(self, diagnostic: Diagnostic) -> ast.Call | None:
        """ty points at the call when an argument is missing, and otherwise at the argument."""
        line = self.modules.tree[diagnostic.path].lines[diagnostic.line - 1]
        position = (diagnostic.line, len(line[: diagnostic.column - 1].encode(errors="replace")))
        calls = []
        for node in self._around(diagnostic):
            if isinstance(node, ast.Call):
                parts: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
                parts = [node] if diagnostic.rule == "missing-argument" else parts
                calls += [node for part in parts if (part.lineno, part.col_offset) == position]
        named = (call for call in calls if f"{_called(call)}`" in diagnostic.message)
        return next(named, calls[-1] if calls else None)

    def _is_excused(self, diagnostic: Diagnostic, exception: str) -> bool:
        """Whether the code catches *exception* here, or its author has overruled type checkers on this line."""
        line = self.modules.tree[diagnostic.path].lines[diagnostic.line - 1]
        caught = any(tolerates(node, diagnostic.line, exception) for node in self._around(diagnostic))
        return caught or re.search(r"# *(type|pyright): *ignore", line) is not None


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
