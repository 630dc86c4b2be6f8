"""pip's and uv's network settings, and `import` from a URL. Every server is one that the test starts on this machine."""

import base64
import hashlib
import os
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.tool.support import CORE, DEMO, diff, make_wheel

TRIPLED = CORE.replace("*= 2", "*= 3")
COMMIT = "0123456789" * 4
MAIL = f"From {COMMIT} Mon Sep 17 00:00:00 2001\nFrom: Ada <ada@example.com>\nSubject: [PATCH] Triple\n\n---\n"
MAIL += diff("demo/core.py", CORE, TRIPLED)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        status, body = self.server.answer(self)
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Socks(socketserver.StreamRequestHandler):
    """Accepts a SOCKS 5 connection to an IPv4 address, and then answers in that server's place."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.rfile.read(10)
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        Handler(self.request, self.client_address, self.server)


@pytest.fixture
def serve(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.endswith("_CA_BUNDLE"):
            monkeypatch.delenv(name)
    monkeypatch.delenv("PIP_NO_INDEX")
    with ExitStack() as stack:

        def start(answer, handler=Handler, context=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            server.answer, server.requests, server.host = answer, [], f"127.0.0.1:{server.server_port}"
            if context:
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def index(tmp_path):
    wheel = make_wheel(tmp_path / "served")
    page = f'<a href="/{wheel.name}">x</a>'.encode()
    return lambda request: (200, wheel.read_bytes() if request.path.endswith(".whl") else page)


@pytest.fixture
def environment(monkeypatch):
    def set_all(variables, **places):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(**places))

    return set_all


@pytest.mark.parametrize(
    "variables",
    [
        {"PIP_PROXY": "{proxy}"},
        {"PIP_PROXY": "http://{proxy}", "PIP_TRUSTED_HOST": "127.0.0.1"},
        {"http_proxy": "{proxy}", "PIP_TRUSTED_HOST": "127.0.0.1"},
        {"PIP_PROXY": "socks5://{socks}"},
        {"ALL_PROXY": "socks5h://{socks}"},
    ],
)
def test_proxies(user, serve, index, environment, variables):
    direct, proxy, socks = serve(lambda request: (403, b"")), serve(index), serve(index, Socks)
    environment(variables | {"PIP_INDEX_URL": f"http://{direct.host}/simple"}, proxy=proxy.host, socks=socks.host)
    user.run("pin", "demo/1.0")
    assert direct.requests == []


@pytest.mark.parametrize("exempt", ["127.0.0.1", "127.0.0.0/8", "*"])
def test_no_proxy(user, serve, index, environment, exempt):
    direct, proxy = serve(index), serve(index)
    environment({"PIP_INDEX_URL": f"http://{direct.host}/simple", "http_proxy": proxy.host, "no_proxy": exempt})
    user.run("pin", "demo/1.0")
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("variables", "credentials"),
    [
        ({"PIP_INDEX_URL": "http://t0ken@{host}/simple"}, b"t0ken:"),
        ({"UV_DEFAULT_INDEX": "http://ada:pw@{host}/simple"}, b"ada:pw"),
        ({"UV_INDEX_URL": "http://{empty}/simple", "UV_EXTRA_INDEX_URL": "http://t0ken@{host}/simple"}, b"t0ken:"),
        (
            {
                "PIP_INDEX_URL": "http://{empty}/simple",
                "UV_INDEX": "my-index=http://{host}/simple",
                "UV_INDEX_MY_INDEX_USERNAME": "ada",
                "UV_INDEX_MY_INDEX_PASSWORD": "p@w",
            },
            b"ada:p@w",
        ),
    ],
)
def test_tokens_and_uvs_variables(user, serve, index, environment, variables, credentials):
    server, empty = serve(index), serve(lambda request: (404, b""))
    environment(variables, host=server.host, empty=empty.host)
    user.run("pin", "demo/latest")
    sent = {request.headers["Authorization"] for request in server.requests}
    assert sent == {f"Basic {base64.b64encode(credentials).decode()}"}
    assert not any(request.headers["Authorization"] for request in empty.requests)


def test_certificates(user, serve, index, environment, tmp_path, monkeypatch):
    (tmp_path / "ca").mkdir()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out ca/c.pem -subj /CN=t"
    for arguments in (f"{request} -addext subjectAltName=IP:127.0.0.1", "rehash ca"):
        subprocess.run(["openssl", *arguments.split()], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca/c.pem", "key")
    server = serve(index, context=context)
    environment({"PIP_INDEX_URL": f"https://{server.host}/simple"})
    assert "certificate" in user.refused("pin", "demo/1.0")
    ways = {"PIP_CERT": "ca", "REQUESTS_CA_BUNDLE": "ca/c.pem", "CURL_CA_BUNDLE": "ca", "PIP_TRUSTED_HOST": server.host}
    for name, value in ways.items():
        with monkeypatch.context() as one:
            one.setenv(name, value)
            user.run("pin", "demo/1.0")


def test_pages_are_retried_as_often_as_pip_is_told_to(user, serve, index, environment):
    server = serve(lambda request: (503, b"") if len(server.requests) < 4 else index(request))
    environment({"PIP_INDEX_URL": f"http://{server.host}/simple", "PIP_RETRIES": "1"})
    assert "503" in user.refused("pin", "demo/1.0")
    assert len(server.requests) == 2
    user.run("pin", "demo/1.0")


def test_an_index_that_is_down_does_not_mean_no_newer_release(demo, serve, environment):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for host in (serve(lambda request: (500, b"")).host, f"127.0.0.1:{closed.getsockname()[1]}"):
            environment({"PIP_INDEX_URL": f"http://{host}/simple", "PIP_RETRIES": "0"})
            assert "cannot tell the latest" in demo.refused("refresh", "demo/1.0", "--to", "latest")


def test_an_extra_index_may_answer_403_for_a_project_that_it_lacks(user, serve, index, environment):
    full, store = (f"http://{serve(answer).host}/simple" for answer in (index, lambda request: (403, b"")))
    environment({"PIP_INDEX_URL": store, "PIP_EXTRA_INDEX_URL": full})
    assert "cannot tell the latest" in user.refused("pin", "demo/latest")
    environment({"PIP_INDEX_URL": full, "PIP_EXTRA_INDEX_URL": store})
    user.run("pin", "demo/latest")


@pytest.mark.parametrize(
    ("page", "fetched"),
    [
        ("pull/7", "pull/7.patch"),
        ("pull/7/files#top", "pull/7.patch"),
        (f"pull/7/commits/{COMMIT}", f"commit/{COMMIT}.patch"),
        ("-/merge_requests/7", "-/merge_requests/7.patch"),
        ("raw/fix.diff", "raw/fix.diff"),
    ],
)
def test_a_url_is_fetched_once_and_recorded(demo, serve, page, fetched):
    server = serve(lambda request: (200, MAIL.encode()))
    demo.run("import", "demo/1.0", f"http://ada:s3cret@{server.host}/org/demo/{page}")
    origin = f"http://{server.host}/org/demo/{page.removesuffix('#top')}"
    hashes = f"commit {COMMIT}, sha256 {hashlib.sha256(MAIL.encode()).hexdigest()}"
    assert f"Origin: backport, {origin} ({hashes})\nForwarded: not-needed\n" in demo.patch("triple").read_text()
    assert demo.result() == TRIPLED
    make_wheel(demo.wheels, "2.0", DEMO | {"demo/core.py": TRIPLED})
    assert "dropped" in demo.run("refresh", "demo/1.0", "--to", "2.0", "--wheel", *demo.wheels.glob("*-2.0-*"))
    assert [request.path for request in server.requests] == [f"/org/demo/{fetched}"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, b""), "private repository"),
        ((200, b"<html>Sign in</html>"), "web page"),
        ((200, b"#!/bin/sh\ntrue\n"), "is a script"),
    ],
)
def test_a_url_that_gives_no_diff(demo, serve, answer, cause):
    assert cause in demo.refused("import", "demo/1.0", f"http://{serve(lambda request: answer).host}/org/demo/pull/7")
