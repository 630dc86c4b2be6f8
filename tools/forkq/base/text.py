"""Bytes to text and back, without losing a byte."""

import codecs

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
    """The encoding that an editor or shell saved *data* in, when that is not plain UTF-8."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:64]
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if len(head) > 3 and not any(head[offset::2]) and all(head[1 - offset :: 2]):
            return encoding
    return None


def decode_saved(data: bytes) -> str:
    """Decode a file that a person saved, whatever byte-order mark it has."""
    encoding = saved_encoding(data)
    if encoding is None:
        return decode(data)
    return data.decode(encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace")


def indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]
