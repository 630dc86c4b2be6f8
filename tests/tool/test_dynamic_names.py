"""Names that a module supplies at run time. Python itself says which of them exist."""

import subprocess
import sys

import pytest

from forkq.base.tree import File, write_file
from forkq.check.soundness.modules import Modules
from tests.tool.support import code

RAISE = "    raise AttributeError(name)\n"
GETTER = "def __getattr__(name):\n    if name in TABLE:\n        return 1\n" + RAISE
TABLE = "TABLE = {'KNOWN': 1}\n"
ENVS = code("""
    import sys
    from typing import TYPE_CHECKING
    if TYPE_CHECKING:
        KNOWN: int = 1
        DECLARED: int = 1
    REMOVED = {"GONE": "Use KNOWN."}
    TABLE = {
        "KNOWN": lambda: 1,
        "LOCAL": lambda: sys.modules[__name__].KNOWN,
    }
    def __getattr__(name):
        if name in TABLE:
            return TABLE[name]()
        raise AttributeError(name)
""")
NAMES = ("KNOWN", "ADDED", "GONE", "DECLARED", "ABSENT")


def getter(*lines):
    return TABLE + "def __getattr__(name):\n" + "".join(f"    {line}\n" for line in lines)


def provided(source, plugin, folder):
    """The names that forkq allows, and those that Python finds."""
    sources = {"demo/__init__.py": "", "demo/envs.py": source, "demo/plugin.py": plugin}
    tree = {path: File(text.encode()) for path, text in sources.items()}
    for path, file in tree.items():
        write_file(folder / path, file)
    script = f"from demo import envs, plugin; print(*(name for name in {NAMES} if hasattr(envs, name)))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).split()
    return {name for name in NAMES if Modules(tree, "").provides("demo.envs", name)}, set(found)


@pytest.mark.parametrize(
    ("source", "plugin"),
    [
        (ENVS, ""),
        (ENVS, "from demo import envs\nknown = set(envs.TABLE)\n"),
        (ENVS, "from demo import envs\nTABLE = {}\nTABLE['ADDED'] = 1\n"),
        (ENVS, "from demo import envs\nenvs.TABLE['ADDED'] = int\n"),
        (ENVS, "from demo import envs\nTABLE = {}\nenvs.TABLE['ADDED'] = int\n"),
        (ENVS, "from demo.envs import TABLE as variables\nvariables.update(ADDED=int)\n"),
        (ENVS, "import demo.envs as variables\nvariables.ADDED = 1\n"),
        (ENVS, "import demo.envs\nsetattr(demo.envs, 'ADDED', 1)\n"),
        (ENVS, "from . import envs\nvars(envs)['ADDED'] = 1\n"),
        (ENVS, "envs = type('Other', (), {})\nenvs.ADDED = 1\nsetattr(envs, 'a'.upper(), 1)\n"),
        (ENVS, "from demo import envs\nenvs.TABLE = {'KNOWN': int, 'ADDED': int}\n"),
        ("KNOWN = 1\n", "from demo import envs\nenvs.ADDED = 1\n"),
        ("KNOWN = 1\nDECLARED: int\n", ""),
        ("from typing import TYPE_CHECKING\nif not TYPE_CHECKING:\n    KNOWN = 1\n", ""),
        ("TABLE = frozenset({'KNOWN'})\n" + GETTER, ""),
        (ENVS + "TABLE['ADDED'] = int\n", ""),
        (ENVS + "TABLE.update({'ADDED': int})\n", ""),
        (ENVS + "TABLE.setdefault('ADDED', int)\n", ""),
        (ENVS + "TABLE |= {'ADDED': int}\n", ""),
        ("TABLE = []\nTABLE.insert(0, 'ADDED')\nTABLE.append('KNOWN')\n" + GETTER, ""),
        (getter("if name not in TABLE:", RAISE, "globals()[name] = 1", "return 1"), ""),
        (getter("value = TABLE.get(name)", "if value is None:", RAISE, "return value"), ""),
        (getter("if value := TABLE.get(name):", "    return value", RAISE.strip()), ""),
        (getter("if name != 'KNOWN':", RAISE, "return 1"), ""),
        (getter("if name == 'KNOWN':", "    return 1", "elif name in globals():", "    return 2", "else:", RAISE), ""),
        ("import sys\nKNOWN = 1\ndef load(name, module):\n    sys.modules[name] = module\n", ""),
        ("'''It never calls exec(code).'''\nKNOWN = 1\n", ""),
    ],
)
def test_it_allows_exactly_what_python_finds(tmp_path, source, plugin):
    allowed, found = provided(source, plugin, tmp_path)
    assert allowed == found and "KNOWN" in found


