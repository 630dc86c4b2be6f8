"""What forkq merges beyond git, and what it must leave to a person."""

import pytest

from bench.edit_pairs import tally
from forkq.merge.lines import merge_lines
from tests.tool.merging import PATH, STAYER, carry, function, texts

# base, the patch's version, upstream's version, the right result
CERTAIN = {
    "imported names": (
        "from a import b\n",
        "from a import b, mine\n",
        "from a import (\n    b,  # why\n    theirs,\n)\n",
        "from a import (\n    b,  # why\n    theirs,\n    mine,\n)\n",
    ),
    "import lines": (
        "import a\n\nx = 1\n",
        "import a\nimport m\n\nx = 1\n",
        "import a\nimport t\n\nx = 1\n",
        "import a\nimport m\nimport t\n\nx = 1\n",
    ),
    "an import that the patch removes": (
        "from a import b, c\n",
        "from a import c\n",
        "from a import b, c, d\n",
        "from a import c, d\n",
    ),
    "keywords on one line": ("f(1)\n", "f(1, m=2, n=3)\n", "f(1, t=3)\n", "f(1, t=3, m=2, n=3)\n"),
    "keywords on their own lines": (
        "f(\n    a=1,\n)\n",
        "f(\n    a=1,\n    # mine\n    m=2,  # why\n)\n",
        "f(\n    a=5,\n    t=3,\n)\n",
        "f(\n    a=5,\n    t=3,\n    # mine\n    m=2,  # why\n)\n",
    ),
    "a keyword that the patch removes": ("f(a=1, b=2)\n", "f(a=1)\n", "f(t=0, a=1, b=2)\n", "f(t=0, a=1)\n"),
    "dictionary entries": (
        "D = {'a': 1}\n",
        "D = {'a': 1, 'é': 2}\n",
        'D = {"ü": 0, "a": 1}\n',
        'D = {"ü": 0, "a": 1, \'é\': 2}\n',
    ),
    **{
        f"the entries of {form}": tuple(
            f"{form.replace('…', repr(list(names))[1:-1])}\n" for names in ("az", "amz", "atz", "atmz")
        )
        for form in ("__all__ = […]", "S = {…}", "y = x in (…)", "K = Literal[…]", "D = {k: 1 for k in […]}")
    },
    "rows of a table, in different places": tuple(
        f"T = {[(n, 1) for n in names]}\n" for names in ("az", "amz", "azt", "amzt")
    ),
    "keyword-only parameters": tuple(
        function("pass", head=f"def f(*, a{rest}):") for rest in ("", ", m=1", ", t=2", ", t=2, m=1")
    ),
    "parameters behind one that the patch has shifted already": tuple(
        function("pass", head=f"def f(a{rest}):") for rest in (", b=0", ", m=1, b=0", ", b=0, t=2", ", m=1, b=0, t=2")
    ),
    "a new parameter beside a new annotation": tuple(
        function("pass", head=f"def f({rest}):") for rest in ("a", "a, m=1", "a: int", "a: int, m=1")
    ),
    "a comment for the type checker": (
        "y = g(a)\n",
        "y = g(a)  # type: ignore\n",
        "y = g(b)\n",
        "y = g(b)  # type: ignore\n",
    ),
    "a line in a branch that upstream inverted": (
        function("if x:", "    a()", "else:", "    b()"),
        function("if x:", "    a()", "    m()", "else:", "    b()"),
        function("if not x:", "    b()", "else:", "    a()"),
        function("if not x:", "    b()", "else:", "    a()", "    m()"),
    ),
    "a line above upstream's new else": (
        function("if x:", "    a()"),
        function("if x:", "    a()", "    m()"),
        function("if x:", "    a()", "else:", "    t()"),
        function("if x:", "    a()", "    m()", "else:", "    t()"),
    ),
    "branches that exclude each other": tuple(
        function("if x == 'a':", "    a()", *(line for n in names for line in (f"elif x == '{n}':", f"    {n}()")))
        for names in ("", "m", "t", "tm")
    ),
    "the removal of a guard that upstream moved": tuple(
        function(*lines)
        for lines in (["a()", "b()", "assert x"], ["a()", "b()"], ["a()", "assert x", "b(1)"], ["a()", "b(1)"])
    ),
    "one of two equal statements each": tuple(
        function(*lines)
        for lines in (["s()", "a(0)", "s()", "z()"], ["a(1)", "s()", "z()"], ["s()", "a(0)", "z()"], ["a(1)", "z()"])
    ),
    "an import that moves past code": (
        "setup()\nimport a\nx = 1\n",
        "import a\nsetup()\nx = 1\n",
        "setup()\nimport a  # why\nx = 1\n",
        "import a  # why\nsetup()\nx = 1\n",
    ),
    "two runs of imports that upstream joined": (
        function("import a", "y = 1", "import b", "import c", "z()"),
        function("import a", "import m", "y = 1", "import b", "import c", "z()"),
        function("y = 1", "import a", "import b", "import c", "z()"),
        function("y = 1", "import a", "import m", "import b", "import c", "z()"),
    ),
    "a file without a last line feed": ("f(a=1)", "f(a=1, m=2)", "f(t=3, a=1)", "f(t=3, a=1, m=2)"),
    "definitions": tuple(
        "".join(f"def {n}():\n    return '{n}'\n\n\n" for n in names)[:-2] for names in ("a", "am", "at", "atm")
    ),
    "fields": tuple(function(*(f"{n}: int = 0" for n in names), head="class C:") for names in ("a", "am", "at", "atm")),
    "fields with docstrings": tuple(
        function(*(line for n in names for line in (f"{n}: int = 0", f'"""About {n}."""')), head="class C:")
        for names in ("a", "am", "at", "atm")
    ),
    "independent assignments": tuple(function(*(f"self.{n} = x" for n in names)) for names in ("a", "am", "at", "atm")),
    "registrations": tuple(
        function(*(f"x.add_argument('--{n}')" for n in names)) for names in ("a", "am", "at", "atm")
    ),
    "reformatted": ("y = g(a, 'b')\n", "y = g(a, 'b') + 1\n", 'y = g(\n    a,\n    "b",\n)\n', "y = g(a, 'b') + 1\n"),
    "re-indented": (
        function("a = 1", "b = 2", "return a"),
        function("a = 1", "c = 9", "b = 3", "return a"),
        function("with x:", "    a = 1", "    b = 2", "return a"),
        function("with x:", "    a = 1", "    c = 9", "    b = 3", "return a"),
    ),
    "re-indented around a long string": (
        function("a = 1", "return a"),
        function("a = '''\nkeep\n    this'''", "return a"),
        function("with x:", "    a = 1", "return a"),
        function("with x:", "    a = '''\nkeep\n    this'''", "return a"),
    ),
    "wrapped by the patch": (
        function("g(a=1)"),
        function("if x:", "    g(a=1)"),
        function("g(a=1, t=2)"),
        function("if x:", "    g(a=1, t=2)"),
    ),
    "one insertion contains the other": tuple(
        function("a()", *added, "z()") for added in ([], ["m()", "n()"], ["m()"], ["m()", "n()"])
    ),
    "a decorator above a changed signature": tuple(
        function("pass", head=head) for head in ("def f(a):", "@mine\ndef f(a):", "def f(a, t):", "@mine\ndef f(a, t):")
    ),
    "a header above a changed line": tuple(
        function(line, head=head)
        for head, line in (("with a:", "x"), ("with a, m:", "x"), ("with a:", "t"), ("with a, m:", "t"))
    ),
    "an import behind the patch's guard": tuple(
        function(f"a({argument})", *added, "z()")
        for argument in ("", "1")
        for added in ([], ["if not x:", "    return", "import optional", "optional.start()"])
    ),
    "an import behind upstream's guard": tuple(
        function("if not x:", f"    return {value}", *added, "z()")
        for value in (0, 1)
        for added in ([], ["import optional"])
    ),
    "a variable set ahead of an import": tuple(
        f"import os\n{added}{theirs}import torch\nx = 1\n"
        for theirs in ("", "import re\n")
        for added in ("", "os.environ['A'] = '1'\n")
    ),
    "an import at the end of a file": tuple(
        f"import a\nclass C:\n    x = {value}\n{added}" for value in (0, 1) for added in ("", "from b import needs_c\n")
    ),
    "a late import from another module": tuple(
        function(f"check({version})", f"from {module} import Recorder", "z()")
        for version in (1, 2)
        for module in ("old", "new")
    ),
    "a new docstring": tuple(f"{doc}import {name}\nx = 1\n" for name in "at" for doc in ("", '"""Why."""\n')),
    "a new first branch": (
        function("if x > 1:", "    a()"),
        function("if self.m:", "    m()", "elif x > 1:", "    a()"),
        function("if (x > 1):", "    a()"),
        function("if self.m:", "    m()", "elif (x > 1):", "    a()"),
    ),
    "the end of a block, and the line after it": tuple(
        function("if x:", f"    a({argument})", *added)
        for argument in ("", "1")
        for added in ([], ["    inner()", "outer()"])
    ),
    "a comment beside it": ("# old\nX = 1\n", "# old\nX = 2\n", "# new\nX = 1\n", "# new\nX = 2\n"),
}
# base, the patch's version, upstream's version, whether there is a proposal
UNCERTAIN = {
    "one value": ("X = 1\n", "X = 2\n", "X = 3\n", False),
    "one keyword, differently": ("f(a=1)\n", "f(a=1, k=2)\n", "f(a=1, k=3)\n", False),
    "one key, differently": ("D = {}\n", "D = {'k': 2}\n", "D = {'k': 3}\n", False),
    "one definition, differently": (
        "x = 1\n",
        "x = 1\ndef g():\n    return 2\n",
        "x = 1\ndef g():\n    return 3\n",
        False,
    ),
    "one entry replaced twice": ("L = ['a', 'b']\n", "L = ['a', 'm']\n", "L = ['a', 't']\n", False),
    "positional arguments": ("f(a)\n", "f(a, m)\n", "f(a, t)\n", False),
    "a record": tuple(function(f"return {items}") for items in ("a, b", "a, b, m", "a, b, t")) + (False,),
    "a shape": ("s = [n, k]\n", "s = [n, k, m]\n", "s = [n, k, t]\n", True),
    "list entries": ("L = ['a', 'z']\n", "L = ['a', 'm', 'z']\n", "L = ['a', 't', 'z']\n", True),
    "list entries far apart": tuple(
        f"L = [\n{''.join(f' {n},{chr(10)}' for n in names)}]\n" for names in ("abcdefgh", "mabcdefgh", "abcdefght")
    )
    + (True,),
    "rows of a table, in one place": tuple(f"T = {[(n, 1) for n in names]}\n" for names in ("az", "amz", "atz"))
    + (True,),
    "the fields of a record": ("R = ('a', 'b')\n", "R = ('m', 'b')\n", "R = ('a', 't')\n", True),
    "parameters": tuple(function("pass", head=f"def f(a{rest}):") for rest in ("", ", m=1", ", t=2")) + (True,),
    "the fields of a named tuple": tuple(
        function(*(f"{n}: int = 0" for n in names), head="class C(NamedTuple):") for names in ("a", "am", "at")
    )
    + (False,),
    "a field without a default below one with": tuple(
        function("a: int", *added, head="@dataclass\nclass C:") for added in ([], ["m: int"], ["t: int = 0"])
    )
    + (False,),
    "operands": tuple(function(f"if {test}:", "    a()") for test in ("x", "x and m", "t and x")) + (True,),
    "a test that upstream negated": (
        function("if x:", "    a()", "    b()", "    c()"),
        function("if x:", "    a()", "    b()", "    m()", "    c()"),
        function("if not x:", "    a()", "    b()", "    c()"),
        True,
    ),
    "branches that upstream swapped": (
        function("if x:", "    a()", "    b(1)", "else:", "    c()"),
        function("if x:", "    a()", "    b(2)", "else:", "    c()"),
        function("if x:", "    c()", "else:", "    a()", "    b(1)"),
        True,
    ),
    "an else below upstream's new elif": (
        function("if x:", "    a()"),
        function("if x:", "    a()", "else:", "    m()"),
        function("if x:", "    a()", "elif self.t:", "    t()"),
        True,
    ),
    "an elif, a branch apart from upstream's": tuple(
        function("if x:", "    a()", *(line for n in names for line in (f"elif self.{n}:", f"    {n}()")))
        for names in ("b", "mb", "bt")
    )
    + (True,),
    "an early return, a line apart": (
        function("a = 1", "unrelated = 0", "z = 2"),
        function("a = 1", "unrelated = 0", "self.m = 1", "z = 2"),
        function("a = 1", "if x:", "    return", "unrelated = 0", "z = 2"),
        True,
    ),
    "a new call of what upstream now awaits": (
        function("x.load()", "a = 1", "b = a", "z(b)", head="async def f(x):"),
        function("x.load()", "a = 1", "b = a", "z(b)", "x.load(2)", head="async def f(x):"),
        function("await x.load()", "a = 1", "b = a", "z(b)", head="async def f(x):"),
        False,
    ),
    **{
        f"an import that {what}": (
            "import math\n" + function("a()", "b()", "z()"),
            "import math\n" + function("a()", "b(math.pi)", "z()"),
            theirs,
            False,
        )
        for what, theirs in {
            "a variable shadows": "import math\n" + function("math = x.math", "a()", "b()", "z()"),
            "a function shadows": "import math\n" + function("a()", "b()", "z()") + "def math(): ...\n",
            "became local to a branch": function("if x:", "    import math", "a()", "b()", "z()"),
            "became another module": "import cmath as math\n" + function("a()", "b()", "z()"),
        }.items()
    },
    "a variable that both sides brought": (
        function("a()", "b()", "c()", "d()"),
        function("n = 1", "a()", "b()", "c()", "d(n)"),
        function("a()", "b()", "n = 2", "c(n)", "d()"),
        False,
    ),
    "a removal that upstream rewrote elsewhere": (
        function("a()", "b()", "assert x % 128 == 0"),
        function("a()", "b()"),
        function("validate(x)", "a()", "b()"),
        True,
    ),
    "a comment on code that is gone": (
        function("a()", "y = g(x)"),
        function("a()", "y = g(x)  # type: ignore"),
        function("a()"),
        False,
    ),
    "a docstring that both sides changed": tuple(function(f'"""{text}."""') for text in ("Old", "Mine", "Theirs"))
    + (True,),
    "a call that gained await": tuple(
        function(line, head="async def f(x):") for line in ("x.load()", "x.legacy()", "await x.load()")
    )
    + (False,),
    "deleted code": (function("a = 1", "return x"), function("a = 2", "return x"), function("return x"), False),
    "another callee": ("f(a=1)\n", "f(a=1, m=2)\n", "g(a=1)\n", True),
    "two calls in one place": tuple(function("a()", *added, "z()") for added in ([], ["mine()"], ["theirs()"]))
    + (True,),
    "an early return": tuple(
        function("a = 1", *added, "z = 2") for added in ([], ["self.m = 1"], ["if x:", "    return"])
    )
    + (True,),
    "a line that may fall under a new if": (
        function("a()", "z()"),
        function("a()", "mine()", "z()"),
        function("if x:", "    a()", "z()"),
        True,
    ),
    "one of several new branches": (
        function("silu(x)"),
        function("gelu(x) if self.gelu else silu(x)"),
        function("if self.silu:", "    silu(x)", "else:", "    raise ValueError"),
        True,
    ),
    "a wrapper that shares what upstream changed": (
        function("narrow(x, size)"),
        function("if len(x) != size:", "    narrow(x, size)"),
        function("narrow(x, self.loaded)"),
        False,
    ),
    "a copy of the call that upstream extended": (
        function("self.attend(query, key, value)"),
        function("if x:", "    self.attend(query, key, value, mine=1)", "else:", "    self.attend(query, key, value)"),
        function("self.attend(query, key, value, scale=2)"),
        False,
    ),
    "wrapped by both, differently": (
        function("g(x)"),
        function("with self.mine:", "    g(x)"),
        function("with self.theirs:", "    g(x)"),
        True,
    ),
    "a replacement that would run under another condition": (
        function("if not self.last:", "    send(x)", "    log(x)", "return x"),
        function("if not self.last:", "    send(x)", "    x = self.mine", "return x"),
        function("if self.last:", "    return x", "send(x)", "while not x.finished:", "    log(x)", "return x.empty"),
        True,
    ),
    "a bare return in another place": (
        function("send(x)", "return None"),
        function("send(x)", "return self.mine"),
        function("send(x)", "if not x.finished:", "    return None", "raise Done"),
        False,
    ),
    "a feature that upstream took in its own way": tuple(
        function("a()", *added, "z()")
        for added in ([], ["self.fast = x.fast and not x.slow"], ["self.fast = x.fast or x.slow"])
    )
    + (True,),
    "a restyled neighbour": ("L = [(A, s.a)]\n", "L = [(A, s.a), (M, s.m)]\n", "L = [(A, s.part.a)]\n", True),
    "self.x became buffers.x": (
        function("self.h.fill(x)", "z()"),
        function("self.h.fill(x)", "self.h.clamp()", "z()"),
        function("buffers.h.fill(x)", "z()"),
        False,
    ),
    "an enumeration's value": tuple(
        function(*members, head="class E(Enum):") for members in (["A = 1"], ["A = 1", "M = 2"], ["A = 1", "T = 2"])
    )
    + (False,),
}


