"""HTTP with the user's pip settings: proxy, certificates, credentials, timeout and retries."""

import os
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import NamedTuple, TypeVar

import httpx2
from unearth import PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.utils import parse_netloc

from forkq.base import limits
from forkq.base.errors import ForkqError, redact
from forkq.upstream import pipconfig

HINT = "Check the network and pip's settings (index-url, proxy, credentials, cert), then run the command again."
T = TypeVar("T")


class NotFound(ForkqError):
    """The server answered that it has no such page."""


class Forbidden(ForkqError):
    """The server refused a request that had no credentials. Object stores say this of a missing page too."""


class _Transient(ForkqError):
    """A failure that may not happen again."""


class Page(NamedTuple):
    url: str
    content: bytes
    encoding: str | None
    content_type: str


class Client:
    def __init__(self) -> None:
        self.settings = pipconfig.read_settings()

    @cached_property
    def index_urls(self) -> list[str]:
        if self.settings.get("no-index", "").lower() in ("1", "true", "yes", "on", "y", "t"):
            return []
        main = self.settings.get("index-url") or PackageFinder().sources[0]["url"]
        return [main, *self.settings.get("extra-index-url", "").split()]

    @cached_property
    def session(self) -> httpx2.Client:
        places = [*self.index_urls, *self.settings.get("find-links", "").split()]
        return httpx2.Client(
            transport=_Transport(self.settings),
            auth=_Auth(prompting=False, index_urls=places),
            timeout=self._number("timeout", 30),
            follow_redirects=True,
            trust_env=False,  # the transport reads the environment, for each URL
        )

    def _number(self, setting: str, default: float) -> float:
        try:
            return max(float(self.settings.get(setting, default)), 0)
        except ValueError:
            raise ForkqError(f"pip's {setting} setting is not a number", "`pip config debug` shows it.") from None

    def retrying(self, action: Callable[[], T]) -> T:
        """The result of *action*, which is repeated as pip repeats a request: at once, then after growing pauses."""
        attempt = 0
        while True:
            try:
                return action()
            except _Transient:
                if attempt >= self._number("retries", 5):
                    raise
            time.sleep(min(0.25 * 2**attempt, 30) if attempt else 0)
            attempt += 1

    def read(self, url: str, limit: int, accept: str = "text/plain, */*") -> Page:
        def once() -> Page:
            content = bytearray()
            with self.get(url, accept) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    limits.enforce(redact(url), len(content), limit)
            return Page(str(response.url), bytes(content), response.encoding, response.headers.get("content-type", ""))

        return self.retrying(once)

    @contextmanager
    def get(self, url: str, accept: str) -> Iterator[httpx2.Response]:
        shown = redact(url)
        headers = {"Accept": accept} | ({"Accept-Encoding": "identity"} if accept == "*/*" else {})
        try:
            with self.session.stream("GET", url, headers=headers) as response:
                code, status = response.status_code, f"{shown} answered {response.status_code} {response.reason_phrase}"
                if code in (401, 403):
                    anonymous = code == 403 and "authorization" not in response.request.headers
                    kind = Forbidden if anonymous else ForkqError
                    raise kind(f"{status}: it wants other credentials", "Put them in the URL or in ~/.netrc.")
                if code >= 400:
                    raise (NotFound if code == 404 else _Transient if code >= 500 or code == 429 else ForkqError)(
                        status, HINT
                    )
                yield response
        except httpx2.TimeoutException:
            raise _Transient(f"{shown} timed out", "Try again, or raise pip's timeout (PIP_TIMEOUT).") from None
        except (httpx2.RemoteProtocolError, httpx2.ReadError) as error:
            raise _Transient(f"the download of {shown} was cut off: {error}", "Run the command again.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            again = isinstance(error, httpx2.ConnectError) and "certificate" not in str(error).lower()
            raise (_Transient if again else ForkqError)(f"cannot reach {shown}: {redact(str(error))}", HINT) from None


class _Auth(MultiDomainBasicAuth):
    def _get_url_and_credentials(self, original_url: str) -> tuple[str, str | None, str | None]:
        """As pip does, and unearth does not: a user name without a password is a token, and is sent."""
        url, user, password = super()._get_url_and_credentials(original_url)
        return url, user, "" if user and password is None else password


class _Transport(httpx2.BaseTransport):
    """Chooses the proxy and the certificate check for each request: a trusted host still goes through the proxy."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self.trusted = {parse_netloc(host) for host in settings.get("trusted-host", "").split()}
        self.transports: dict[tuple[str | None, bool], httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        port = url.port or (443 if url.scheme == "https" else 80)
        proxy, verify = key = self._proxy(url), self.trusted.isdisjoint({(url.host, None), (url.host, port)})
        if key not in self.transports:
            try:
                self.transports[key] = httpx2.HTTPTransport(verify=self._ssl_context(verify), proxy=proxy)
            except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
                raise ForkqError(f"pip's cert or proxy setting cannot be used: {redact(str(error))}", HINT) from None
        return self.transports[key].handle_request(request)

    def _proxy(self, url: httpx2.URL) -> str | None:
        proxy = self.settings.get("proxy")
        if not proxy and not _bypasses_proxy(url):
            variables = urllib.request.getproxies()
            proxy = variables.get(url.scheme) or variables.get("all")
        return proxy if not proxy or "://" in proxy else f"http://{proxy}"

    def _ssl_context(self, verify: bool) -> ssl.SSLContext:
        variables = (os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
        context = httpx2.create_ssl_context(verify)
        for place in filter(None, (self.settings.get("cert"), *variables) if verify else ()):
            path = Path(place).expanduser()
            context.load_verify_locations(*((None, path) if path.is_dir() else (path,)))
        if "client-cert" in self.settings:
            context.load_cert_chain(Path(self.settings["client-cert"]).expanduser())
        return context


def _bypasses_proxy(url: httpx2.URL) -> bool:
    """Whether ``no_proxy`` names the host of *url*, or a network that it lies in."""
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(url.host) in ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass(url.netloc.decode()))
