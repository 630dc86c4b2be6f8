"""Holds patches against unidiff, a reader that shares no code with forkq's."""

import io

from unidiff import PatchSet


def lines_of(file):
    return io.BytesIO(file.data if file else b"").readlines()


def assert_unidiff_agrees(text, before, after):
    """Applying the diff of one file, as unidiff reads it, to *before* gives *after*, at the lines that it names."""
    stream = io.StringIO(text.encode(errors="surrogateescape").decode("latin-1"), newline="\n")
    old, result, position = lines_of(before), [], 0
    for hunk in (hunk for file in PatchSet(stream) for hunk in file):
        lines = []
        for line in hunk:
            if line.line_type == "\\":
                lines[-1] = (lines[-1][0], lines[-1][1].removesuffix(b"\n"))
            else:
                lines.append((line.line_type, line.value.encode("latin-1")))
        start = hunk.source_start - bool(hunk.source_length)
        result += old[position:start]
        assert len(result) == hunk.target_start - bool(hunk.target_length)
        position = start + hunk.source_length
        assert old[start:position] == [value for sign, value in lines if sign != "+"]
        result += (value for sign, value in lines if sign != "-")
    assert result + old[position:] == lines_of(after)
