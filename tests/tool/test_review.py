import weakref
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from forkq.base import syntax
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


@pytest.fixture
def hooked(demo):
    """A committed queue whose patch `hook` reaches an adapter and a kernel."""
    demo.kernel("adapters/demo/fast.py", "from ...maths import FACTOR\n")
    demo.kernel("maths.py", "FACTOR = 2\n")
    demo.kernel("unused.py", "UNUSED = 2\n")
    hook = "from demo.forkq_kernels.adapters.demo import fast\n"
    demo.change("hook", hook + CORE)
    demo.change("triple", hook + TRIPLED, hook + CORE)
    for command in (["init"], ["add", "-A"], ["commit", "-m", "Start"]):
        git(demo.root, *command)
    return demo


def test_what_each_patch_reaches_and_what_changed_in_it(hooked):
    reached = ["kernels/__init__.py", "kernels/adapters/demo/fast.py", "kernels/maths.py"]
    assert [patch["kernels"] for patch in hooked.json("review", "demo/1.0")["patches"]] == [reached, []]
    hooked.kernel("adapters/demo/fast.py", "FACTOR = 2\n")
    (hooked.root / "kernels/maths.py").unlink()
    review = hooked.json("review", "demo/1.0", "--against", "HEAD")
    assert [(p["status"], p["changed_kernels"]) for p in review["patches"]] == [
        ("unchanged", reached[1:]),
        ("unchanged", []),
    ]
    assert review["kernel_changes"][1]["diff"] == "@@ -1 +0,0 @@\n-FACTOR = 2\n"


@pytest.mark.parametrize("style", ["text", "markdown", "html"])
def test_every_format_shows_the_kernels(hooked, style):
    hooked.kernel("maths.py", "FACTOR = 777\n")
    hooked.kernel("unused.py", "UNUSED = 123456\n")
    output = hooked.run("review", "demo/1.0", "--against", "HEAD", "--format", style)
    assert "Adapters: kernels/adapters/demo/fast.py" in output.replace("`", "")
    assert "unchanged, its kernels changed" in output
    assert "777" in output
    assert "123456" not in output


def test_syntax_trees_of_earlier_versions_of_a_file_are_freed():
    source = b"x = 1\n" + b"\n" * 4500
    first = weakref.ref(syntax.parse(source))
    assert syntax.parse(source) is first()
    for version in range(20):
        syntax.parse(source + b"#%d" % version)
    assert first() is None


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
