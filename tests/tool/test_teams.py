"""Pull requests: a branch in upstream's clone, a review of all that changed, and the workflow."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.tool.support import CORE, DEMO, HEADER, diff, git, invoke, make_wheel

TRIPLED = CORE.replace("*= 2", "*= 3")
USES_KERNEL = "from demo.forkq_kernels import fast\n"


def commit_all(folder, *options):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Save", *options)


@pytest.fixture
def clone(tmp_path):
    """Upstream's repository, which has moved on since the release."""
    folder = tmp_path / "clone"
    (folder / "demo").mkdir(parents=True)
    for path, text in DEMO.items():
        (folder / path).write_text(text)
    commit_all(folder)
    git(folder, "tag", "v1.0")
    (folder / "demo/core.py").write_text("# later\n" + CORE)
    commit_all(folder)
    return folder


def test_checkout_onto_makes_a_branch_with_authors_dates_and_kernels(demo, clone):
    demo.add("triple", diff("demo/core.py", CORE, TRIPLED), header=f"Date: Tue, 3 Mar 2026 10:00:00 +0100\n{HEADER}")
    demo.add("hook", diff("demo/__init__.py", "", USES_KERNEL), header="Description: Hook\n---\n")
    demo.kernel("fast.py", "")
    demo.kernel("other.py", "")
    commit_all(demo.root, "--author=Bo <bo@example.com>", "--date=2026-05-05T12:00:00+02:00")
    head = git(clone, "rev-parse", "HEAD")
    assert "2 commits on v1.0" in demo.run("checkout", "demo/1.0", "--onto", clone)
    assert git(clone, "log", "--reverse", "--format=%an|%aI|%B", "v1.0..forkq/demo/1.0").split("\n")[:-1] == [
        *("Ada|2026-03-03T10:00:00+01:00|Change something", "", "Because.", ""),
        *("Bo|2026-05-05T12:00:00+02:00|Hook", ""),
    ]
    assert git(clone, "show", "forkq/demo/1.0:demo/core.py") == TRIPLED
    assert git(clone, "ls-tree", "--name-only", "forkq/demo/1.0:demo/forkq_kernels").split() == [
        "__init__.py",
        "fast.py",
    ]
    assert (git(clone, "rev-parse", "HEAD"), git(clone, "status", "--short"), git(clone, "fsck")) == (head, "", "")
    assert "already" in demo.refused("checkout", "demo/1.0", "--onto", clone)
    assert "does not apply to HEAD" in demo.refused("checkout", "demo", "--onto", clone, "--branch=b", "--base=HEAD")
    assert "not the top of a git clone" in demo.refused("checkout", "demo", "--onto", clone / "demo")
    assert len(demo.json("checkout", "demo", "--onto", clone, "--branch=one", "--only=triple")["commits"]) == 1


def test_a_review_against_a_revision_covers_every_series_that_changed(demo):
    for version in ("2.0", "3.0", "4.0"):
        demo.pin(version)
    demo.add("hook", diff("demo/__init__.py", "", USES_KERNEL), "2.0")
    demo.kernel("fast.py", "A = 1\n")
    commit_all(demo.root)
    assert "No series changed" in demo.run("review", "--against", "HEAD")
    demo.change("triple", TRIPLED)
    demo.kernel("fast.py", "A = 2\n")
    shutil.rmtree(demo.root / "series/demo/4.0")
    reviews = demo.json("review", "--against", "HEAD")["reviews"]
    assert [review["series"] for review in reviews] == ["demo/1.0", "demo/2.0", "demo/4.0"]
    page = demo.run("review", "--against", "HEAD", "--format", "html")
    assert (page.count("<h1>"), page.count("<html")) == (3, 1)


def test_export_needs_no_series_inside_a_checkout(demo, monkeypatch):
    folder = demo.checkout()
    demo.run("export", status=2)
    (folder / "demo/core.py").write_text(TRIPLED)
    git(folder, "commit", "-qam", "Triple")
    monkeypatch.chdir(folder / "demo")
    invoke("export")
    assert demo.result() == TRIPLED


def test_init_ci_keeps_what_the_user_wrote(demo):
    (demo.root / ".dockerignore").write_text("mine")
    demo.run("init", "--ci")
    demo.run("init", "--ci")
    ignored = (demo.root / ".dockerignore").read_text().split()
    assert ignored[0] == "mine" and ignored.count("checkouts") == 1
    (demo.root / ".github/workflows/forkq.yml").write_text("mine")
    assert "would be overwritten" in demo.refused("init", "--ci")


def test_the_workflows_steps_check_review_and_watch_upstream(demo, tmp_path):
    demo.run("init", "--ci")
    commit_all(demo.root)
    demo.change("triple", TRIPLED)
    make_wheel(demo.wheels, "2.0", DEMO | {"demo/core.py": CORE.replace("*= 2", "**= 2")})
    workflow = (demo.root / ".github/workflows/forkq.yml").read_text()
    scripts = [step.partition("run:")[2].removeprefix(" |") for step in workflow.split("- name:")[2:]]
    summary = tmp_path / "summary"
    environment = os.environ | {"BASE": "HEAD", "GITHUB_STEP_SUMMARY": str(summary)}
    prelude = f'forkq() {{ "{sys.executable}" -m forkq "$@"; }}\n'
    runs = [
        subprocess.run(["bash", "-eo", "pipefail", "-c", prelude + script], cwd=demo.root, env=environment)
        for script in scripts
    ]
    assert [run.returncode for run in runs] == [0, 0, 3]
    assert "demo/1.0 against HEAD" in summary.read_text() and "would need a person" in summary.read_text()
