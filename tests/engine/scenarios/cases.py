"""Runs several scenarios for the price of importing an engine once: each in a fork, with its own environment."""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

import torch


def each(cases):
    """``cases`` maps a label to ("module:function", environment, arguments); the result maps it to (value, log).

    The value of a case that raised is the text of its exception, marked by ``failed``.
    """
    from vllm.platforms import current_platform

    if current_platform.is_cpu():  # on a GPU, importing the worker would initialise CUDA, which forks cannot share
        importlib.import_module("vllm.v1.worker.cpu_worker")
    importlib.import_module("vllm.entrypoints.llm")
    return forked(cases)


def forked(cases):
    gc.freeze()  # starting an engine collects garbage about ten times
    results = {}
    for number, (label, case) in enumerate(cases.items()):
        result, log = Path(f"{number}.out").resolve(), Path(f"{number}.log").resolve()
        if (child := os.fork()) == 0:
            run_forked(*case, result, log)
        status = os.waitpid(child, 0)[1]
        value = torch.load(result, weights_only=False) if status == 0 else {"failed": f"wait status {status}"}
        results[label] = value, log.read_text(errors="replace")
    return results


def run_forked(scenario, env, arguments, result, log):
    status = 1
    try:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.environ.update(env)
        module, function = scenario.split(":")
        try:
            value = getattr(importlib.import_module(f"scenarios.{module}"), function)(**arguments)
        except Exception as error:
            traceback.print_exc()
            value = {"failed": f"{type(error).__name__}: {error}"}
        torch.save(value, result)
        sys.stdout.flush()
        status = 0
    finally:
        os._exit(status)
