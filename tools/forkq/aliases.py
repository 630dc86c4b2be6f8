"""Keeps the module names of forkq 0.1.0 importable: ``forkq.pin`` is the very module ``forkq.upstream.pin``."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDERS = {
    "base": "errors git limits syntax text transaction tree",
    "patch": "diff header placement reader",
    "upstream": "archive cache fetch fingerprints index metadata pin pipconfig snapshot tags zipwriter",
    "queue": "apply manifest pinning seriesfile",
    "check": "soundness",
    "outputs": "checkout export install sourcebuild wheel",
}
ALIASES = {f"forkq.{name}": f"forkq.{folder}.{name}" for folder, names in _FOLDERS.items() for name in names.split()}


def _current_name(name: str) -> str | None:
    top = ".".join(name.split(".")[:2])
    return ALIASES[top] + name.removeprefix(top) if top in ALIASES else None


class AliasImporter:
    """A finder and loader for ``sys.meta_path``. It imports a module only when its old name is asked for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _current_name(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(str(_current_name(module.__name__)))
