"""The merge rules on upstream's own changes between two releases, where the right result is known."""

import ast
import random
import subprocess
from collections import Counter
from itertools import islice

import pytest
from ruff import find_ruff_bin

from bench.planted_edits import outcomes
from forkq.base.tree import Edit, File
from forkq.merge.files import carry_edit
from forkq.merge.release import Release
from forkq.queue import Queue
from forkq.upstream.fetch import open_upstream
from tests.tool.support import ROOT

FILES = 80
# Backports that a merge by lines doubles.
AWKWARD = {
    "vllm/model_executor/models/minicpmo.py",
    "vllm/model_executor/models/transformers/fusers/moe.py",
    "vllm/third_party/deep_gemm/mega/__init__.py",
    "python/sglang/kernels/ops/attention/dsa/tilelang_kernel.py",
    "python/sglang/multimodal_gen/runtime/entrypoints/openai/video_api.py",
}


@pytest.fixture(scope="module", params=[("vllm/0.28.0", "vllm/0.35.0"), ("sglang/0.5.23", "sglang/1.0.1")], ids=str)
def edits(request):
    old, new = (open_upstream(Queue(ROOT).series(name).pin, ROOT).tree for name in request.param)
    paths = [path for path in sorted(old) if path.endswith(".py") and path in new]
    changed = [path for path in paths if old[path] != new[path] and len(old[path].data) < 30_000]
    chosen = random.Random(0).sample(changed, FILES) + sorted(AWKWARD.intersection(paths))
    return [Edit(path, old[path], new[path], path) for path in chosen]


def reformatted(file):
    command = [find_ruff_bin(), "format", "--isolated", "--line-length=60", "-"]
    return File(subprocess.run(command, input=file.data, capture_output=True, check=True).stdout, file.mode)


def program(file):
    """Its statements and imported names, without layout, docstrings and the order of imports."""
    tree, imported = ast.parse(file.data), set()

    class Strip(ast.NodeTransformer):
        def visit_Import(self, node):
            imported.update((getattr(node, "module", None), alias.name, alias.asname) for alias in node.names)

        visit_ImportFrom = visit_Import

        def visit_Delete(self, node):
            return ast.Delete([name for target in node.targets for name in getattr(target, "elts", [target])])

        def visit_JoinedStr(self, node):
            return node.values[0] if [type(part) for part in node.values] == [ast.Constant] else node

        def visit_Expr(self, node):
            return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    return ast.unparse(Strip().visit(tree)).splitlines(), imported


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_change_gives_its_own_result_on_either_side_of_it_reformatted(edits, side):
    """On `before`, every edit must find its place. On `after` it is a backport, and must add and remove nothing."""
    conflicts = 0
    for edit in edits:
        theirs = reformatted(getattr(edit, side))
        carried = carry_edit(edit, Release({edit.path: edit.before}, {edit.path: theirs}))
        if carried.status == "conflict":
            conflicts += 1
        else:
            assert program(carried.changes.get(edit.path, theirs)) == program(edit.after), edit.path
    assert conflicts < len(edits) / 4


def test_a_statement_planted_in_a_real_function_arrives_in_it_or_stops():
    old, new = (open_upstream(Queue(ROOT).series(name).pin, ROOT).tree for name in ("vllm/0.28.0", "vllm/0.35.0"))
    counts = Counter(outcome for outcome, _ in islice(outcomes(old, new, seed=1), 120))
    assert counts["misplaced"] == 0
    assert counts["arrived"] >= 80
