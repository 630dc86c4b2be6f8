"""Attributes that a whole release has lost. A type checker misses them on objects whose type it does not know."""

import ast
import re
from collections.abc import Iterator, Sequence

from forkq.base.text import encode
from forkq.base.tree import Edit
from forkq.check.soundness import IGNORE, Finding
from forkq.check.soundness.modules import Modules
from forkq.refresh.calls import added_lines, nodes_on


def lost_attributes(edits: Sequence[Edit], result: Modules, old: Modules) -> Iterator[Finding]:
    """Those that *edits* read, that the *old* patched tree defined, and that nothing in the *result* defines."""
    for edit in edits:
        text = "".join(edit.before.lines) if edit.before else ""
        for node, _, _ in nodes_on(result, edit.path, added_lines(edit)):
            if not isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Load) or f".{node.attr}" in text:
                continue
            line = result.tree[edit.path].lines[(node.end_lineno or 1) - 1]
            if IGNORE not in line and not _is_known(result, node.attr, edits) and _is_defined(old, node.attr):
                message = f"nothing in this release has an attribute {node.attr} any more"
                yield Finding("member", node.attr, edit.path, node.end_lineno or 1, message, line, certain=False)


def _is_known(modules: Modules, name: str, edits: Sequence[Edit]) -> bool:
    """Whether upstream's own files still mention it, as they do another library's attributes, or a patch sets it."""
    word, patched = encode(name), {edit.path for edit in edits}
    mentioned = any(word in data for path, data in modules.sources.items() if path not in patched)
    return mentioned or _is_defined(modules, name)


def _is_defined(modules: Modules, name: str) -> bool:
    word = encode(name)
    pattern = re.compile(rb"(def|class) %s\b|[\n .]%s *(: |=[^=]|,.* = )|[\"']%s[\"']" % (word, word, word))
    return any(word in data and pattern.search(data) for data in modules.sources.values())
