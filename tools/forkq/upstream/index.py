"""Package indexes and downloads. Every network request but git's starts here."""

import logging
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import cast

import httpx2
from packaging.utils import InvalidSdistFilename, parse_sdist_filename
from packaging.version import InvalidVersion, Version
from rich import progress
from rich.console import Console
from unearth import Link, PackageFinder, collector
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher
from unearth.fetchers.sync import PyPIClient

from forkq.base import limits
from forkq.base.errors import ForkqError, redact
from forkq.upstream import cache, pipconfig
from forkq.upstream.pin import Artifact, SeriesName, wheel_series

_HINT = "Check the network and pip's settings (index-url, credentials, cert), then run the command again."
logging.getLogger("unearth").addHandler(logging.NullHandler())  # its warnings repeat our errors, with URLs


class Index:
    """The indexes and ``--find-links`` places of the user's pip settings."""

    def __init__(self) -> None:
        self.settings = pipconfig.read_settings()
        self.unreachable: list[str] = []

    @cached_property
    def urls(self) -> list[str]:
        if self.settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            return []
        main = self.settings.get("index-url") or PackageFinder().sources[0]["url"]
        return [main, *self.settings.get("extra-index-url", "").split()]

    @cached_property
    def client(self) -> PyPIClient:
        settings = self.settings
        try:
            context = httpx2.create_ssl_context()
            if "cert" in settings:
                context.load_verify_locations(Path(settings["cert"]).expanduser())
            if "client-cert" in settings:
                context.load_cert_chain(Path(settings["client-cert"]).expanduser())
            client = PyPIClient(
                trusted_hosts=settings.get("trusted-host", "").split(),
                verify=context,
                timeout=float(settings.get("timeout", 30)),
                proxy=settings.get("proxy"),
                follow_redirects=True,
            )
        except (OSError, ValueError, ssl.SSLError) as error:
            raise ForkqError(f"pip's cert, proxy or timeout setting cannot be used: {error}", _HINT) from None
        with_credentials = [*self.urls, *settings.get("find-links", "").split()]
        client.auth = MultiDomainBasicAuth(prompting=False, index_urls=with_credentials)
        return client

    def links(self, upstream: str) -> Iterator[tuple[Version, Link]]:
        """Every file of *upstream*, local places first."""
        places = [(place, True) for place in self.settings.get("find-links", "").split()]
        places += [(f"{url.rstrip('/')}/{upstream}/", False) for url in self.urls]
        for place, flat in places:
            for link in self._page(place, flat):
                name = wheel_series(link.filename) if link.is_wheel else _sdist_series(link.filename)
                if name and name.upstream == upstream:
                    yield name.version, link

    def _page(self, place: str, flat: bool) -> list[Link]:
        link = Link(place) if "://" in place else Link.from_path(Path(place).expanduser().absolute())
        if link.is_file:
            fetcher = cast(Fetcher, self.client)
            return list(collector.collect_links_from_location(fetcher, link, flat)) if link.file_path.exists() else []
        if link.is_wheel:
            return [link]
        try:
            with self._get(link.url, accept=", ".join(reversed(collector.SUPPORTED_CONTENT_TYPES))) as response:
                kind = response.headers.get("content-type", "")
                page = collector.IndexPage(Link(str(response.url)), response.read(), response.encoding, kind)
            return list((collector.parse_json_response if "json" in kind else collector.parse_html_page)(page))
        except ForkqError as error:
            self.unreachable.append(error.message)
        except (ValueError, AttributeError, TypeError):
            self.unreachable.append(f"{redact(place)} did not answer with a package index")
        return []

    def not_found(self, what: str) -> ForkqError:
        causes = "".join(f"; {cause}" for cause in dict.fromkeys(self.unreachable))
        return ForkqError(f"found no {what} through pip's settings{causes}", _HINT if causes else "Check the name.")

    def release(self, name: SeriesName, *, wheels: bool) -> list[Link]:
        """The wheels of one release, or its sdists."""
        found: dict[str, Link] = {}
        versions = set()
        for version, link in self.links(name.upstream):
            versions.add(version)
            if version == name.version:
                found.setdefault(link.filename, link)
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
        return max(versions, key=lambda version: (not version.is_prerelease, not version.local, version))

    def fetch(self, upstream: str, artifact: Artifact) -> None:
        """Bring a pinned file into the cache, from the first place that has it whole."""
        failure = None
        for _, link in self.links(upstream):
            if link.filename == artifact.filename:
                try:
                    self.download(link, artifact.sha256)
                    return
                except ForkqError as error:
                    failure = failure or error
        raise failure or self.not_found(artifact.filename)

    def download(self, link: Link, sha256: str | None = None) -> Artifact:
        if link.is_file:
            return cache.store_file(link.file_path, link.filename, sha256)
        for retries_left in range(2, -1, -1):
            try:
                return cache.store(link.filename, self._chunks(link), sha256)
            except _Interrupted:
                if not retries_left:
                    raise
                time.sleep(0.25)
        raise AssertionError("unreachable")

    def _chunks(self, link: Link) -> Iterator[bytes]:
        console = Console(stderr=True)
        columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
        with self._get(link.url_without_fragment, accept="*/*") as response:
            length = response.headers.get("content-length", "")
            size = int(length) if length.isdigit() else None
            limits.enforce(link.filename, size or 0, limits.ARCHIVE_BYTES)
            console.print(f"Downloading {link.filename}", markup=False, highlight=False, soft_wrap=True)
            with progress.Progress(*columns, console=console) as bar:
                task = bar.add_task("", total=size)
                for chunk in response.iter_bytes():
                    bar.advance(task, len(chunk))
                    yield chunk

    @contextmanager
    def _get(self, url: str, accept: str) -> Iterator[httpx2.Response]:
        shown = redact(url)
        headers = {"Accept": accept} | ({"Accept-Encoding": "identity"} if accept == "*/*" else {})
        try:
            with self.client.stream("GET", url, headers=headers) as response:
                status = f"{shown} answered {response.status_code} {response.reason_phrase}"
                if response.status_code in (401, 403):
                    raise ForkqError(
                        f"{status}: it wants other credentials", "Put them in pip's index-url or ~/.netrc."
                    )
                if response.status_code >= 400:
                    raise (_Interrupted if response.status_code >= 500 else ForkqError)(status, _HINT)
                yield response
        except httpx2.TimeoutException:
            raise _Interrupted(f"{shown} timed out", "Try again, or raise pip's timeout (PIP_TIMEOUT).") from None
        except (httpx2.RemoteProtocolError, httpx2.ReadError) as error:
            raise _Interrupted(f"the download of {shown} was cut off: {error}", "Run the command again.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ForkqError(f"cannot reach {shown}: {redact(str(error))}", _HINT) from None


class _Interrupted(ForkqError):
    """A failure that may not happen again."""


def stated_hash(link: Link) -> str | None:
    """The SHA-256 that an index or a URL's fragment gives for *link*."""
    return next((value.lower() for value in (link.hash_option or {}).get("sha256", ())), None)


def _sdist_series(filename: str) -> SeriesName | None:
    try:
        return SeriesName(*parse_sdist_filename(filename))
    except (InvalidSdistFilename, InvalidVersion):
        return None
