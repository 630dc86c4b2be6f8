"""Writes two releases of a toy engine, as wheels in the working folder."""

import zipfile

ENGINE = """\
MAX_BATCH = 8
BLOCK_SIZE = 16


def blocks_for(tokens):
    return (tokens + BLOCK_SIZE - 1) // BLOCK_SIZE


def sample(logits):
    return logits.index(max(logits))
"""

for version, source in {
    "1.0": ENGINE,
    "2.0": f'"""A toy engine."""\n\n{ENGINE}'.replace("max(logits)", "max(logits), 0"),
}.items():
    with zipfile.ZipFile(f"toy-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy/__init__.py", "")
        wheel.writestr("toy/engine.py", source)
        wheel.writestr(f"toy-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: toy\nVersion: {version}\n")
        wheel.writestr(
            f"toy-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"toy-{version}.dist-info/RECORD", "")
