"""The child process of ``harness.Engine.run``: ``child.py MODULE:FUNCTION JOB`` reads JOB.in and writes JOB.out."""

import importlib
import os
import sys
import traceback

import torch

if os.environ.get("FORKQ_TEST_CPU_SHIM"):  # outside main(), since the workers that vLLM spawns import this file too
    import cpu_shim  # noqa: F401


def main(scenario, job):
    module, function = scenario.split(":")
    arguments = torch.load(f"{job}.in", weights_only=False)
    torch.save(getattr(importlib.import_module(f"scenarios.{module}"), function)(**arguments), f"{job}.out")


if __name__ == "__main__":
    status = 0
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)  # an engine's own exit takes seconds, and hangs after a crash
