"""What forkq's commands cost, with a warm cache, on the shipped queue and on generated ones."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.measure import Cost, median, python_module, run

ROOT = Path(__file__).parents[2]
SERIES, PREVIOUS, OLDER = "vllm/0.35.0", "vllm/0.34.0", "vllm/0.28.0"
Rows = Iterator[tuple[str, Cost]]


def forkq(queue: Path, *arguments: object) -> list[str]:
    return python_module("forkq", "-C", queue, *arguments)


def empty(queue: Path, series: str) -> None:
    shutil.rmtree(queue / "diffs" / series)
    (queue / "series" / series / "series").write_text("")


def shipped(scratch: Path) -> Rows:
    build = forkq(ROOT, "wheels", SERIES, "--out", scratch / "dist")
    stock = json.loads(subprocess.check_output([*build, "--json"]))["wheels"][0]["upstream"]
    yield "forkq --help", median(python_module("forkq", "--help"))
    yield "forkq check", median(forkq(ROOT, "check", SERIES))
    yield "forkq wheels", median(build, before=lambda: shutil.rmtree(scratch / "dist"))
    unpack = run(python_module("wheel", "unpack", stock, "--dest", scratch / "unpacked"))
    pack = run(python_module("wheel", "pack", *(scratch / "unpacked").iterdir(), "--dest-dir", scratch / "dist"))
    total = Cost(
        unpack.seconds + pack.seconds, unpack.cpu_seconds + pack.cpu_seconds, max(unpack.megabytes, pack.megabytes)
    )
    yield "wheel unpack + wheel pack", total
    shutil.rmtree(scratch / "unpacked")
    site = scratch / "site"
    run(python_module("pip", "install", "--no-deps", "--no-compile", "--target", site, stock))
    apply, status, revert = (forkq(ROOT, name, "--site", site) for name in ("apply", "status", "revert"))
    yield "forkq apply", median(apply, before=lambda: run(revert))
    yield "forkq status", median(status)
    yield "forkq revert", median(revert, before=lambda: run(apply))
    copy = scratch / "shipped"
    for folder in ("series", "diffs", "kernels"):
        shutil.copytree(ROOT / folder, copy / folder)
    empty(copy, SERIES)
    refresh = forkq(copy, "refresh", OLDER, "--to", SERIES.partition("/")[2], "--dry-run")
    yield "forkq refresh", median(refresh, allowed=(0, 3))


def generated(scratch: Path) -> Rows:
    run(python_module("bench.queues", scratch, PREVIOUS, SERIES))
    version = SERIES.partition("/")[2]
    yield (
        "forkq refresh, 50 files",
        median(forkq(scratch / "vllm", "refresh", PREVIOUS, "--to", version, "--dry-run"), allowed=(0, 3)),
    )
    yield "forkq check, 100 patches on vLLM", median(forkq(scratch / "plain", "check"))
    yield "forkq check, 100 patches on vLLM, 20 profiles", median(forkq(scratch / "profiles", "check"))
    for size in (100, 1000):
        queue = scratch / str(size)
        yield f"forkq check, {size} patches", median(forkq(queue, "check", "big/1"))
        yield f"forkq wheels, {size} patches", median(forkq(queue, "wheels", "big/1"))
        yield (
            f"forkq refresh, {size} patches",
            median(forkq(queue, "refresh", "big/1", "--to", "2"), before=partial(empty, queue, "big/2")),
        )
    queue = scratch / "one-file"
    yield "forkq refresh, 500 patches to one file", run(forkq(queue, "refresh", "big/1", "--to", "2"))
    yield "forkq review, 500 patches to one file", run(forkq(queue, "review", "big/2", "--against", "big/1"))


def plot(costs: dict[str, Cost], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = [name for name in costs if "patches" not in name][::-1]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "forkq"}):
        figure = Figure(figsize=(7, 3), layout="constrained")
        axes = figure.subplots()
        colours = ["#2a7fd4" if name.startswith("forkq") else "#9aa0a6" for name in names]
        axes.bar_label(axes.barh(names, [costs[name].seconds for name in names], color=colours), fmt="%.2f", padding=3)
        axes.set_xlabel(f"seconds, on {SERIES}")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the times, as .svg or .png")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {sys.version.split()[0]}\n")
    print("| Command | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, cost in (row for rows in (shipped, generated) for row in rows(Path(scratch))):
            costs[name] = cost
            print(f"| {name} | {cost.seconds:.2f} | {cost.cpu_seconds:.2f} | {cost.megabytes:.0f} |", flush=True)
    speed_up = costs["wheel unpack + wheel pack"].seconds / costs["forkq wheels"].seconds
    print(f"\nwheels is {speed_up:.1f} times as fast as unpacking and packing (target: 10)")
    for name in ("check", "wheels", "refresh"):
        growth = costs[f"forkq {name}, 1000 patches"].seconds / costs[f"forkq {name}, 100 patches"].seconds
        print(f"{name} takes {growth:.1f} times as long for ten times the patches (target: at most 10)")
    plain = "forkq check, 100 patches on vLLM"
    growth = costs[f"{plain}, 20 profiles"].seconds / costs[plain].seconds
    print(f"check takes {growth:.1f} times as long with 20 profiles (target: at most 3)")
    print(f"the shipped series refreshes in {costs['forkq refresh'].seconds:.1f} s (target: 10)")
    peak = max(cost.megabytes for name, cost in costs.items() if name.endswith("one file"))
    print(f"500 patches to one file take {peak:.0f} MB (target: 400)")
    if options.plot:
        plot(costs, options.plot)


if __name__ == "__main__":
    main()
