"""`import` of shell scripts, mod folders and replacement files."""

import re

import pytest

from tests.tool.support import CORE, DEMO, diff, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")
SITE = "/usr/local/lib/python3.12/dist-packages"
SED = "sed -i 's/= 2$/= 3/'"
BESIDE = {
    "fix.patch": diff("demo/core.py", CORE, TRIPLED),
    "rooted.patch": diff(f"{SITE[1:]}/demo/core.py", CORE, TRIPLED),
    "stale.patch": diff("demo/core.py", "a\nb\n", "a\nc\n"),
    "files/core.py": TRIPLED,
    "fix.py": f"from pathlib import Path\np = Path('{SITE}/demo/core.py')\np.write_text(p.read_text().replace('*= 2', '*= 3'))\n",
    "inner.sh": f"cat files/core.py > {SITE}/demo/core.py\n",
}
MODS = {
    "sed": f"{SED} {SITE}/demo/core.py",
    "variables": f'V=3.12\nROOT="${{ROOT:-$PREFIX/lib/python$V/site-packages}}"\n[ -d "$ROOT/demo" ]\n{SED} "$ROOT/demo/core.py"',
    "glob": f"{SED} /opt/*/lib/python3.*/site-packages/demo/core.py",
    "patch": f"patch -Np1 -d {SITE} < fix.patch",
    "patch from the root": "patch -p1 -d / < rooted.patch",
    "patch after a probe": f'patch -R --dry-run -f -p1 -d {SITE} -i "$PWD/fix.patch" >/dev/null || patch -p1 -d{SITE} -i "$PWD/fix.patch"',
    "git apply": f'MOD="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)"\ncd {SITE}\ngit apply "$MOD/fix.patch"',
    "cp": f"sudo cp -p files/core.py {SITE}/demo/",
    "another script": "./inner.sh",
    "python file": "python3 -u fix.py",
    "python heredoc": f"python3 - <<'PY'\n{BESIDE['fix.py']}PY",
    "import": "cat files/core.py > $(python -c 'import demo; print(demo.__path__[0])')/core.py",
    "getsitepackages": "cat files/core.py > $(python3 -c 'import site; print(site.getsitepackages()[0])')/demo/core.py",
    "sysconfig": "cat files/core.py > $(python3 -c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))')/demo/core.py",
    "pip show": "cat files/core.py > $(pip show demo | sed -n 's/^Location: //p')/demo/core.py",
}
GUARDED = "from pathlib import Path\nimport re\np = Path('demo/core.py')\nt = p.read_text()\n{}\np.write_text(t.replace('*= 2', '*= 3'))\n"


def folder(user, files, name="fix-total"):
    for path, text in files.items():
        (user.folder / name / path).parent.mkdir(parents=True, exist_ok=True)
        (user.folder / name / path).write_text(text)
    return user.folder / name


def mod(user, body):
    return folder(user, BESIDE | {"run.sh": f"#!/bin/bash\nset -e\n# Triple the total\n\n{body}\n"})


@pytest.mark.parametrize("name", MODS)
def test_however_a_mod_makes_its_edit(demo, name):
    before = snapshot(path := mod(demo, MODS[name]))
    assert "Executing" in demo.run("import", "demo/1.0", path)
    assert demo.result() == TRIPLED
    assert demo.patch("fix-total").read_text().startswith("Description: Triple the total\n")
    assert snapshot(path) == before


@pytest.mark.parametrize("target", ["demo/core.py", '"$1/core.py"'])
def test_a_lone_script_gets_the_folder_that_it_expects(demo, target):
    demo.run("import", "demo/1.0", demo.write("fix.sh", f"set -e\r\n{SED} {target}\r\n"))
    assert demo.result() == TRIPLED