@pytest.mark.parametrize("name", CERTAIN)
def test_certain(name):
    base, mine, theirs, expected = CERTAIN[name]
    by_lines = merge_lines(*(text.splitlines(True) for text in (base, mine, theirs)))
    assert "".join(by_lines.marked()) != expected
    carried = carry(base, mine, theirs)
    assert (carried.status, texts(carried.changes)) == ("resolved", {PATH: expected})


@pytest.mark.parametrize("name", UNCERTAIN)
def test_uncertain(name):
    base, mine, theirs, proposed = UNCERTAIN[name]
    carried = carry(base, mine, theirs)
    assert (carried.status, texts(carried.changes)) == ("conflict", {PATH: theirs})
    assert (carried.proposal is not None) == proposed


@pytest.mark.parametrize("gap", [[], [""]])
def test_new_lines_do_not_slip_behind_another_closing_bracket(gap):
    stock, formatted = ["a = f(x)", "b = (", "    g(x)", ")"], ["a = f(", "    x", ")", *gap, "b = g(x)"]
    carried = carry(function(*stock, "", "z()"), function(*stock, "m = b", "", "z()"), function(*formatted, "", "z()"))
    assert texts(carried.changes) == {PATH: function(*formatted, "m = b", "", "z()")}


def test_an_attribute_that_upstream_dropped_is_noticed_although_another_hunk_uses_it_too():
    def version(first, last, own):
        return function("a()", *first, "b()", "c()", "d()", *last, "z()") + function(*own, head="def g(self):")

    base = version([], ["y = 1"], ["self.accepted = 0"])
    mine = version(["print(self.accepted)"], ["y = 1", "w = self.accepted"], ["self.accepted = 0"])
    carried = carry(base, mine, version([], ["y = 2"], ["return 0"]))
    assert (carried.status, {reason for _, reason in carried.reasons}) == (
        "conflict",
        {"upstream no longer has `self.accepted`"},
    )


