from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.tool.support import CORE, DEMO, diff, git, make_wheel

TRIPLED = CORE.replace("*= 2", "*= 3")
HOSTILE = "<script>alert(1)</script> <img src=x> [a](http://example.com) | ``` \x1b[2J"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert all(value.startswith("#") for name, value in attributes if name in ("href", "src"))

    def handle_data(self, data):
        self.text += data


def test_purpose_files_functions_and_size(demo):
    demo.change("triple", TRIPLED + "def new():\n    pass\n")
    output = demo.run("review", "demo/1.0")
    assert (
        "triple.patch: Change something (+3 -1)\n    Because.\n  demo/core.py (modified, +3 -1) prefill, new\n"
        in output
    )


def test_line_numbers_are_no_change_and_upstreams_changes_are_marked(demo):
    demo.change("triple", TRIPLED)
    demo.change("extra", TRIPLED + "EXTRA = 1\n", TRIPLED)
    make_wheel(demo.wheels, "2.0", DEMO | {"demo/core.py": "import os\n" + CORE.replace("total = 0", "total = 1")})
    demo.run("refresh", "demo/1.0", "--to", "2.0")
    patches = demo.json("review", "demo/2.0", "--against", "demo/1.0")["patches"]
    assert [(patch["status"], [e["function"] for e in patch["excerpts"]]) for patch in patches] == [
        ("unchanged", ["prefill"]),
        ("unchanged", []),
    ]
    output = demo.run("review", "demo/2.0", "--against", "1.0")
    assert "Upstream changed prefill in demo/core.py" in output
    assert "EXTRA" not in output
    assert "@@ -" not in output


def test_against_a_git_revision(demo):
    demo.change("triple", TRIPLED)
    demo.change("gone", "x = 1\n", "", "demo/__init__.py")
    for command in (["init"], ["add", "-A"], ["commit", "-m", "Start"]):
        git(demo.root, *command)
    demo.listing().write_text("")
    demo.change("triple", CORE.replace("*= 2", "*= 4"))
    demo.change("new", "y = 1\n", None, "demo/new.py")
    (demo.root / "kernels/fast.py").write_text("")
    review = demo.json("review", "demo/1.0", "--against", "HEAD")
    assert [patch["status"] for patch in review["patches"]] == ["changed", "added", "removed"]
    assert "-+    total *= 3\n++    total *= 4\n" in review["patches"][0]["excerpts"][0]["diff"]
    assert review["notes"] == ["kernels/ changed too: fast.py."]
    assert "neither a series nor a git revision" in demo.refused("review", "demo/1.0", "--against=--output=x")


@pytest.mark.parametrize("style", ["text", "markdown", "html"])
def test_patch_text_stays_text(demo, style):
    text = diff("demo/core.py", CORE, f"{CORE}X = '''\n```\n</details>{HOSTILE}'''\n")
    demo.add("p", text, header=f"Description: {HOSTILE}\n {HOSTILE}\n---\n")
    output = demo.run("review", "demo/1.0", "--format", style)
    assert "\x1b" not in output
    if style != "text":
        page = Page(MarkdownIt().enable("table").render(output) if style == "markdown" else output)
        assert page.tags.isdisjoint({"script", "img", "link"})
        output = page.text
    assert output.count("<script>alert(1)</script> <img src=x> [a](http://example.com) | ```") >= 3
