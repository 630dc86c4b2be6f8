"""Bytes to text and back, without losing a byte."""

import codecs

from forkq.base.errors import ForkqError

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def split_lines(text: str) -> list[str]:
    """Lines with their ends. Unlike ``str.splitlines``, only a line feed ends one, as in git."""
    lines = [line + "\n" for line in text.split("\n")]
    last = lines.pop()
    return [*lines, last[:-1]] if last != "\n" else lines


def saved_encoding(data: bytes) -> str | None:
    """The encoding that the byte-order mark of *data* names, if it has one."""
    return next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)


def decode_saved(data: bytes, name: str = "the file") -> str:
    """Decode a file that a person saved: UTF-8, unless a byte-order mark says otherwise."""
    encoding = saved_encoding(data) or "utf-8"
    try:
        text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError as error:
        raise ForkqError(f"{name} is not valid {encoding.upper()}: {error.reason}", "Save it again as UTF-8.") from None
    if "\0" in text[:4]:
        raise ForkqError(
            f"{name} is not UTF-8 text: it has NUL bytes, as UTF-16 without a byte-order mark does", "Save it as UTF-8."
        )
    return text


def indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]
