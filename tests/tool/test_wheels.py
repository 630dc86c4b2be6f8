import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

from tests.tool.support import CORE, DEMO, make_wheel

TRIPLED = CORE.replace("*= 2", "*= 3")
INSTALLERS = {
    "pip": ["pip", "install", "--no-deps", "--target"],
    "uv": ["uv", "pip", "install", "--offline", "--no-cache", "--no-deps", "--python", sys.executable, "--target"],
    "installer": ["installer", "--validate-record", "all", "--destdir"],
}


def dist_info(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(f"demo-{wheel.name.split('-')[1]}.dist-info/{name}").decode()


@pytest.mark.parametrize("installer", INSTALLERS)
def test_installers_take_it(user, tmp_path, installer):
    user.pin(files=DEMO | {"demo/old.py": "x = 1\n", "demo-1.0.data/scripts/tool": "#!python\n"})
    user.change("triple", TRIPLED)
    user.change("remove", None, "x = 1\n", "demo/old.py")
    (user.root / "kernels/fast.py").write_text("SPEED = 9\n")
    subprocess.run([sys.executable, "-m", *INSTALLERS[installer], tmp_path / "target", user.build()], check=True)
    (package,) = (path.parent for path in (tmp_path / "target").rglob("core.py"))
    assert (package / "core.py").read_text() == TRIPLED
    assert (package / "forkq_kernels/fast.py").read_text() == "SPEED = 9\n"
    assert not (package / "old.py").exists()
    assert len(list((tmp_path / "target").rglob("tool"))) == 1


def test_same_inputs_give_the_same_bytes_anywhere(demo, tmp_path):
    demo.change("triple", TRIPLED)
    first = demo.build()
    demo.root = shutil.copytree(demo.root, tmp_path / "elsewhere", copy_function=shutil.copy)
    (demo.root / "kernels/__pycache__").mkdir()
    (demo.root / "kernels/__pycache__/x.pyc").write_bytes(b"stale")
    second = demo.build("1.0", "--out", tmp_path / "out")
    assert (first.name, first.read_bytes()) == (second.name, second.read_bytes())


@pytest.mark.parametrize(("version", "start"), [("1.0", "1.0+forkq.1.h"), ("1.0+vendor", "1.0+vendor.forkq.1.h")])
def test_the_label(user, version, start):
    wheel = user.pin(version).build(version)
    labelled = parse_wheel_filename(wheel.name)[1]
    assert str(labelled).startswith(start)
    assert labelled in SpecifierSet("==1.0")
    assert f"\nVersion: {labelled}\n" in dist_info(wheel, "METADATA")


def test_the_manifest(demo):
    demo.change("triple", TRIPLED)
    manifest = json.loads(dist_info(demo.build(), "forkq.json"))
    assert (manifest["format"], manifest["series"], manifest["via"]) == (1, "demo/1.0", "wheel")
    assert [patch["name"] for patch in manifest["patches"]] == ["triple.patch"]
    assert list(manifest["files"]) == ["demo/core.py", "demo/forkq_kernels/__init__.py"]
    assert manifest["pin"]["artifacts"][0].keys() == {"filename", "sha256"}


def test_untouched_members_stay_compressed_as_they_were(demo):
    with zipfile.ZipFile(demo.build()) as built, zipfile.ZipFile(make_wheel(demo.wheels)) as stock:
        ours, theirs = built.getinfo("demo/core.py"), stock.getinfo("demo/core.py")
    assert (ours.compress_type, ours.compress_size, ours.CRC) == (
        zipfile.ZIP_DEFLATED,
        theirs.compress_size,
        theirs.CRC,
    )


def test_a_build_removes_only_what_it_supersedes(demo):
    first, other = demo.build(), demo.pin("2.0").build("2.0")
    (demo.root / "kernels/new.py").write_text("x = 1\n")
    second = demo.build()
    assert second != first
    assert set(first.parent.iterdir()) == {second, other}


def test_by_default_the_newest_series_is_built(demo):
    demo.pin("1.10").pin("1.9")
    assert [wheel["series"] for wheel in demo.json("wheels")["wheels"]] == ["demo/1.10"]
    assert len(demo.json("wheels", "--all")["wheels"]) == 3


def test_nothing_is_built_unless_every_series_passes(demo):
    demo.pin("2.0").change("bad", "x\n", "y\n", version="2.0")
    assert "bad.patch" in demo.refused("wheels", "--all")


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        (["--platform", "x86_64", "--python-version", "3.12"], "-2-cp38-abi3-manylinux_2_28_x86_64.whl"),
        (["--platform", "linux/arm64", "--python-version", "3.12"], "-cp312-cp312-manylinux_2_34_aarch64.whl"),
        (
            ["--platform", "manylinux_2_35_aarch64", "--python-version", "311"],
            "-cp311-cp311-manylinux_2_34_aarch64.whl",
        ),
    ],
)
def test_wheels_are_chosen_as_pip_would(user, options, ending):
    for tag in ("cp38-abi3-manylinux_2_28_x86_64", "2-cp38-abi3-manylinux_2_28_x86_64"):
        make_wheel(user.wheels, tag=tag)
    for python in ("cp311", "cp312"):
        make_wheel(user.wheels, tag=f"{python}-{python}-manylinux_2_34_aarch64")
    assert len(user.json("pin", "demo/1.0")["pin"]["artifacts"]) == 4
    assert "no pinned wheel fits" in user.refused("wheels", "--platform", "manylinux_2_28_aarch64")
    assert user.build("1.0", *options).name.endswith(ending)


def test_overrides_reach_the_metadata(user):
    stock = ["torch==2.11.0", 'Flash_Infer[jit]>=1; platform_system == "Linux"', "ninja", "numpy"]
    overrides = ["--override", "torch==2.13.0", "--override", "flash-infer>=2", "--override", "b12x"]
    user.pin("1.0", DEMO, *overrides, metadata="".join(f"Requires-Dist: {line}\n" for line in stock))
    pin = user.listing().with_name("pin.toml")
    pin.write_text(pin.read_text().replace("[overrides]\n", "[overrides]\nninja = false\n"))
    assert dist_info(user.build(), "METADATA").split("\n")[3:] == [
        "Requires-Dist: torch==2.13.0",
        'Requires-Dist: flash-infer[jit]>=2; platform_system == "Linux"',
        "Requires-Dist: numpy",
        "Requires-Dist: b12x",
        "",
        "About.",
        "",
    ]


def test_patches_use_the_repositorys_paths(user):
    user.run("pin", "sglang/1.0", "--wheel", make_wheel(user.wheels, name="sglang", files={"sglang/core.py": CORE}))
    user.run(
        "import",
        "sglang",
        "-",
        stdin="--- a/sglang/core.py\n+++ b/sglang/core.py\n@@ -1 +1 @@\n-def log(value):\n+def log(value=0):\n",
    )
    assert "+++ b/python/sglang/core.py" in (user.root / "diffs/sglang/1.0/change.patch").read_text()
    with zipfile.ZipFile(user.json("wheels")["wheels"][0]["path"]) as wheel:
        assert wheel.read("sglang/core.py").startswith(b"def log(value=0)")
