"""`import` of patch scripts, and of an edited installation."""

import pytest

from tests.tool.support import CORE, DEMO, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")
ENGINE = {
    "demo/__init__.py": "import a_torch_that_is_not_installed\n",
    "demo/deep/__init__.py": "raise SystemExit('imported')\n",
    "demo/deep/core.py": "import a_torch_that_is_not_installed\nclass Layer: ...\n" + CORE,
}
IMPORTS = "import argparse, glob, importlib.metadata, importlib.util, inspect, os, shutil, site, subprocess, sys\n"
START = f'"""Triple the total.\n\nTwo is too few.\n"""\n{IMPORTS}from pathlib import Path\n'
EDIT = "\npath = Path(path)\nshutil.copy2(path, f'{path}.bak')\npath.write_text(path.read_text().replace('*= 2', '*= 3'))\n"
FINDERS = {
    "dist-packages": "path = '/usr/local/lib/python3.12/dist-packages/demo/deep/core.py'\nassert os.path.exists(path)",
    "joined": "path = os.path.join('/opt/env', 'lib/python3.10', 'site-packages', 'demo/deep/core.py')",
    "glob": "(path,) = glob.glob('/opt/*/lib/python3.*/site-packages/demo/deep/core.py')",
    "path glob": "path = next(Path('/usr/local/lib').glob('python3.*/dist-packages/demo')) / 'deep/core.py'",
    "getsitepackages": "path = site.getsitepackages()[0] + '/demo/deep/core.py'",
    "relative": "path = 'demo/deep/core.py'",
    "find_spec": "path = importlib.util.find_spec('demo.deep.core').origin",
    "import": "import demo\nassert demo.__version__ == importlib.metadata.version('demo')\npath = demo.__path__[0] + '/deep/core.py'",
    "deep import": "import demo.deep.core\npath = demo.deep.core.__file__",
    "class": "from demo.deep.core import Layer\npath = inspect.getfile(Layer)",
    "child python": "path = subprocess.check_output([sys.executable, '-c', 'from demo.deep import core; print(core.__file__)'], text=True).strip()",
    "package argument": "path = Path(sys.argv[1], 'deep', 'core.py')",
    "site argument": "path = Path(sys.argv[1], 'demo', 'deep', 'core.py')",
    "file argument": "path = sys.argv[1]  # deep/core.py",
    "option": "p = argparse.ArgumentParser()\np.add_argument('--root', required=True)\npath = p.parse_args().root + '/deep/core.py'",
}
TARGET = "path = Path('/x/site-packages/demo/core.py')\n"


@pytest.mark.parametrize("finder", FINDERS)
def test_however_a_script_finds_its_target(user, finder):
    script = user.pin(files=ENGINE).write("patch_total.py", START + FINDERS[finder] + EDIT)
    output = user.run("import", "demo/1.0", script)
    assert "Executing" in output
    assert "left out demo/deep/core.py.bak" in output
    assert user.result("demo/deep/core.py") == ENGINE["demo/deep/core.py"].replace("*= 2", "*= 3")
    assert user.patch("patch-total").read_text().startswith("Description: Triple the total.\n Two is too few.\nOrigin:")


def test_a_script_sees_the_earlier_patches_and_may_use_other_programs(demo):
    demo.change("triple", TRIPLED)
    script = demo.write("s.py", START + "os.system('sed -i s/=.3/=\\\\ 4/ /opt/lib/site-packages/demo/core.py')")
    demo.run("import", "demo/1.0", script)
    assert demo.result() == CORE.replace("*= 2", "*= 4")


def test_arguments_can_be_given(demo):
    script = demo.write("s.py", START + "assert sys.argv[1] == '--go'\npath = sys.argv[2]" + EDIT)
    demo.run("import", "demo/1.0", script, "--arg=--go", "--arg", "{package}/core.py")
    assert demo.result() == TRIPLED


def test_the_real_installation_stays_untouched(demo, site, monkeypatch):
    (site / "other").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))
    before = snapshot(site)
    stray = f"try:\n    Path('{site}/other/x.py').write_text('x')\nexcept OSError:\n    pass\n"
    assert "outside demo" in demo.refused("import", "demo/1.0", demo.write("s.py", START + stray + TARGET + EDIT))
    demo.run("import", "demo/1.0", demo.write("s.py", f"{START}path = '{site}/demo/core.py'{EDIT}"))
    assert snapshot(site) == before
    assert demo.result() == TRIPLED


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("print('applied')", "changed nothing"),
        (TARGET + EDIT + "raise ValueError('no anchor')", "ValueError: no anchor"),
        (TARGET + EDIT + "path.write_text(path.read_text().replace('an old anchor', 'x'))", "half-applied"),
        (TARGET + EDIT + "print('WARNING: anchor not found, skipping')", "half-applied"),
        (TARGET + EDIT + "path.with_name('__init__.py').write_text('')", "half-applied"),
        (TARGET + EDIT + "import time; time.sleep(60)", "hangs"),
        (TARGET + EDIT + "import demo\nPath(demo.__path__[0]).with_name('hook.pth').write_text('')", "hook.pth"),
        ("def broken(:", "not valid Python"),
    ],
)
def test_a_script_that_goes_wrong_adds_no_patch(demo, body, cause):
    timeout = ["--timeout", "1"] if cause == "hangs" else []
    output = demo.refused("import", "demo/1.0", demo.write("s.py", START + body), *timeout)
    assert cause in output
    assert "Traceback" not in output


def test_an_edited_installation(demo, site):
    assert "no changes" in demo.refused("import", "demo/1.0", "--site", site)
    for name, text in {"core.py": TRIPLED, "new.py": "x = 1\n", "core.py.orig-1": CORE, "core.py.rej": "x"}.items():
        (site / "demo" / name).write_text(text)
    demo.run("import", "demo/1.0", "--site", site, "--name", "edits")
    assert [line for line in demo.patch("edits").read_text().splitlines() if line.startswith("+++")] == [
        "+++ b/demo/core.py",
        "+++ b/demo/new.py",
    ]


@pytest.mark.parametrize("applied", [False, True])
def test_an_installation_adds_to_the_series_whether_or_not_it_had_it(demo, site, applied):
    demo.change("triple", TRIPLED)
    if applied:
        demo.run("apply", "--site", site)
    (site / "demo/core.py").write_text((site / "demo/core.py").read_text() + "X = 1\n")
    demo.run("import", "demo/1.0", "--site", site / "demo")
    assert demo.result() == TRIPLED + "X = 1\n"


def test_an_installation_of_another_release(user, site):
    assert "holds demo/1.0, not demo/2.0" in user.pin("2.0", DEMO).refused("import", "demo/2.0", "--site", site)
