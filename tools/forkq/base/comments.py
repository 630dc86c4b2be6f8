"""Finding Python's comments and strings. One expression does it many times as fast as the tokenizer."""

import re

STRING_OR_COMMENT = re.compile(
    "|".join(
        [r"#[^\r\n]*"]
        + [rf"{q * 3}(?:[^{q}\\]++|\\.|{q}(?!{q * 2}))*+{q * 3}|{q}(?:[^{q}\\\n]++|\\.)*+{q}" for q in "'\""]
    ),
    re.DOTALL,
)


def comments(code: str) -> list[tuple[int, str]]:
    """Each comment with its line, from 0."""
    found, line, position = [], 0, 0
    for match in STRING_OR_COMMENT.finditer(code) if "#" in code else ():
        if match[0].startswith("#"):
            line, position = line + code.count("\n", position, match.start()), match.start()
            found.append((line, match[0].rstrip()))
    return found
