from pathlib import Path

import vllm
from vllm.forkq_kernels.adapters.vllm.int8_head_readers import reads_head_weight


def head_readers():
    """The models that the adapter finds to read the head's weight, without the patch's list."""
    root = Path(vllm.__file__).parent
    packages = ("vllm.model_executor.models", "vllm.models")
    names = (f"{name}.{path.stem}" for name in packages for path in root.joinpath(*name.split(".")[1:]).iterdir())
    return sorted(filter(reads_head_weight, names))