def test_only_the_real_conflict_is_left():
    base, mine, theirs = (
        f"from a import {names}\n{STAYER}X = {value}\n" for names, value in (("b", 1), ("b, m", "m"), ("b, t", 3))
    )
    carried = carry(base, mine, theirs)
    assert [(c.mine, c.theirs) for c in carried.merge.conflicts] == [(["X = m\n"], ["X = 3\n"])]
    assert carried.marked.lines[0] == "from a import b, t, m\n"


def test_other_files_merge_only_by_their_lines():
    resolved = carry("a # old\nninja\n", "a # old\n", "a # new\nninja\n", "requirements.txt")
    assert (resolved.status, texts(resolved.changes)) == ("resolved", {"requirements.txt": "a # new\n"})
    adjacent = carry("int a;\nint b;\n", "int a;\nlong b;\n", "long a;\nint b;\n", "k.cu")
    assert (adjacent.status, texts(adjacent.proposal)) == ("conflict", {"k.cu": "long a;\nlong b;\n"})


def test_a_proposed_entry_keeps_its_side_of_one_that_upstream_edited():
    base, mine, theirs, expected = (
        function(f"with {items}:", "    z()") for items in ("a(1), b()", "m(), a(1), b()", "a(2)", "m(), a(2)")
    )
    assert texts(carry(base, mine, theirs).proposal) == {PATH: expected}