@pytest.mark.parametrize(
    ("source", "plugin"),
    [
        (ENVS + "for key in ['added']:\n    TABLE[key.upper()] = int\n", ""),
        (ENVS + "def fill(table):\n    table['ADDED'] = int\nfill(TABLE)\n", ""),
        (ENVS + "other = TABLE\nother['ADDED'] = int\n", ""),
        (ENVS + "def fill():\n    global TABLE\n    TABLE = {'ADDED': int}\nfill()\n", ""),
        (ENVS, "from demo import envs\nmine = {'ADDED': int}\nenvs.TABLE.update(mine)\n"),
        (ENVS, "from demo import envs\nenvs.TABLE = {**envs.TABLE, 'ADDED': int}\n"),
        (ENVS, "from demo import envs\ntable: dict = envs.TABLE\ntable['ADDED'] = int\n"),
        (ENVS, "from demo import envs\ntable = getattr(envs, 'TABLE', None)\ntable['ADDED'] = int\n"),
        (ENVS, "from demo import envs\nenvs.__getattr__ = str\n"),
        (ENVS, "from demo import envs\nenvs.__dict__.update(ADDED=1)\n"),
        (ENVS, "from demo import envs\nfor key in ['ADDED']:\n    setattr(envs, key, 1)\n"),
        ("TABLE = {**dict(ADDED=1)}\n" + GETTER, ""),
        (getter("name = name.replace('ADDED', 'KNOWN')", "if name in TABLE:", "    return 1", RAISE.strip()), ""),
        (getter("value = TABLE.get(name)", "value = value or 2", "if value is None:", RAISE, "return 1"), ""),
        (getter("if TABLE.get(name, 2) is None:", RAISE, "return 1"), ""),
        (getter("if name.startswith('_'):", RAISE), ""),
        ("for name in ['ADDED']:\n    globals()[name] = 1\n", ""),
        ("globals().update(ADDED=1)\n", ""),
        ("def build(space):\n    space['ADDED'] = 1\n_globals = globals()\nbuild(_globals)\n", ""),
        ("space: dict = globals()\nspace['ADDED'] = 1\n", ""),
        ("exec('ADDED = 1')\n", ""),
        ("import sys\nsetattr(sys.modules[__name__], 'ADDED', 1)\n", ""),
        ("import sys\nsys.modules[__name__].ADDED = 1\n", ""),
        ("import sys\nsys.modules['demo.envs'].__dict__['ADDED'] = 1\n", ""),
        ("import sys\nclass Module:\n    ADDED = 1\nsys.modules[__name__] = Module()\n", ""),
    ],
)
def test_what_cannot_be_read_from_the_code_is_allowed(tmp_path, source, plugin):
    allowed, found = provided(source, plugin, tmp_path)
    assert "ADDED" in found and found <= allowed


FILES = {"demo/__init__.py": "", "demo/envs.py": ENVS, "demo/core.py": "from demo import envs\nrank = envs.LOCAL\n"}


def problems(user, path, after, status):
    user.pin(files=FILES).change("p", after, FILES[path], path)
    return [(p["patch"], p["message"]) for p in user.json("check", status=status)["series"][0]["problems"]]


@pytest.mark.parametrize(
    ("added", "status", "missing"),
    [
        ("envs.GONE\n", 1, "GONE"),
        ("envs.DECLARED\n", 1, "DECLARED"),
        ("try:\n    envs.GONE\nexcept AttributeError:\n    pass\n", 0, "GONE"),
        ("try:\n    envs.GONE\nexcept Exception:\n    pass\n", 1, "GONE"),
        ("getattr(print, 'GONE', None) or envs.GONE\n", 1, "GONE"),
        ("import typing\nif typing.TYPE_CHECKING:\n    pass\nelse:\n    envs.DECLARED\n", 1, "DECLARED"),
        ("'GONE' in envs.TABLE and envs.GONE\n", 0, None),
        ("hasattr(envs, 'GONE') and envs.GONE\n", 0, None),
        ("def f():\n    x: envs.DECLARED = 1\n    return x\n", 0, None),
    ],
)
def test_check_reports_a_variable_that_the_table_lacks(user, added, status, missing):
    found = problems(user, "demo/core.py", FILES["demo/core.py"] + added, status)
    assert found == ([("p.patch", f"demo.envs has no attribute {missing}")] if missing else [])


def test_check_reports_the_removal_of_a_variable_that_another_file_reads(user):
    found = problems(user, "demo/envs.py", ENVS.replace('"LOCAL"', '"RENAMED"'), 1)
    assert found == [("p.patch", "demo.envs has no attribute LOCAL")]
