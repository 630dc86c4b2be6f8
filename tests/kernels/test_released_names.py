"""A user may keep the patches of an earlier forkq release beside today's kernels."""

import shutil
import subprocess
import sys
import zipfile

from tests.tool.conftest import demo, isolated, user  # noqa: F401  (fixtures)
from tests.tool.support import CORE, ROOT

# Every name that the patches and the manual of the first release take from the kernels.
RELEASED = """
from demo.forkq_kernels import block_fp8, checkpoint, hybrid_fp8, int8_head
from demo.forkq_kernels.block_fp8 import check_weight, matmul, unrotate_matmul
from demo.forkq_kernels.checkpoint import from_metadata, read_headers
from demo.forkq_kernels.exl3 import decode, deepseek_v4, reconstruct
from demo.forkq_kernels.exl3.deepseek_v4 import EXPERT_NAMES, output_slices, stored_names
from demo.forkq_kernels.exl3.experts import ACTIVATIONS, routed_experts
from demo.forkq_kernels.exl3.format import TILE, Exl3Error
from demo.forkq_kernels.exl3.headers import SUFFIXES, Catalog, Layer, read_catalog
from demo.forkq_kernels.exl3.linear import linear
from demo.forkq_kernels.exl3.packed import Packed, Run
from demo.forkq_kernels.exl3.shards import Cut, Lookup, Member, Shard, cut_members, padded
from demo.forkq_kernels.hybrid_fp8 import HybridCheckpoint, find, read
from demo.forkq_kernels.int8_head import DTYPES, Int8Head, exact_linear, quantize, warm_up
from demo.forkq_kernels.inverse_rope import inverse_rope

int8_head.linear
"""


def test_released_imports_pass_the_check_and_run_from_the_wheel(demo, tmp_path):  # noqa: F811
    shutil.copytree(ROOT / "kernels", demo.root / "kernels", dirs_exist_ok=True)
    demo.change("released", RELEASED + CORE)
    assert demo.run("check") == "demo/1.0: ok\n"
    with zipfile.ZipFile(demo.build()) as wheel:
        wheel.extractall(tmp_path / "site")
    subprocess.run([sys.executable, "-c", "import demo.core"], cwd=tmp_path / "site", check=True)

    (demo.root / "kernels/checkpoint.py").unlink()
    assert "there is no module demo.forkq_kernels.checkpoint" in demo.refused("check")
