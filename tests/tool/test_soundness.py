"""What patched Python must not gain, and what is none of forkq's business."""

import pytest

from tests.tool.support import code

LIBRARY = {
    "demo/__init__.py": "",
    "demo/_C.abi3.so": b"\0ELF",
    "demo/space/inner.py": "",
    "demo/star.py": "from demo.util import *\n",
    "demo/dynamic.py": "def __getattr__(name):\n    return name\n",
    "demo/envs.py": code("""
        TABLE = {"KNOWN": 1}
        def __getattr__(name):
            if name in TABLE:
                return TABLE[name]
            raise AttributeError(name)
    """),
    "demo/util.py": code("""
        from dataclasses import dataclass
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from decimal import Decimal
        try:
            from json import loads
        except ImportError:
            loads = None
        def scale(x, factor=2, *, exact=False):
            return x
        def decorate(function):
            return lambda *a: None
        @decorate
        def wrapped(x):
            return x
        class Base:
            def __init__(self, size):
                self.size = size
            def grow(self, by):
                return by
        @dataclass
        class Point:
            x: int
    """),
    "demo/user.py": "from demo.util import scale\nold_fault = never_defined\n",
    "demo/core.py": "import demo.envs as envs\nfrom demo import util\nfrom demo.util import Base, Point, scale, wrapped\n",
}


def messages(user, after, path="demo/core.py", status=1):
    user.pin(files=LIBRARY).change("p", after, LIBRARY[path], path)
    return [p["message"] for p in user.json("check", status=status)["series"][0]["problems"]]


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("def broken(:\n", "does not compile"),
        ("dict(a=1, a=2)\n", "keyword argument repeated"),
        ("def f():\n    return nowhere\n", "undefined name nowhere"),
        ("decorate(1)\n", "undefined name decorate; decorate is in demo.util"),
        (
            "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import re\nre.compile('')\n",
            "only under TYPE_CHECKING",
        ),
        ("import demo.gone\n", "there is no module demo.gone"),
        ("def f():\n    from demo.user import decorate\n", "demo.user has no such name; decorate is in demo.util"),
        ("from .gone import x\n", "there is no module demo.gone"),
        ("from demo.star import absent\n", "demo.star has no such name"),
        ("from demo.space import absent\n", "demo.space has no such name"),
        ("from demo.util import Decimal\n", "demo.util has no such name"),
        ("from demo.forkq_kernels.absent import x\n", "there is no module demo.forkq_kernels.absent"),
        ("import forkq_kernels\n", "inside the engine's package"),
        ("envs.UNKNOWN\n", "demo.envs has no attribute UNKNOWN"),
        ("scale(1, speed=2)\n", "it takes no argument `speed`"),
        ("util.scale()\n", "the argument `x` is missing"),
        ("scale(1, 2, 3)\n", "it takes 2 positional arguments, not 3"),
        ("scale(1, x=2)\n", "`x` is given twice"),
        ("Base()\n", "the argument `size` is missing"),
        ("Point(y=1)\n", "it takes no argument `y`"),
        ("class Mine(Base):\n    def f(self):\n        self.grow()\n", "the argument `by` is missing"),
        (
            "class Mine(Base):\n    def __init__(self):\n        super().__init__(1, 2)\n",
            "1 positional arguments, not 2",
        ),
    ],
)
def test_unsound(user, added, message):
    (found,) = messages(user, LIBRARY["demo/core.py"] + added)
    assert message in found


@pytest.mark.parametrize(
    "added",
    [
        "import torch\nfrom numpy import whatever\n",
        "from demo._C import anything\nimport demo.space.inner\nfrom demo.space import inner\n",
        "from demo.star import decorate\nfrom demo.dynamic import anything\nfrom demo.util import loads\n",
        "import demo.forkq_kernels\nenvs.KNOWN\n",
        "scale(*[1], exact=True)\nscale(**vars())\nwrapped(1, 2, 3)\nPoint(x=1)\n",
        "def f(scale):\n    return scale(1, 2, 3)\n",
        "import re\nfrom typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import re\nre.compile('')\n",
        "def f(x: 'Unknown'): ...  # noqa E501\n",
        "[scale() for scale in ()]\n",
        "from demo.gone import x  # forkq: ignore\n",
    ],
)
def test_sound(user, added):
    assert messages(user, LIBRARY["demo/core.py"] + added, status=0) == []


def test_upstreams_own_faults_are_not_the_patchs(user):
    assert messages(user, LIBRARY["demo/user.py"] + "more = 1\n", "demo/user.py", status=0) == []


def test_an_optional_import_that_can_never_succeed_is_a_warning(user):
    added = "try:\n    import demo.gone\nexcept ImportError:\n    pass\n"
    assert messages(user, LIBRARY["demo/core.py"] + added, status=0) == [
        "the import of demo.gone fails: there is no module demo.gone"
    ]


def test_removing_what_another_file_imports(user):
    found = messages(user, LIBRARY["demo/util.py"].replace("def scale(", "def resize("), "demo/util.py")
    assert found == ["the import of scale fails: demo.util has no such name"] * 2


def test_kernels_are_checked_too(demo):
    (demo.root / "kernels/mine.py").write_text("from .absent import x\n")
    assert "kernels/mine.py:1: the import of demo.forkq_kernels.absent.x fails" in demo.refused("check")
