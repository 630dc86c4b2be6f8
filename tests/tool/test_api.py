"""The public Python API, and its page of the manual."""

import re
import subprocess
import sys
import zipfile

import pytest

import forkq
from tests.tool.support import CORE, DEMO, ROOT, make_wheel

PAGE = (ROOT / "docs/api.md").read_text()
TRIPLED = CORE.replace("*= 2", "*= 3")


def test_the_manuals_example_builds_the_latest_release(demo):
    demo.change("triple", TRIPLED)
    make_wheel(demo.wheels, "2.0", DEMO | {"demo/core.py": "import os\n" + CORE})
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=demo.root, text=True)
    with zipfile.ZipFile(printed.strip()) as wheel:
        assert wheel.read("demo/core.py").decode() == "import os\n" + TRIPLED


@pytest.mark.parametrize("name", forkq.__all__)
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(forkq, name).__name__ == name
    assert f"| `{name}" in PAGE


def test_problems_are_returned_by_check_and_raised_by_a_build(demo, tmp_path):
    demo.change("p", CORE + "nowhere\n")
    queue = forkq.open_queue(str(demo.root))
    (problem,) = forkq.check_series(queue, "demo")
    assert (problem.patch, problem.message) == ("p.patch", "undefined name nowhere")
    with pytest.raises(forkq.ForkqError) as raised:
        forkq.build_wheel(queue, "demo", tmp_path / "out")
    assert raised.value.problems == [problem]


def test_a_conflict_stops_as_on_the_command_line(demo, tmp_path):
    demo.change("triple", TRIPLED)
    wheel = make_wheel(tmp_path / "private", "2.0", DEMO | {"demo/core.py": CORE.replace("*= 2", "*= 5")})
    queue = forkq.open_queue(demo.root)
    dry = forkq.refresh_series(queue, "demo/1.0", "2.0", wheels=str(wheel), dry_run=True)
    assert (dry.statuses, dry.needs_a_person, dry.checkout) == ({"triple.patch": "conflict"}, True, None)
    result = forkq.refresh_series(queue, "demo/1.0", "2.0", wheels=[wheel])
    (result.checkout / "demo/core.py").write_text(TRIPLED)
    demo.run("refresh", "--continue")
    assert forkq.list_series(queue) == ["demo/1.0", "demo/2.0"]


def test_an_uncaught_refusal_shows_the_next_step(tmp_path):
    with pytest.raises(forkq.ForkqError) as raised:
        forkq.open_queue(tmp_path)
    assert raised.value.hint and raised.value.hint in raised.exconly()