def test_a_proposed_operand_keeps_upstreams_layout():
    base, mine, theirs = (f"y = a and {more}(b or c)  # why\n" for more in ("", "m and ", "t  and "))
    assert texts(carry(base, mine, theirs).proposal) == {PATH: "y = a and t and m  and (b or c)  # why\n"}


def test_upstreams_own_way_to_set_an_attribute_is_proposed_in_place_of_the_patchs():
    base, theirs = function("a(x)", "z(x)"), function("a(x)", "if not x.end:", "    x.end = x.last", "z(x)")
    mine = function("a(x)", "last = x.last", "if last and not x.end:", "    x.end = last", "z(x)")
    assert texts(carry(base, mine, theirs).proposal) == {PATH: theirs}


def test_an_alias_goes_below_its_target():
    target = "def by_sea(): ...\n"
    carried = carry("x = 1\n", f"x = 1\n{target}default = by_sea\n", f"x = 1\ndef other(): ...\n{target}")
    assert texts(carried.changes) == {PATH: f"x = 1\ndef other(): ...\n{target}default = by_sea\n"}


def test_generated_pairs_of_edits_merge_rightly_or_stop():
    seeds = tally(600)
    assert (seeds["wrong"], seeds["unstable"]) == ([], [])
    assert len(seeds["carried"]) >= 0.85 * 600
