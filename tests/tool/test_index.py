"""Downloads, from an index on this machine that can be made to misbehave."""

import base64
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.tool.support import CORE, make_wheel

SECRET = "s3cr%40t"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        wanted = "Basic " + base64.b64encode(b"ada:s3cr@t").decode()
        if server.protected and self.headers["Authorization"] != wanted:
            return self.send_error(401)
        if self.path == "/simple/demo/":
            digest = hashlib.sha256(server.wheel.read_bytes()).hexdigest()
            return self.answer(f'<a href="/files/{server.wheel.name}#sha256={digest}">x</a>'.encode(), "text/html")
        if not self.path.startswith("/files/"):
            return self.send_error(404)
        fault = server.faults.pop(0) if server.faults else None
        data = server.wheel.read_bytes()
        return self.answer(data[::-1] if fault == "corrupt" else data, "application/zip", fault)

    def answer(self, data, kind, fault=None):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(2**40 if fault == "huge" else len(data)))
        self.end_headers()
        self.wfile.write(data[:100] if fault in ("cut", "slow") else data)
        if fault == "slow":
            self.server.closing.wait(5)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.wheel, server.faults, server.protected = make_wheel(tmp_path / "served"), [], False
        server.host, server.closing = f"127.0.0.1:{server.server_port}", threading.Event()
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{server.host}/simple")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("PIP_RETRIES", "1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_download_is_shown_and_then_works_offline(user, server, monkeypatch):
    assert "Downloading demo-1.0" in user.run("pin", "demo/latest")
    assert "127.0.0.1" not in user.listing().with_name("pin.toml").read_text()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert user.result() == CORE


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "cut off"), ("corrupt", "wrong hash"), ("slow", "timed out"), ("huge", "limit")]
)
def test_a_bad_download_leaves_nothing(user, server, tmp_path, monkeypatch, fault, cause):
    monkeypatch.setenv("PIP_TIMEOUT", "0.3" if fault == "slow" else "30")
    server.faults = [fault] * 9
    assert cause in user.refused("pin", "demo/1.0")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_download_that_breaks_once_is_tried_again(user, server):
    server.faults = ["cut"]
    user.run("pin", "demo/1.0")
    assert server.faults == []


@pytest.mark.parametrize("way", ["environment", "pip.conf", "netrc", "wheel url"])
def test_credentials_are_used_and_never_kept(user, server, tmp_path, monkeypatch, way):
    server.protected = True
    index = f"http://ada:{SECRET}@{server.host}/simple"
    options = []
    if way == "environment":
        monkeypatch.setenv("PIP_INDEX_URL", index)
    elif way == "pip.conf":
        monkeypatch.delenv("PIP_INDEX_URL")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(user.write("pip.conf", f"[global]\nindex-url = {index}\n")))
    elif way == "netrc":
        monkeypatch.setenv("NETRC", str(user.write("netrc", "machine 127.0.0.1 login ada password s3cr@t\n")))
    else:
        options = ["--wheel", f"http://ada:{SECRET}@{server.host}/files/{server.wheel.name}?token={SECRET}"]
    output = user.run("pin", "demo/1.0", *options) + user.run("wheels")
    kept = [
        path.read_bytes() for folder in (user.root, tmp_path / "cache") for path in folder.rglob("*") if path.is_file()
    ]
    assert not [data for data in (output.encode(), *kept) if b"s3cr" in data]


def test_wrong_credentials_are_named_but_not_shown(user, server, tmp_path, monkeypatch):
    user.run("pin", "demo/1.0")
    shutil.rmtree(tmp_path / "cache")
    server.protected = True
    monkeypatch.setenv("PIP_INDEX_URL", f"http://ada:wr0ng@{server.host}/simple")
    output = user.refused("wheels", "--json")
    assert "401" in output
    assert "wr0ng" not in output