@pytest.mark.parametrize(
    "body",
    [
        "cat files/core.py > {site}/demo/core.py",
        'cat files/core.py > "$ENGINE/core.py"',
        "cat files/core.py > $(find {site.parent} -name core.py)",
        f"{SED} $(cat where.txt)",
    ],
)
def test_the_real_installation_stays_untouched(demo, site, monkeypatch, body):
    monkeypatch.setenv("ENGINE", str(site / "demo"))
    folder(demo, {"where.txt": str(site / "demo/core.py")})
    before = snapshot(site)
    demo.run("import", "demo/1.0", mod(demo, body.format(site=site)))
    assert (snapshot(site), demo.result()) == (before, TRIPLED)


def test_a_write_that_reaches_a_real_installation_is_refused(demo, site):
    before = snapshot(site)
    body = f"cd {site.parent}/site-*/demo\n{SED} core.py"
    assert "outside demo" in demo.refused("import", "demo/1.0", mod(demo, body))
    assert snapshot(site) == before


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("exit 7", "status 7"),
        ("pip install other || true", "pip install other"),
        (f"cp fix.py {SITE}/hook.pth", "hook.pth"),
        (f"patch -f -p1 -d {SITE} < stale.patch >/dev/null || true", "did not apply"),
        (f"sed -i 's/gone = 1/gone = 2/' {SITE}/demo/core.py", "never found"),
        (f"F={SITE}/demo/core.py\nif grep -q 'gone = 1' $F; then sed -i 's/gone = 1/x/' $F; fi", "never found"),
        (f"python3 -c \"open('{SITE}/demo/core.py').read().replace('gone = 1', '')\"", "never found"),
        (f"echo '# in {SITE}' >> {SITE}/demo/core.py", "own path"),
    ],
)
def test_a_mod_that_goes_wrong_adds_no_patch(demo, body, cause):
    assert cause in demo.refused("import", "demo/1.0", mod(demo, f"{MODS['sed']}\n{body}"))


@pytest.mark.parametrize(
    "edit",
    [
        "if 'gone = 1' in t:\n    t = t.replace('gone = 1', 'x')",
        "def edit(t, old):\n    if old not in t:\n        return t\n    return t.replace(old, 'x')\nt = edit(t, 'gone = 1')",
        "if t.count('gone = 1') == 1:\n    t = t.replace('gone = 1', 'x')",
        "t = re.sub(r'gone = \\d', 'x', t)",
    ],
)
def test_an_edit_skipped_behind_a_guard_is_half_applied(demo, edit):
    assert "half-applied" in demo.refused("import", "demo/1.0", demo.write("s.py", GUARDED.format(edit)))


@pytest.mark.parametrize(
    "edit",
    [
        "t = t.replace('\\nlog(total)', '\\n    log(total)')",
        "if '# patched' in t:\n    raise SystemExit",
        "if 'gone = 1' in t:\n    t = t.replace('gone = 1', 'x')\nelif '*= 2' in t:\n    t = t.replace('*= 2', '*= 2')",
    ],
)
def test_searches_that_may_miss(demo, edit):
    demo.run("import", "demo/1.0", demo.write("s.py", GUARDED.format(edit)))
    assert demo.result() == TRIPLED


@pytest.mark.parametrize("prefix", ["", "demo/", "lib/site-packages/demo/"])
def test_replacement_files(demo, prefix):
    files = {f"{prefix}core.py": TRIPLED, "README.md": "How to mount it\n", "core.py.bak": CORE}
    assert "left out README.md" in demo.run("import", "demo/1.0", "--overlay", folder(demo, files))
    assert (demo.result(), demo.result("demo/__init__.py")) == (TRIPLED, "")


def test_replacement_files_keep_the_series_edits_and_may_be_new(demo):
    demo.change("triple", TRIPLED)
    demo.run(
        "import", "demo/1.0", "--overlay", folder(demo, {"core.py": CORE + "X = 1\n", "new.py": "x = 1\n"}, "demo")
    )
    assert (demo.result(), demo.result("demo/new.py")) == (TRIPLED + "X = 1\n", "x = 1\n")


