"""Whole weights against exllamav3's own CUDA reconstruction, which is compiled here and takes about a minute."""

import importlib.util
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from bench.exl3_weights import random_layer
from forkq_kernels.exl3 import decode, reconstruct
from forkq_kernels.exl3.dequantize import dequantize
from forkq_kernels.exl3.format import CODEBOOKS, rates
from forkq_kernels.exl3.linear import linear
from forkq_kernels.exl3.packed import Packed

pytestmark = pytest.mark.gpu

BINDING = """
#include <torch/library.h>
#include "reconstruct.cuh"

TORCH_LIBRARY(exllamav3_reference, library) {
    library.def("q", [](at::Tensor out, at::Tensor trellis, double bits, bool mcg, bool mul1) {
        reconstruct(out, trellis, bits, mcg, mul1);
    });
    library.def("weight",
        [](at::Tensor out, at::Tensor trellis, at::Tensor suh, at::Tensor svh, double bits, bool mcg, bool mul1) {
            reconstruct_had_slice(out, trellis, suh, svh, bits, mcg, mul1, 0);
        });
}
"""


def build(folder):
    """Uses an installed exllamav3, without importing it, or else downloads one."""
    from torch.utils.cpp_extension import load

    if spec := importlib.util.find_spec("exllamav3"):
        package = Path(spec.origin).parent
    else:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "-d", folder, "exllamav3==1.6.5"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder)
        package = folder / "exllamav3"
    sources = package / "exllamav3_ext/quant"
    (folder / "binding.cpp").write_text(BINDING)
    load(
        "exllamav3_reference",
        [str(folder / "binding.cpp"), str(sources / "reconstruct.cu")],
        extra_include_paths=[str(sources)],
        build_directory=str(folder),
        is_python_module=False,
    )
    return torch.ops.exllamav3_reference


@pytest.fixture(scope="module")
def exllamav3(tmp_path_factory):
    return build(tmp_path_factory.mktemp("exllamav3"))


@pytest.mark.parametrize(("bits", "codebook"), [(bits, name) for name in CODEBOOKS for bits in rates(name)])
def test_whole_weights(exllamav3, bits, codebook):
    torch.manual_seed(0)
    layer = random_layer(512, 768, bits, codebook, "cuda")
    trellis, suh, svh = layer["trellis"], layer["suh"], layer["svh"]
    kind = bits, codebook == "mcg", codebook == "mul1"
    q, theirs = torch.empty(2, 512, 768, dtype=torch.float16, device="cuda")
    exllamav3.q(q, trellis, *kind)
    exllamav3.weight(theirs, trellis, suh, svh, *kind)
    assert torch.equal(decode(trellis, codebook), q)

    dequantized = theirs.new_empty(768, 512)
    dequantize(trellis, suh, svh, codebook, dequantized)
    packed = Packed.single(trellis, suh, svh, codebook)
    product = torch.cat([linear(rows, packed) for rows in torch.eye(512, device="cuda").half().split(64)])
    for ours in (reconstruct(trellis, suh, svh, codebook).T, dequantized.T, product):
        assert (ours.float() - theirs).norm() / theirs.float().norm() < 2e-3  # theirs is rounded to fp16 at each step
