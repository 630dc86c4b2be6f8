"""Whole refreshes of the cases in `merges/`.

A case starts with its outcome. Each `=== SIDE FILE` section is a file of the old release (`base`), or one that differs
from it in the `patched` tree or the new release (`upstream`), or from the new release in the `expected` result.
"""

import ast
import re
from pathlib import Path

import pytest

from tests.tool.support import diff, make_wheel

CASES = sorted(Path(__file__).with_name("merges").iterdir())


def read(case):
    outcome, *sections = re.split(r"(?m)^=== (\w+) (\S+)( removed)?\n", case.read_text())
    sides = {"base": {"demo/__init__.py": ""}, "patched": {}, "upstream": {}, "expected": {}}
    for side, name, removed, text in zip(*[iter(sections)] * 4, strict=True):
        sides[side][f"demo/{name}"] = None if removed else text
    upstream = {path: text for path, text in (sides["base"] | sides["upstream"]).items() if text is not None}
    return outcome.strip(), sides["base"], sides["patched"], upstream, sides["expected"]


def meaning(text):
    return ast.dump(ast.parse(text)), re.findall(r".*#.*", text)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_case(user, case):
    outcome, base, patched, upstream, expected = read(case)
    user.pin(files=base).add("p", "".join(diff(path, base.get(path), text) for path, text in patched.items()))
    make_wheel(user.wheels, "2.0", upstream)
    options = ["--dry-run"] * outcome.startswith("stops")
    (patch,) = user.json("refresh", "demo/1.0", "--to", "2.0", *options, status=0 if outcome == "merged" else 3)[
        "patches"
    ]
    if outcome == "proposed":
        user.run("refresh", "--accept")
    if outcome == "stops without a proposal":
        assert [file["proposal"] for file in patch["files"] if file["proposal"]] == []
    for path, text in {} if options else (upstream | expected).items():
        assert meaning(user.result(path, "2.0")) == meaning(text)
