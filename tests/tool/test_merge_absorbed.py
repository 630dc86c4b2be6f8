"""Edits that upstream has taken, whole or in part, are not made twice."""

import pytest

from tests.tool.merging import PATH, carry, function, texts


@pytest.mark.parametrize(
    "theirs",
    ["X = 1\ny = g(a, k=2)\n", "X = 1\ny = g(\n    a,\n    k=2,\n)\n", "X = 1\ny = g(a, t=1, k=2)\n"],
)
def test_absorbed(theirs):
    assert carry("X = 1\ny = g(a)\n", "X = 1\ny = g(a, k=2)\n", theirs).status == "upstream"


@pytest.mark.parametrize("head", ["if on_cuda():", "with self.lock:"])
@pytest.mark.parametrize(
    "body",
    [
        ["release(x)"],
        [
            "pointer = x.data_ptr()",
            "code = release(pointer)",
            "if code.value:",
            "    log.warning(self.rank, code, 'a')",
        ],
    ],
)
def test_a_wrapper_that_upstream_took_is_not_added_twice(head, body):
    wrapped = [head, *(f"    {line}" for line in body)]
    base, mine = function(*body, "self.done = 1"), function(*wrapped, "self.done = 1")
    assert carry(base, mine, function(*wrapped, "self.done = 2")).status == "upstream"
    assert carry(base, mine, function("x.sync()", *wrapped, "self.done = 1")).status == "upstream"


@pytest.mark.parametrize("rest", ["z()", "z(1)"])
def test_a_move_that_upstream_took_deletes_nothing(rest):
    steps = [f"step_{number}(x)" for number in range(4)]
    base, mine = function("self.queue = []", *steps, "y()", "z()"), function(*steps, "self.queue = []", "y()", "z()")
    for theirs in (mine, mine.replace("= []", "= [ ]"), mine.replace("step_0(x)", "step_0( x )")):
        assert carry(base, mine, theirs.replace("z()", rest)).status == "upstream"


def test_lines_that_upstream_put_elsewhere_are_not_doubled_in_silence():
    added = [f"self.{name}_descale = layer.{name}_scale.expand(shape)" for name in "qkv"]
    steps = [f"step_{number}(x)" for number in range(8)]
    theirs = function(*steps, "if x:", *(f"    {line}" for line in added))
    carried = carry(function(*steps), function(steps[0], *added, *steps[1:]), theirs)
    assert (carried.status, texts(carried.proposal)) == ("conflict", {PATH: theirs})


@pytest.mark.parametrize("head", ["", "class Layer:\n"])
@pytest.mark.parametrize("new", ["logger = init_logger(__name__)", "eps: float = 1e-6", "register(A)", "def f(): ..."])
def test_a_short_statement_is_not_doubled_when_the_rest_is_in_doubt(head, new):
    def module(*lines):
        return head + "".join(f"{'    ' * bool(head)}{line}\n" for line in lines)

    rest = [f"x{number} = {number}" for number in range(9)]
    mine, theirs = module(new, *rest, "x8 = 80"), module(*rest[:4], new, *rest[4:])
    carried = carry(module(*rest), mine, theirs)
    right = module(*rest[:4], new, *rest[4:], "x8 = 80")
    assert texts(carried.proposal or carried.changes) == {PATH: right}


def test_a_function_that_upstream_took_whole_is_not_edited_again():
    def module(first, limit):
        return function(*first, "y = x", "return y") + "\n\n" + "".join(f"x{i} = {i}\n" for i in range(9)) + limit

    base, mine = module(["x()", "x()"], "LIMIT = 1\n"), module(["x()", "x()", "x()"], "LIMIT = 1\nLIMIT = 2\n")
    theirs = module(["x( )", "x()", "x()"], "LIMIT = 1\n")
    carried = carry(base, mine, theirs)
    assert texts(carried.proposal or carried.changes) == {PATH: theirs + "LIMIT = 2\n"}


def test_a_statement_that_the_patch_itself_repeats_stays():
    rest = "".join(f"x{number} = {number}\n" for number in range(9))
    base, mine = f"reset()\n{rest}", f"reset()\n{rest}reset()\n"
    carried = carry(base, mine, base.replace("x3 = 3", "x3 = 30"))
    assert (carried.status, texts(carried.changes)) == ("clean", {PATH: mine.replace("x3 = 3", "x3 = 30")})


def test_absorbed_code_with_a_late_import_is_not_added_twice():
    added = ["m = x + 1", "import optional", "optional.start(m)"]
    assert carry(*(function(*lines) for lines in (["a()"], ["a()", *added], ["a(1)", *added]))).status == "upstream"


def test_a_definition_that_upstream_put_elsewhere_is_not_added_twice():
    new, rest = "def new():\n    return 1\n", "".join(f"x{i} = {i}\n" for i in range(9))
    assert carry(rest, rest + new, new + rest).status == "upstream"


def test_a_commented_function_that_upstream_took_whole_needs_no_person():
    base, mine = function("a = old(x)", "check(a)", "return a"), function("# Why.", "b = new(x, 1)", "return b")
    assert carry(base, mine, mine.replace("(x, 1)", "(x,1)")).status == "upstream"
