"""Adapters in kernels/ are held against the releases whose series reach them."""

import pytest

from tests.tool.support import CORE, DEMO

ADAPTER = "from demo.util import helper\nfrom ...maths import double\ndef run():\n    return helper(double(1))\n"
HOOK = "from demo.forkq_kernels.adapters.demo import fast\n"
WITH_HELPER = DEMO | {"demo/util.py": "def helper(a): ...\n"}
WITHOUT_HELPER = DEMO | {"demo/util.py": "def other(a): ...\n"}


def with_adapter(user, upstream, hook=HOOK, adapter=ADAPTER):
    """A series of three patches, of which `hook` imports the adapter."""
    user.pin(files=upstream)
    user.kernel("maths.py", "def double(x):\n    return 2 * x\n")
    user.kernel("adapters/demo/fast.py", adapter)
    user.kernel("adapters/demo/front.py", "def load():\n    from . import fast\n")
    user.kernel("registry.py", "BACKENDS = {'fast': '.adapters.demo.fast'}\n")
    user.change("before", "A = 1\n", None, "demo/before.py")
    user.change("hook", CORE + hook)
    user.change("after", CORE + hook + "B = 2\n", CORE + hook)


def problems(user, status):
    return [(p["patch"], p["path"], p["message"]) for p in user.json("check", status=status)["series"][0]["problems"]]


@pytest.mark.parametrize(
    "hook",
    [
        HOOK,
        "import demo.forkq_kernels.adapters.demo.fast\n",
        "def f():\n    from .forkq_kernels.adapters.demo.fast import run\n",
        "from demo.forkq_kernels.adapters.demo.front import load\n",
        "from demo.forkq_kernels import registry\n",
        "LAZY = {'fast': 'demo.forkq_kernels.adapters.demo.fast:run'}\n",
        "LAZY = 'demo.forkq_kernels.adapters.demo.fast.run'\n",
    ],
)
def test_a_name_that_only_an_adapter_uses_fails_the_patch_that_reaches_it(user, hook):
    with_adapter(user, WITHOUT_HELPER, hook)
    message = "the import of helper fails: demo.util has no such name"
    assert problems(user, 1) == [("hook.patch", "kernels/adapters/demo/fast.py", message)]


def test_an_adapter_that_fits_passes(user):
    with_adapter(user, WITH_HELPER)
    assert problems(user, 0) == []


def test_the_calls_of_an_adapter_are_checked(user):
    with_adapter(user, DEMO | {"demo/util.py": "def helper(a, b): ...\n"})
    ((patch, _, message),) = problems(user, 1)
    assert patch == "hook.patch"
    assert "the argument `b` is missing" in message


def test_the_patch_that_imports_an_adapter_most_directly_is_blamed(user):
    with_adapter(user, WITHOUT_HELPER, "from demo.forkq_kernels.adapters.demo import front\n")
    user.change("direct", HOOK, None, "demo/direct.py")
    assert [patch for patch, _, _ in problems(user, 1)] == ["direct.patch"]


def test_an_adapter_that_no_patch_reaches_is_not_held_against_the_release(user):
    with_adapter(user, WITHOUT_HELPER, "from demo.forkq_kernels import maths\n")
    assert problems(user, 0) == []


@pytest.mark.parametrize(("adapter", "message"), [("def f(:\n", "does not compile"), ("x\n", "undefined name x")])
def test_an_adapter_that_no_patch_reaches_must_be_sound_by_itself(user, adapter, message):
    with_adapter(user, WITH_HELPER, "C = 3\n", adapter)
    ((patch, _, found),) = problems(user, 1)
    assert patch is None
    assert message in found


def test_refresh_marks_the_patch_whose_adapter_no_longer_fits(user):
    with_adapter(user, WITH_HELPER)
    user.pin("2.0", WITHOUT_HELPER)
    report = user.json("refresh", "demo/1.0", "--to", "2.0", "--dry-run", status=3)
    assert [patch["status"] for patch in report["patches"]] == ["clean", "broken", "clean"]
    assert report["patches"][1]["problems"][0]["path"] == "kernels/adapters/demo/fast.py"


@pytest.fixture
def stopped_at_the_adapter(user):
    with_adapter(user, WITH_HELPER)
    user.pin("2.0", DEMO | {"demo/util.py": "def renamed(): ...\n"})
    output = user.run("refresh", "demo/1.0", "--to", "2.0", status=3)
    assert "kernels/adapters/demo/fast.py is in the queue, not in the checkout" in output
    return user


@pytest.mark.parametrize("action", ["--continue", "--skip"])
def test_an_edit_at_a_stop_must_not_break_the_series_that_share_the_adapter(stopped_at_the_adapter, action):
    user = stopped_at_the_adapter
    user.kernel("adapters/demo/fast.py", "from demo.util import renamed\n")
    assert "in demo/1.0, the import of renamed fails" in user.run("refresh", action, status=3)
    user.kernel("adapters/demo/fast.py", "def run(helper):\n    return helper()\n")
    user.run("refresh", "--continue")
    user.run("check")


def test_a_fault_made_at_a_stop_is_not_excused_as_one_of_the_old_series(stopped_at_the_adapter):
    user = stopped_at_the_adapter
    user.kernel("adapters/demo/fast.py", "from demo.util import misspelt\n")
    report = user.json("refresh", "--continue", status=3)
    assert (report["stopped_at"], report["written"]) == ("hook.patch", False)


def test_a_fault_that_another_series_had_before_the_stop_does_not_hold_it_up(user):
    with_adapter(user, WITH_HELPER)
    user.change("faulty", "from demo.util import absent\n", None, "demo/faulty.py")
    user.pin("2.0", WITHOUT_HELPER).run("refresh", "demo/1.0", "--to", "2.0", status=3)
    user.kernel("adapters/demo/fast.py", "def run(helper):\n    return helper()\n")
    assert user.json("refresh", "--continue")["written"]


BASE = "class Base:\n    def __init__(self):\n        self.width = 1\n    def apply(self): ...\ndef cut(rows, columns): ...\n"
SUBCLASS = """from demo.util import Base, cut
class Fast(Base):
    def apply(self): ...
    def prepare(self, layer):
        return cut(1, layer.width)
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("apply", "forward", "Fast.apply no longer overrides a method of a base class"),
        ("def cut", "    def prepare(self, layer): ...\ndef cut", "Fast.prepare now overrides a new method"),
        ("rows, columns", "columns, rows", "argument 1 was `rows`, and is `columns` now"),
        ("width", "size", "nothing in this release has an attribute width any more"),
    ],
)
def test_refresh_compares_the_releases_under_an_adapter(user, old, new, message):
    with_adapter(user, DEMO | {"demo/util.py": BASE}, adapter=SUBCLASS)
    user.pin("2.0", DEMO | {"demo/util.py": BASE.replace(old, new)})
    report = user.json("refresh", "demo/1.0", "--to", "2.0", "--dry-run", status=3)
    assert [patch["status"] for patch in report["patches"]] == ["clean", "broken", "clean"]
    (problem,) = report["patches"][1]["problems"]
    assert problem["path"] == "kernels/adapters/demo/fast.py"
    assert message in problem["message"]
