"""Building patched wheels from upstream's."""

import re
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from forkq.base.errors import ForkqError
from forkq.base.transaction import locked, replacing, sweep
from forkq.base.tree import Changes, File
from forkq.check import Checked, check_series
from forkq.queue import Series, manifest
from forkq.queue.manifest import Manifest
from forkq.queue.selection import WHOLE, Selection
from forkq.upstream.archive import WheelTree
from forkq.upstream.fetch import open_upstream
from forkq.upstream.metadata import Row, read_record, rewrite_metadata, stated_version, write_record
from forkq.upstream.tags import Target
from forkq.upstream.zipwriter import add_file, copy_member


@dataclass(frozen=True)
class Built:
    series: str
    path: Path
    upstream: Path | None  # the stock wheel, in the cache
    removed: list[Path]


def prepare(series: Series, target: Target, *, from_source: bool, selection: Selection = WHOLE) -> Checked:
    """Check *series* against the artifact that its wheel will be made from."""
    pin = series.pin
    if from_source and pin.source == "wheel":
        hint = f"Run `forkq pin {series.name} --sdist --replace`, or pin a commit with --git."
        raise ForkqError(f"--from-source needs a source pin, and {series.name} pins wheels", hint)
    if pin.source != "wheel" and not from_source:
        hint = "Add --from-source. It runs upstream's own build, which can take hours."
        raise ForkqError(f"{series.name} pins upstream's source, not a wheel", hint)
    if from_source and target != Target():
        raise ForkqError("a source build is for this machine", "Leave out --platform and --python-version.")
    artifact = None if from_source else target.choose(pin.artifacts)
    return check_series(series, open_upstream(pin, series.queue.root, artifact), selection=selection).require()


def build(checked: Checked, out: Path, *, isolated: bool = True, keep_version: bool = False) -> Built:
    stock = checked.stack.upstream.tree
    if isinstance(stock, WheelTree):
        path, removed = _write(checked, stock, checked.site_changes(), out, keep_version)
        return Built(str(checked.series.name), path, stock.file, removed)
    from forkq.outputs.sourcebuild import build_from_source

    with tempfile.TemporaryDirectory(prefix="forkq-") as scratch:
        compiled = build_from_source(checked.stack, Path(scratch), isolated=isolated)
        wheel = WheelTree(compiled, compiled.name, checked.series.pin.source_prefix)
        prefix = checked.series.pin.source_prefix
        changed = {path: wheel[path] for path in checked.stack.tree.net_changes() if path in wheel}
        files: Changes = {path.removeprefix(prefix): file for path, file in (changed | checked.kernel_files()).items()}
        path, removed = _write(checked, wheel, files, out, keep_version)
    return Built(str(checked.series.name), path, None, removed)


def labelled(version: Version, label: str) -> str:
    """*version* with *label* after any local label that it has. Unlike ``.post1``, it still satisfies ``==``."""
    return f"{version}{'.' if version.local else '+'}{label}"


def _write(
    checked: Checked, stock: WheelTree, files: Changes, out: Path, keep_version: bool
) -> tuple[Path, list[Path]]:
    described = checked.manifest(files, "wheel")
    name, in_filename, *tags = stock.label.split("-")
    versions = [stated_version(stock.info("METADATA")), checked.series.name.version, Version(in_filename)]
    same_release = [v for v in versions if v and Version(v.public) == Version(Version(in_filename).public)]
    release = next((v for v in same_release if v.local), Version(in_filename))  # a vendor's label may be in only one
    if keep_version:  # the label goes into the build tag, which also makes installers prefer this wheel to upstream's
        version, stock_build = str(same_release[0]), parse_wheel_filename(stock.label)[2]
        tags = [f"{stock_build[0] + 1 if stock_build else 1}{described.label.replace('.', '_')}", *tags[-3:]]
    else:
        version = labelled(release, described.label)
    path = out / "-".join([name, version, *tags])
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        sweep(out)
        with replacing(path) as stream:
            _repack(stream, stock, f"{name}-{version}", files, checked, described)
        superseded = _superseded(path, [name, str(release), *tags[-3:]], described)
        for other in superseded:
            other.unlink()
    return path, superseded


def _superseded(path: Path, parts: Sequence[str], described: Manifest) -> list[Path]:
    """Other builds of the same release and selection for the same machines."""
    ending = f".{described.selection['label']}" if described.selection else ""
    in_version = rf"[+.]forkq\.\d+\.h[0-9a-f]+{re.escape(ending)}(-\d[^-]*)?"
    in_build_tag = rf"-\d+forkq_\d+_h[0-9a-f]+{ending.replace('.', '_')}"
    name, version, *tags = map(re.escape, parts)
    pattern = re.compile(rf"{name}-{version}({in_version}|{in_build_tag})-{'-'.join(tags)}")
    return [other for other in sorted(path.parent.iterdir()) if other != path and pattern.fullmatch(other.name)]


def _repack(
    stream: BinaryIO, stock: WheelTree, stem: str, files: Changes, checked: Checked, described: Manifest
) -> None:
    pin = checked.series.pin
    folders = {stock.dist_info: f"{stem}.dist-info", stock.data_folder: f"{stem}.data"}
    members = {path.removeprefix(pin.source_prefix): member.filename for path, member in stock.paths.items()}
    written = {members.get(path, path): file for path, file in files.items()}
    metadata = rewrite_metadata(stock.info("METADATA"), pin.overrides, stem.partition("-")[2])
    written[f"{stock.dist_info}/METADATA"] = File(metadata)
    written[f"{stock.dist_info}/{manifest.FILENAME}"] = File(described.to_bytes())
    written |= {f"{stock.dist_info}/RECORD{signature}": None for signature in ("", ".jws", ".p7s")}
    recorded = read_record(stock.info("RECORD"))
    rows = []
    with zipfile.ZipFile(stream, "w") as archive, stock.file.open("rb") as source:
        for old in sorted({**stock.members, **written}, key=lambda name: name.startswith(f"{stock.dist_info}/")):
            top, slash, rest = old.partition("/")
            new = folders.get(top, top) + slash + rest
            if old not in written:
                member, row = stock.members[old], recorded.get(old)
                copy_member(archive, new, source, member)
                trusted = row and row.hash.startswith("sha256=") and row.size == str(member.file_size)
                rows.append(row._replace(path=new) if row and trusted else Row.of(new, stock.read(member).data))
            elif file := written[old]:
                add_file(archive, new, file)
                rows.append(Row.of(new, file.data))
        record = f"{stem}.dist-info/RECORD"
        add_file(archive, record, File(write_record([*rows, Row(record)])))
