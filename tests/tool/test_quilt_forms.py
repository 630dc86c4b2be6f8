"""Series that quilt pushes, in forms that forkq does not write itself."""

import gzip

from tests.tool.support import CORE, DEMO, HEADER, diff, make_wheel

TRIPLED = CORE.replace("*= 2", "*= 3")


def test_dev_null_for_an_empty_file(demo):
    demo.change("fill", "a = 1\n", None, "demo/__init__.py")
    assert demo.result("demo/__init__.py") == "a = 1\n"


def test_a_compressed_patch_stays_compressed(demo):
    text = HEADER + diff("demo/core.py", CORE, TRIPLED)
    demo.patch("p").with_suffix(".patch.gz").write_bytes(gzip.compress(text.encode()))
    demo.listing().write_text("p.patch.gz\n")
    make_wheel(demo.wheels, "2.0", DEMO)
    demo.run("refresh", "demo/1.0", "--to", "2.0")
    assert gzip.decompress(demo.patch("p", "2.0").with_suffix(".patch.gz").read_bytes()).decode() == text
