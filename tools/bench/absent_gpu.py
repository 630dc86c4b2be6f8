"""A Triton driver for a GPU that is not there. Kernels compile for it as usual, and a launch does nothing."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


class AbsentGpu:
    """Each architecture is a device, with a cache of its own. ``launches``, if it is a list, records the launches."""

    arch = 0
    launches: list[tuple[Any, ...]] | None = None
    utils = SimpleNamespace(
        load_binary=lambda name, *_: (name, name, 0, 0, 1024),  # module, function, registers, spills, most threads
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 30},
    )

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.arch, 32)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            if self.launches is not None:
                self.launches.append((metadata.hash, *arguments))

        return launch
