"""What the Gluon kernels share. They are for Hopper alone; see ``Gpu.has_gluon``.

Each loads its operands through TMA into a ring of stages in shared memory, with one mbarrier for each stage.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.6 has only the second


def descriptor(matrix: Tensor, height: int, spare_rows: int = 0) -> TensorDescriptor:
    """For tiles of ``height`` rows and 128 columns. The storage must hold ``spare_rows`` more rows than the matrix."""
    layout = gl.NVMMASharedLayout(128, 8 * matrix.itemsize, rank=2)
    rows, columns = matrix.shape
    return TensorDescriptor(matrix, [rows + spare_rows, columns], list(matrix.stride()), [height, 128], layout)


@gluon.jit
def new_stages(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES, source.block_shape[0], 128], source.layout)


@gluon.jit
def new_barriers(STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=1)
    fence_async_shared()
    return barriers


@gluon.jit
def wait_for_stage(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    mbarrier.wait(barriers.index(step % barriers.shape[0]), step // barriers.shape[0] % 2)


@gluon.jit
def free_barriers(barriers: gl.shared_memory_descriptor) -> None:
    STAGES: gl.constexpr = barriers.shape[0]
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(barriers.index(stage))
