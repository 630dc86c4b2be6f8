"""Moving Python text about without changing what it means: indentation and comments."""

import re
from collections import Counter

from forkq.base.comments import STRING_OR_COMMENT, comments
from forkq.base.text import indentation, split_lines
from forkq.merge.lines import merge_lines
from forkq.merge.outline import Item, skeleton


def reindent(text: str, old: str, new: str) -> str:
    """*text* moved from one indentation to another. The insides of strings stay, unless they are docstrings."""
    if old == new:
        return text
    fixed: set[int] = set()
    for match in STRING_OR_COMMENT.finditer(text):
        before = text[: match.start()].rstrip("rRuU")
        is_docstring = re.search(r"(\A|[^,=(\[{\s]\s*\n)[ \t]*\Z", before[-400:])
        if "\n" in match[0] and not is_docstring:
            fixed.update(range(before.count("\n") + 1, text.count("\n", 0, match.end()) + 1))
    return "".join(
        new + line[len(old) :] if line.strip() and line.startswith(old) and number not in fixed else line
        for number, line in enumerate(split_lines(text))
    )


def with_comments(text: str, old: str, new: str) -> str:
    """*text*, with the comments that *new* adds to *old* and without those that it removes, where they have a place."""
    before, after, present = (Counter(comment for _, comment in comments(side)) for side in (old, new, text))
    lines, their_lines = split_lines(text), split_lines(new)
    for number, comment in comments(text):
        if before[comment] and not after[comment]:
            code = lines[number].rpartition(comment)[0].rstrip()
            lines[number] = code and f"{code}\n"
    codes = list(map(skeleton, lines))
    for number, comment in comments(new):
        alone = their_lines[number].lstrip().startswith("#")
        if after[comment] <= before[comment] or (alone and present[comment] >= after[comment]):
            continue
        anchor = next((line for line in map(skeleton, their_lines[number:]) if line), "")
        places = [i for i, code in enumerate(codes) if code == anchor] if len(lines) > 1 else [0]
        if len(places) != 1 or comment in lines[places[0]]:
            continue
        if alone:
            *above, line = split_lines(lines[places[0]])
            lines[places[0]] = "".join([*above, f"{indentation(line)}{comment}\n", line])
        else:
            lines[places[0]] = f"{lines[places[0]].rstrip()}  {comment}\n"
    return "".join(lines)


def gap_of(item: Item) -> list[str]:
    """The comments and blank lines above a statement, or at the end of a module."""
    return item.gap if item.parent else item.source.lines[item.children[-1].end if item.children else 0 :]


def merge_gap(old: Item, new: Item, found: Item) -> str:
    """The gap of *found* with the patch's changes. Where both sides changed it, both sides' new lines stay."""
    base, mine, theirs = ([reindent(line, i.indent, found.indent) for line in gap_of(i)] for i in (old, new, found))
    if not (merge := merge_lines(base, mine, theirs)).conflicts:
        return "".join(merge.lines())
    kept = [line for line in theirs if line in mine or line not in base or not line.strip()]
    return "".join(kept + [line for line in mine if line.strip() and line not in (*base, *theirs)])


def with_keyword(text: str, *, first: bool) -> str:
    """The clauses *text* with the `if` or `elif` that they need to stand *first* in their statement, or later."""
    return re.sub(r"\A((?:\s*#.*\n)*\s*)(?:el)?if\b", r"\1if" if first else r"\1elif", text)
