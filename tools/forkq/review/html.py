"""A review as one page that needs nothing else: no script, and nothing to load."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import chain, count, groupby, zip_longest

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_for_filename
from pygments.token import Token
from pygments.util import ClassNotFound

from forkq.patch import Hunk
from forkq.review.model import KERNEL_CHANGES, Excerpt, PatchReview, Review

_CLASSES = {
    Token.Comment: "c",
    Token.Keyword: "k",
    Token.Operator.Word: "k",
    Token.String: "s",
    Token.Number: "n",
    Token.Name.Function: "f",
    Token.Name.Class: "f",
    Token.Name.Decorator: "f",
}
Cell = tuple[str, str, str]  # class, line number, markup


def as_html(*reviews: Review) -> str:
    return "\n".join(_page(reviews))


def _page(reviews: Sequence[Review]) -> Iterator[str]:
    yield '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    style = files("forkq.review").joinpath("page.css").read_text()
    yield f"<title>{escape(', '.join(review.title for review in reviews))}</title><style>\n{style}</style>"
    yield "</head><body>"
    numbers = count()
    for review in reviews:
        yield from _review(review, {patch.name: f"patch-{next(numbers)}" for patch in review.detailed})
    yield "</body></html>"


def _review(review: Review, anchors: dict[str, str]) -> Iterator[str]:
    yield f"<h1>{escape(review.title)}</h1>"
    yield from (f"<p>{escape(note)}</p>" for note in review.notes)
    columns = ("Patch", "Purpose", "Size", "Status")[: 4 if review.against else 3]
    yield f'<table class="list"><tr>{"".join(f"<th>{column}</th>" for column in columns)}</tr>'
    for patch in review.patches:
        name = (
            f'<a href="#{anchors[patch.name]}">{escape(patch.name)}</a>'
            if patch.name in anchors
            else escape(patch.name)
        )
        status = f"<td>{patch.verdict}</td>" if review.against else ""
        yield f'<tr><td>{name}</td><td>{escape(patch.summary)}</td><td class="size">{patch.size}</td>{status}</tr>'
    yield "</table>"
    for patch in review.detailed:
        yield from _section(patch, anchors[patch.name])
    if review.kernel_changes:
        yield f"<h2>{KERNEL_CHANGES}</h2>"
        yield from chain.from_iterable(map(_diff, review.kernel_changes))


def _section(patch: PatchReview, anchor: str) -> Iterator[str]:
    yield f'<h2 id="{anchor}">{escape(patch.name)} <small>{patch.verdict}</small></h2>'
    description = patch.description if patch.status in (None, "added") else ""
    yield from (f'<p class="prose">{escape(text)}</p>' for text in (patch.summary, description, *patch.notes) if text)
    yield '<table class="list"><tr><th>File</th><th>Change</th><th>Functions</th></tr>'
    for file in patch.files:
        size = f"{file.change}, +{file.added} -{file.removed}"
        functions = escape(", ".join(file.functions))
        yield f'<tr><td>{escape(file.path)}</td><td class="size">{size}</td><td>{functions}</td></tr>'
    yield "</table>"
    yield from (f"<p>{heading}: {escape(', '.join(paths))}</p>" for heading, paths in patch.reached)
    yield from chain.from_iterable(map(_diff, patch.excerpts))


def _diff(excerpt: Excerpt) -> Iterator[str]:
    yield f'<details open class="{excerpt.kind}"><summary>{escape(excerpt.title)}</summary><table class="diff">'
    sides = 2 if any(hunk.old for hunk in excerpt.hunks) else 1  # a new file needs no left side
    yield "<colgroup>" + '<col class="number"><col>' * sides + "</colgroup>"
    lexer = _lexer(excerpt)
    for hunk in excerpt.hunks:
        heading = escape(hunk.section) or "⋯"
        yield f'<tr><td colspan="{2 * sides}" class="hunk">{heading}</td></tr>'
        for row in _rows(hunk, lexer, numbered=excerpt.numbered):
            cells = (
                f'<td class="number">{number}</td><td class="{kind}">{markup}</td>'
                for kind, number, markup in list(row)[-sides:]
            )
            yield f"<tr>{''.join(cells)}</tr>"
    yield "</table></details>"


def _lexer(excerpt: Excerpt) -> Lexer:
    try:
        return get_lexer_for_filename("plain.txt" if excerpt.kind == "interdiff" else excerpt.path)
    except ClassNotFound:
        return get_lexer_for_filename("plain.txt")


def _highlighted(lines: list[str], lexer: Lexer) -> list[str]:
    result = [""]
    for _, token, text in lexer.get_tokens_unprocessed("".join(line.rstrip("\r\n") + "\n" for line in lines)):
        style = next((name for kind, name in _CLASSES.items() if token[: len(kind)] == kind), None)
        pieces = [f'<span class="{style}">{escape(p)}</span>' if style and p else escape(p) for p in text.split("\n")]
        result[-1:] = [result[-1] + pieces[0], *pieces[1:]]
    return result


def _rows(hunk: Hunk, lexer: Lexer, *, numbered: bool) -> Iterator[tuple[Cell, Cell]]:
    """Old and new side by side, each removed line beside the one that takes its place."""
    old = enumerate(_highlighted(hunk.old, lexer), hunk.old_index + 1)
    new = enumerate(_highlighted(hunk.new, lexer), hunk.new_index + 1)

    def cell(kind: str, side: Iterator[tuple[int, str]]) -> Cell:
        number, markup = next(side)
        return kind, str(number) if numbered else "", markup

    for same, group in groupby((line[0] for line in hunk.lines), key=lambda sign: sign == " "):
        signs = list(group)
        left = [cell("same" if same else "removed", old) for sign in signs if sign != "+"]
        right = [cell("same" if same else "added", new) for sign in signs if sign != "-"]
        yield from zip_longest(left, right, fillvalue=("none", "", ""))
