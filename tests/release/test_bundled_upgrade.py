"""A copy of the queue that forkq 0.1.0 shipped, with its whole-file patches and flat kernels, keeps working."""

import json
import zipfile
from pathlib import Path

from tests.released import Released
from tests.tool.support import invoke


def test_a_queue_from_its_init_bundled_checks_and_builds_the_same_files(scratch):
    (scratch / "code").mkdir()
    released, queue = Released(scratch / "code"), scratch / "queue"
    released.run("-C", queue, "init", "--bundled")
    assert invoke("-C", queue, "check").output == released.run("-C", queue, "check")
    arguments = ("-C", queue, "wheels", "vllm", "--json", "--out")
    reports = [released.run(*arguments, scratch / "old"), invoke(*arguments, scratch / "new").stdout]
    old, new = (Path(json.loads(report)["wheels"][0]["path"]) for report in reports)
    assert old.name == new.name
    assert package_files(old) == package_files(new)


def package_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {member.filename: member.CRC for member in archive.infolist() if member.filename.startswith("vllm/")}
