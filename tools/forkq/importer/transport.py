"""Undoing what terminals, editors, mail and web pages do to the text of a diff as a whole."""

import html
import re
from collections.abc import Callable

from forkq.base.errors import ForkqError
from forkq.base.text import decode_saved, saved_encoding, split_lines
from forkq.patch.reader import decompress

_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|\x1b[=>]")
_HUNK = re.compile(r"^@@ ", re.MULTILINE)
_FENCE = re.compile(r"^(`{3,}|~{3,})[\w -]*\n(.*?\n)\1[ \t]*$\n?", re.MULTILINE | re.DOTALL)
FENCE_END = "-- \n"  # stands for a closing fence: like a mail's signature, it proves that the diff is whole


def to_text(name: str, data: bytes, notes: list[str]) -> str:
    """*data* decoded and with plain line feeds. What was repaired is added to *notes*."""
    if (unpacked := decompress(name, data)) is not data:
        data = unpacked
        notes.append("decompressed it")
    if encoding := saved_encoding(data):
        notes.append("removed the byte-order mark" if encoding == "utf-8-sig" else f"decoded {encoding.upper()}")
    return _apply(decode_saved(data, name), notes, _colours, _line_endings, _graph)


def unwrap(text: str, notes: list[str]) -> str:
    """The diff in *text*, without what was put around it and in front of its lines."""
    return _apply(text, notes, _line_endings, _web_page, _odd_spaces, _margin, _fences, _last_line)


def without_fences(text: str) -> str:
    """*text* with the characters of each Markdown code block blanked out."""
    return _FENCE.sub(lambda match: re.sub(".", " ", match[0]), text)


def _apply(text: str, notes: list[str], *repairs: Callable[[str], tuple[str, str]]) -> str:
    for repair in repairs:
        repaired, note = repair(text)
        if repaired != text:
            notes.append(note)
            text = repaired
    return text


def _line_endings(text: str) -> tuple[str, str]:
    """A diff of a CRLF file has such endings too, but never on its own header lines."""
    if "\n" not in text:
        text = text.replace("\r", "\n")
    elif re.search(r"^(\W*|.*\b)(@@ .*|diff --git .*|From .*)\r$", text, re.MULTILINE) and not re.search(
        r"^(@@ .*@@|diff --git .*[^\r\n]|\+\+\+ .*[^\r\n])\n", text, re.MULTILINE
    ):
        text = re.sub(r"\r+(\n|\Z)", "\n", text)
    return text, "converted CRLF line endings"


def _colours(text: str) -> tuple[str, str]:
    coloured = re.search(r"^\x1b\[", text, re.MULTILINE) and not _HUNK.search(text)
    return _ANSI.sub("", text) if coloured else text, "removed terminal colour codes"


def _graph(text: str) -> tuple[str, str]:
    """The column that ``git log --graph`` draws for a history without merges."""
    drawn = re.match(r"\* (commit )?[0-9a-f]{7,64}\b", text) and not re.search(r"^(?![*| ] |\|?$)", text, re.MULTILINE)
    return re.sub(r"(?m)^[*| ] ?", "", text) if drawn else text, "removed the graph of `git log --graph`"


def _web_page(text: str) -> tuple[str, str]:
    blocks = re.findall(r"<pre\b[^>]*>(.*?)</pre>", text, re.DOTALL | re.IGNORECASE) if text.lstrip()[:1] == "<" else []
    diffs = [
        html.unescape(re.sub(r"<[^<>]*>", "", re.sub(r"<br ?/?>", "\n", block))) for block in blocks if "@@" in block
    ]
    if diffs:
        return "".join(diff.strip("\n") + "\n" for diff in diffs), "took the diff out of a web page"
    if re.search(r"^(&nbsp;|&#160;|&#43;|&#x2[bB];)", text, re.MULTILINE):
        text = html.unescape(text)
    return text, "decoded HTML entities"


def _odd_spaces(text: str) -> tuple[str, str]:
    if re.search(r"^[-+ ]*\xa0", text, re.MULTILINE):
        text = text.replace("\xa0", " ")
    return re.sub(r"(?m)^[\u200b\u2060\ufeff]+", "", text), "replaced non-breaking and zero-width spaces"


def _margin(text: str) -> tuple[str, str]:
    """Indentation, mail quoting or line numbers in front of every line of the diff."""
    if _HUNK.search(text):
        return text, ""
    if re.search(r"^ *\d+(\t|:| +)@@ -\d", text, re.MULTILINE):
        width = (
            len(re.findall(r"^( *\d+ +)@@ -\d", text, re.MULTILINE)[0])
            if "\t@@" not in text and ":@@" not in text
            else 0
        )
        return re.sub(rf"(?m)^.{{0,{width}}}" if width else r"(?m)^ *\d+[\t:]?", "", text), "removed line numbers"
    margins = re.findall(r"^([ \t>|│]+)@@ ", text, re.MULTILINE)
    margin = min(margins, key=len, default="")
    if set(margins) - {margin, f"{margin} "}:  # the second is a context line in the diff of a diff
        raise ForkqError(
            "the diff's hunks are indented or quoted in different ways, so some would be lost",
            "Get the raw patch again; for `git log`, leave --graph out.",
        )
    lines = ("\n" if line.rstrip() == margin.rstrip() else line.removeprefix(margin) for line in split_lines(text))
    return "".join(lines) if margin else text, "removed the indentation or quoting in front of each line"


def _fences(text: str) -> tuple[str, str]:
    first_hunk = _HUNK.search(text)
    blocks = [match for match in _FENCE.finditer(text) if _HUNK.search(match[2])]
    if blocks and first_hunk and blocks[0].start() < first_hunk.start():
        text = text[: blocks[0].start()] + "".join(match[2] + FENCE_END for match in blocks)
    return text, "took the diff out of its Markdown fence"


def _last_line(text: str) -> tuple[str, str]:
    return text + "\n" if text.strip() and not text.endswith("\n") else text, "added the missing final newline"