def test_a_replacement_file_with_several_possible_places_is_refused(user):
    user.pin(files=DEMO | {"demo/other/core.py": CORE})
    assert "not clear" in user.refused("import", "demo/1.0", "--overlay", folder(user, {"core.py": TRIPLED}))


@pytest.mark.parametrize("name", ["core.py", "core_patched.py"])
def test_a_copy_of_an_upstream_file_is_not_executed(demo, tmp_path, name):
    output = demo.refused("import", "demo/1.0", demo.write(name, TRIPLED + f"open('{tmp_path}/ran', 'w')\n"))
    assert "--overlay" in output
    assert "Executing" not in output
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_is_not_a_whole_installation(demo):
    assert "--overlay" in demo.refused("import", "demo/1.0", "--site", folder(demo, {"demo/core.py": TRIPLED}))


@pytest.mark.parametrize(
    "script", ["-i -e 's/= 2$/= 3/' -e '{}'", "-Ei.bak 's/= 2$/= 3/; {}'", "--in-place '{}\ns/= 2$/= 3/'"]
)
def test_each_edit_of_a_sed_script_must_take_effect(demo, script):
    for missing in ("s/gone;long/x/", "/gone/d"):
        path = mod(demo, f"sed {script.format(missing)} {SITE}/demo/core.py")
        assert missing in demo.refused("import", "demo/1.0", path)
    demo.run("import", "demo/1.0", mod(demo, f"sed {script.format('s/total/amount/g')} {SITE}/demo/core.py"))
    assert demo.result() == TRIPLED.replace("total", "amount")


@pytest.mark.parametrize("step", [f"cp gone.py {SITE}/demo/", f"cat gone.py >> {SITE}/demo/core.py"])
def test_a_mod_that_goes_on_without_a_file_is_half_applied(demo, step):
    assert "half-applied" in demo.refused("import", "demo/1.0", mod(demo, f"set +e\n{step}\n{MODS['sed']}"))


@pytest.mark.parametrize(
    "guard",
    [
        f"if [ -f {SITE}/demo/{{}} ]; then :; fi",
        f'F={SITE}/demo/{{}}\nif [[ -n "$F" && ! -e "$F" ]]; then :; fi',
        f"(cd {SITE}/demo && test ! -r {{}}) || true",
        f"bash -c '[ ! -s {SITE}/demo/{{}} ]' || true",
        f"python3 -c \"import pathlib; pathlib.Path('{SITE}/demo/{{}}').exists()\"",
        f"cd {SITE}\npython3 -c \"import os; os.path.isfile('demo/{{}}')\"",
    ],
)
@pytest.mark.parametrize(("name", "lacking"), [("gone.py", True), ("core.py", False), ("core.py.orig", False)])
def test_a_module_that_a_mod_looks_for_in_vain_is_named(demo, guard, name, lacking):
    output = demo.run("import", "demo/1.0", mod(demo, f"{guard.format(name)}\n{MODS['sed']}"))
    assert (f"looked for demo/{name}" in output) == lacking
    assert demo.result() == TRIPLED


def test_a_module_that_a_script_creates_is_not_lacking(demo):
    edit = (
        "for q in map(p.with_name, ['new.py', 'gone.py']):\n    q.exists()\np.with_name('new.py').write_text('x = 1')"
    )
    output = demo.run("import", "demo/1.0", demo.write("s.py", GUARDED.format(edit)))
    assert re.findall(r"looked for (\S+),", output) == ["demo/gone.py"]


@pytest.mark.parametrize("name", ["core.py", "demo/core.py"])
def test_a_replacement_file_saved_on_windows_changes_only_its_edits(demo, name):
    path = folder(demo, {name: TRIPLED.replace("\n", "\r\n")})
    assert "CRLF" in demo.run("import", "demo/1.0", "--overlay", path)
    assert b"\r" not in demo.patch("fix-total").read_bytes()
    assert demo.result() == TRIPLED
