"""A review for a terminal, and for a pull request."""

import html
import re
import textwrap
from collections.abc import Iterator

from forkq.base.errors import count
from forkq.review.model import KERNEL_CHANGES, Excerpt, Review


def as_text(review: Review) -> str:
    return "\n".join(_text(review))


def _text(review: Review) -> Iterator[str]:
    yield f"{review.title}: {count(len(review.patches), 'patch')}"
    yield from review.notes
    width = max((len(patch.name) for patch in review.patches), default=0)
    yield from (f"  {patch.name:{width}}  {patch.verdict or patch.summary}" for patch in review.patches)
    for patch in review.detailed:
        yield f"\n{patch.name}: {patch.summary} ({patch.size})"
        if patch.description and patch.status in (None, "added"):
            yield textwrap.indent(patch.description, "    ")
        yield from (f"  {note}" for note in patch.notes)
        for file in patch.files:
            yield f"  {file.path} ({file.change}, +{file.added} -{file.removed}) {', '.join(file.functions)}".rstrip()
        yield from (f"  {heading}: {', '.join(paths)}" for heading, paths in patch.reached)
        yield from map(_text_excerpt, patch.excerpts)
    if review.kernel_changes:
        yield f"\n{KERNEL_CHANGES}"
        yield from map(_text_excerpt, review.kernel_changes)


def _text_excerpt(excerpt: Excerpt) -> str:
    return f"\n  {excerpt.title}\n" + textwrap.indent(excerpt.text.removesuffix("\n"), "    ")


def as_markdown(review: Review) -> str:
    return "\n".join(_markdown(review))


def _markdown(review: Review) -> Iterator[str]:
    yield f"## {_escaped(review.title)}\n"
    yield from (f"{_escaped(note)}\n" for note in review.notes)
    columns = ("Patch", "Purpose", "Size", "Status")[: 4 if review.against else 3]
    yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    for patch in review.patches:
        cells = [_code(patch.name), _escaped(patch.summary), patch.size, *([patch.verdict] if review.against else [])]
        yield f"| {' | '.join(cells)} |"
    for patch in review.detailed:
        yield f"\n### {_code(patch.name)}\n"
        paragraphs = patch.description.split("\n\n") if patch.status in (None, "added") else []
        yield from (f"{_escaped(text)}\n" for text in (*paragraphs, *patch.notes) if text)
        yield "| File | Change | Functions |\n|---|---|---|"
        for file in patch.files:
            functions = ", ".join(map(_code, file.functions))
            yield f"| {_code(file.path)} | {file.change}, +{file.added} -{file.removed} | {functions} |"
        yield from (f"\n{heading}: {', '.join(map(_code, paths))}" for heading, paths in patch.reached)
        yield from map(_markdown_excerpt, patch.excerpts)
    if review.kernel_changes:
        yield f"\n### {KERNEL_CHANGES}"
        yield from map(_markdown_excerpt, review.kernel_changes)


def _markdown_excerpt(excerpt: Excerpt) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", excerpt.text))])
    opened = " open" if excerpt.kind in ("interdiff", "kernel") else ""
    summary = f"<summary>{html.escape(excerpt.title)}</summary>"
    return f"\n<details{opened}>{summary}\n\n{fence}diff\n{excerpt.text}{fence}\n\n</details>"


def _escaped(text: str) -> str:
    """*text* on one line, with nothing in it that Markdown or GitHub would act on."""
    text = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"([\\`*\[\]|~#@!$]|(?<!\w)_|_(?!\w)|^[-+=]|(?<=^\d)\.)", r"\\\1", text)


def _code(text: str) -> str:
    return f"`{text}`" if re.fullmatch(r"[\w./+ -]+", text) else _escaped(text)
