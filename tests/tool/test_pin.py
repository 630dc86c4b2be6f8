"""Pins and series files as people save them, and archives that misbehave."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from forkq.base import limits
from tests.tool.support import CORE, DEMO, invoke, make_wheel

TRIPLED = CORE.replace("*= 2", "*= 3")
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: f"  # indented\n\n{text}\n\t# last".encode(),
    "stray spaces": lambda text: "".join(f" {line} \t\n" for line in text.splitlines()).encode(),
    "spelling": lambda text: (
        text.replace('"1.0"', '"v1.0 "').replace('upstream = "demo"', 'upstream = "Demo"').encode()
    ),
}


def edit_pin(user, old, new):
    pin = user.listing().with_name("pin.toml")
    assert old in pin.read_text()
    pin.write_text(pin.read_text().replace(old, new))


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(demo, way):
    demo.change("triple", TRIPLED)
    expected = demo.build().name
    for path in (demo.listing(), demo.listing().with_name("pin.toml")):
        path.write_bytes(SAVED[way](path.read_text()))
    assert demo.build().name == expected


@pytest.mark.parametrize("name", ["Demo/v1.0", " demo/1.0/", "series/demo/1.0", "demo==1.0", "demo/1.0.0", "demo"])
def test_names_as_people_type_them(demo, name):
    assert demo.run("check", name) == "demo/1.0: ok\n"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2", "Upgrade forkq"),
        ('"1.0"', "1.0", "`version` must be text"),
        ('"1.0"', "1.0.0", "not valid TOML"),
        ('"1.0"', '"2.0"', "lies in the folder of demo/1.0"),
        ("revision", "revison", "did you mean `revision`"),
        ('package = "demo"', 'package = "../x"', "import name"),
        ('source_prefix = ""', 'source_prefix = "../"', "source_prefix"),
        ('filename = "', 'filename = "../', "plain file name"),
        ('sha256 = "', 'sha256 = "x', "64 hex digits"),
        ("path = ", 'url = "--upload-pack=touch x"\npath = ', "not a URL"),
        ("path = ", 'url = "https://ada:secret@example.com/x"\npath = ', "credentials"),
        ('"wheel"', '"git"', "full commit hash"),
        ("[[artifacts]]", '[overrides]\ntorch = "--index-url x"\n[[artifacts]]', "not a requirement"),
        ("[[artifacts]]", '[overrides]\ntorch = "==1\\nName: x"\n[[artifacts]]', "one line"),
    ],
)
def test_a_wrong_pin(demo, old, new, cause):
    edit_pin(demo, old, new)
    output = demo.refused("check")
    assert cause in output
    assert "secret" not in output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("../../x.patch\n", "outside"),
        ("/etc/passwd\n", "outside"),
        ("a.patch -x\n", "unknown option"),
        ("a.patch\na.patch\n", "twice"),
        ("<<<<<<< HEAD\n", "conflict marker"),
        ("#" * 2 * limits.MIB, "larger than the limit"),
        ("".join(f"{number}\n" for number in range(limits.PATCHES + 1)), "limit of 10000 patches"),
    ],
    ids=lambda text: text[:16],
)
def test_a_wrong_series_file(demo, text, cause):
    demo.listing().write_text(text)
    assert cause in demo.refused("check")


def test_a_huge_patch_or_a_link_out_of_the_queue(demo, tmp_path):
    demo.add("p", "")
    with demo.patch("p").open("r+b") as stream:
        stream.truncate(limits.PATCH_BYTES + 1)
    assert "larger than the limit of 32 MiB" in demo.refused("check")
    demo.patch("p").rename(tmp_path / "outside")
    demo.patch("p").symlink_to(tmp_path / "outside")
    assert "outside the queue" in demo.run("check", status=1)


def test_a_pinned_file_is_cached_and_recorded_by_relative_path(demo, tmp_path):
    assert 'path = "../wheels/demo-1.0-py3-none-any.whl"' in demo.listing().with_name("pin.toml").read_text()
    shutil.rmtree(demo.wheels)
    demo.build()
    shutil.rmtree(tmp_path / "cache")
    assert "neither in the cache nor at" in demo.refused("wheels")
    make_wheel(demo.wheels, files=DEMO | {"demo/x.py": ""})
    assert "wrong hash" in demo.refused("wheels")


def test_a_damaged_cache_heals(demo, tmp_path):
    (cached,) = filter(Path.is_file, (tmp_path / "cache").glob("*/*.whl"))
    cached.write_bytes(b"damaged")
    assert demo.result() == CORE


def test_pinning_again(demo, tmp_path):
    demo.change("triple", TRIPLED)
    demo.pin()
    other = make_wheel(tmp_path / "other", files=DEMO | {"demo/x.py": ""})
    assert "--replace" in demo.refused("pin", "demo/1.0", "--wheel", other)
    demo.run("pin", "demo/1.0", "--wheel", other, "--replace")
    assert (demo.result(), demo.result("demo/x.py")) == (TRIPLED, "")


def test_what_cannot_be_pinned(demo, tmp_path):
    assert "wheel of demo/1.0, not of demo/2.0" in demo.refused("pin", "demo/2.0", "--wheel", make_wheel(demo.wheels))
    assert "there is no release demo/9; the newest are 1.0" in demo.refused("pin", "demo/9")
    assert "has no sdist" in demo.refused("pin", "demo/1.0", "--sdist")
    assert "not a series name" in demo.refused("pin", "../x/1.0")
    assert "not a version" in demo.refused("pin", "demo/main")
    assert "damaged" in demo.refused("pin", "demo/3", "--wheel", demo.write("demo-3-py3-none-any.whl", "text"))
    assert "neither a git URL" in demo.refused("pin", "demo/3", "--git=--upload-pack=x", "--rev", "main")
    assert "not a commit" in demo.refused("pin", "demo/3", "--git", tmp_path, "--rev=--upload-pack=x")
    built = demo.build()
    assert "patched already" in demo.refused("pin", f"demo/{built.name.split('-')[1]}", "--wheel", built)


@pytest.mark.parametrize(("name", "mode"), [("../x.py", 0o100644), ("/x.py", 0o100644), ("demo/link", 0o120777)])
def test_a_wheel_cannot_leave_the_tree(user, name, mode):
    wheel = make_wheel(user.wheels)
    with zipfile.ZipFile(wheel, "a") as archive:
        member = zipfile.ZipInfo(name)
        member.external_attr = mode << 16
        archive.writestr(member, "../../x")
    assert name in user.refused("pin", "demo/1.0")


@pytest.mark.parametrize(
    "members",
    [
        {"demo-1.0/../x": None},
        {"demo-1.0/link": "/etc"},
        {"demo-1.0/demo/link": "../../x"},
        {"demo-1.0/here": ".", "demo-1.0/up": "here/.."},
        {"demo-1.0/link": "demo", "demo-1.0/link/x.py": None},
    ],
)
def test_an_sdist_cannot_leave_the_tree(user, members):
    user.wheels.mkdir()
    with tarfile.open(user.wheels / "demo-1.0.tar.gz", "w:gz") as archive:
        for name, target in {"demo-1.0/demo/__init__.py": None, **members}.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (tarfile.SYMTYPE, target) if target else (tarfile.REGTYPE, "")
            archive.addfile(member, io.BytesIO())
    assert "Do not use this file" in user.refused("pin", "demo/1.0", "--sdist")


def test_the_queue_is_found_from_below_and_else_is_the_shipped_one(demo, tmp_path, monkeypatch):
    assert "vllm/0.35.0" in invoke("list").output
    assert "read-only" in invoke("pin", "demo/1.0", status=1).output
    assert "not a queue" in invoke("-C", tmp_path, "list", status=1).output
    assert "a queue already" in demo.refused("init")
    monkeypatch.chdir(demo.root / "kernels")
    assert invoke("list").output == "demo/1.0 (wheel, 0 patches)\n"
