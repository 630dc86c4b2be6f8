"""``python -m <package>.forkq_kernels check | bench | tune``."""

import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        sys.exit(f"error: the kernels need {' and '.join(missing)}. Run this with the Python that runs the engine.")
    from .command.cli import main

    sys.exit(main())
