"""Finding releases in package indexes, and downloading their files."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from packaging.utils import InvalidSdistFilename, parse_sdist_filename
from packaging.version import InvalidVersion, Version
from rich import progress
from rich.console import Console
from unearth import Link, collector
from unearth.fetchers import Fetcher
from unearth.fetchers.sync import PyPIClient

from forkq.base import limits
from forkq.base.errors import ForkqError, redact
from forkq.upstream import cache
from forkq.upstream.client import HINT, Client, Forbidden, NotFound
from forkq.upstream.pin import Artifact, SeriesName, wheel_series

_PAGE_BYTES = 256 * limits.MIB
logging.getLogger("unearth").addHandler(logging.NullHandler())  # its warnings repeat our errors, with URLs


class Index:
    """The indexes and ``--find-links`` places of the user's pip settings."""

    def __init__(self) -> None:
        self.client = Client()
        self.unreachable: list[str] = []  # why places did not answer; one that merely lacks the project did
        self.refusals: list[str] = []  # from extra indexes, which may mean that they lack the project

    def links(self, upstream: str) -> Iterator[tuple[Version, Link]]:
        """Every file of *upstream*, local places first."""
        places = [(place, True) for place in self.client.settings.get("find-links", "").split()]
        places += [(f"{url.rstrip('/')}/{upstream}/", False) for url in self.client.index_urls]
        for place, flat in places:
            for link in self._page(place, flat):
                name = wheel_series(link.filename) if link.is_wheel else _sdist_series(link.filename)
                if name and name.upstream == upstream:
                    yield name.version, link

    def _page(self, place: str, flat: bool) -> list[Link]:
        link = Link(place) if "://" in place else Link.from_path(Path(place).expanduser().absolute())
        if link.is_file:
            fetcher = cast(Fetcher, PyPIClient(verify=False, trust_env=False))  # it reads only local files
            return list(collector.collect_links_from_location(fetcher, link, flat)) if link.file_path.exists() else []
        if link.is_wheel:
            return [link]
        try:
            answer = self.client.read(link.url, _PAGE_BYTES, ", ".join(reversed(collector.SUPPORTED_CONTENT_TYPES)))
            page = collector.IndexPage(Link(answer.url), answer.content, answer.encoding, answer.content_type)
            parse = collector.parse_json_response if "json" in answer.content_type else collector.parse_html_page
            return list(parse(page))
        except NotFound:
            pass
        except Forbidden as error:
            extra_indexes = tuple(f"{url.rstrip('/')}/" for url in self.client.index_urls[1:])
            (self.refusals if place.startswith(extra_indexes) else self.unreachable).append(error.message)
        except ForkqError as error:
            self.unreachable.append(error.message)
        except (ValueError, AttributeError, TypeError):
            self.unreachable.append(f"{redact(place)} did not answer with a package index")
        return []

    def not_found(self, what: str) -> ForkqError:
        causes = "".join(f"; {cause}" for cause in dict.fromkeys(self.unreachable + self.refusals))
        return ForkqError(
            f"found no {what} through pip's settings{causes}",
            HINT if causes else "Check the name, and pip's index-url.",
        )

    def release(self, name: SeriesName, *, wheels: bool) -> list[Link]:
        """The wheels of one release, or its sdists."""
        found: dict[str, Link] = {}
        versions = set()
        for version, link in self.links(name.upstream):
            versions.add(version)
            if version == name.version:
                found.setdefault(link.filename, link)
        if found and self.unreachable:  # a pin made now could lack platforms for good
            print(f"warning: {name} may have more files: {self.unreachable[0]}", file=sys.stderr)
        if links := [link for _, link in sorted(found.items()) if link.is_wheel == wheels]:
            return links
        if found:
            hint = "Pin its source with --sdist." if wheels else "Pin its repository with --git URL --rev REV."
            raise ForkqError(f"{name} has no {'wheel' if wheels else 'sdist'}", hint)
        if versions and not self.unreachable:
            newest = ", ".join(map(str, sorted(versions)[-5:]))
            raise ForkqError(f"there is no release {name}; the newest are {newest}", "A private build needs --wheel.")
        raise self.not_found(f"release {name}")

    def latest(self, upstream: str) -> Version:
        versions = {version for version, link in self.links(upstream) if not link.is_yanked}
        if not versions:
            raise self.not_found(f"release of {upstream}")
        if self.unreachable:
            raise ForkqError(f"cannot tell the latest release of {upstream}: {self.unreachable[0]}", HINT)
        return max(versions, key=lambda version: (not version.is_prerelease, not version.local, version))

    def fetch(self, upstream: str, artifact: Artifact) -> None:
        """Bring a pinned file into the cache, from the first place that has it whole."""
        failure: ForkqError | None = None
        for _, link in self.links(upstream):
            if link.filename == artifact.filename:
                try:
                    self.download(link, artifact.sha256)
                    return
                except ForkqError as error:
                    failure = failure or error
        if not (failure or self.unreachable or self.refusals):
            raise NotFound(self.not_found(artifact.filename).message)
        raise failure or self.not_found(artifact.filename)

    def download(self, link: Link, sha256: str | None = None) -> Artifact:
        if link.is_file:
            return cache.store_file(link.file_path, link.filename, sha256)
        return self.client.retrying(lambda: cache.store(link.filename, self._chunks(link), sha256))

    def _chunks(self, link: Link) -> Iterator[bytes]:
        console = Console(stderr=True)
        columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
        with self.client.get(link.url_without_fragment, accept="*/*") as response:
            length = response.headers.get("content-length", "")
            size = int(length) if length.isdigit() else None
            limits.enforce(link.filename, size or 0, limits.ARCHIVE_BYTES)
            console.print(f"Downloading {link.filename}", markup=False, highlight=False, soft_wrap=True)
            with progress.Progress(*columns, console=console) as bar:
                task = bar.add_task("", total=size)
                for chunk in response.iter_bytes():
                    bar.advance(task, len(chunk))
                    yield chunk


def stated_hash(link: Link) -> str | None:
    """The SHA-256 that an index or a URL's fragment gives for *link*."""
    return next((value.lower() for value in (link.hash_option or {}).get("sha256", ())), None)


def _sdist_series(filename: str) -> SeriesName | None:
    try:
        return SeriesName(*parse_sdist_filename(filename))
    except (InvalidSdistFilename, InvalidVersion):
        return None
