"""The requests to an LFS server, with the monitor's answers stood in for."""

import gzip
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from repos import Quiet, basic, listening
from stockade.calls.tool import Failure
from stockade.git.remotes.worker import lfs_http


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(seen=[], answer=(200, b"Server: test\r\n\r\nok"), settings=[])

    class Handler(Quiet):
        def do_GET(self):
            left = int(self.headers.get("Content-Length", 0))
            while left:
                left -= len(self.rfile.read(min(left, 1 << 16)))
            state.seen.append(SimpleNamespace(target=self.path, headers=self.headers))
            self.answer(*state.answer)

        do_PUT = do_CONNECT = do_GET

    monkeypatch.setattr(lfs_http, "settings_for", lambda url: tuple(state.settings))
    with listening(Handler) as port:
        state.address = f"127.0.0.1:{port}"
        state.url = f"http://{state.address}"
        yield state


def get(url, headers=None):
    with lfs_http.request("GET", url, headers or {}) as blocks:
        return b"".join(blocks)


def test_a_signed_url_is_sent_as_it_is(server):
    assert get(f"{server.url}/a/./b%2f{{c}}?x=%7e|") == b"ok"
    assert server.seen[0].target == "/a/./b%2f{c}?x=%7e|"
    assert server.seen[0].headers["Host"] == server.address


def test_a_redirect_is_not_followed_and_its_text_shows_no_token(server):
    server.answer = (302, f"Location: {server.url}/next\r\n\r\nsig=query-secret header-secret".encode())
    with pytest.raises(Failure, match="answered 302") as failure:
        get(f"{server.url}/?sig=query-secret", {"Authorization": "Bearer header-secret"})
    assert len(server.seen) == 1 and "secret" not in str(failure.value)


def test_neither_the_environment_nor_the_url_gives_a_login_or_a_proxy(server, monkeypatch, tmp_path):
    (tmp_path / ".netrc").write_text("default login a password b\n")
    for name, value in {"HOME": str(tmp_path), "http_proxy": server.url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)
    get(f"http://name:password@{server.address}/object")
    assert server.seen[0].target == "/object" and "Authorization" not in server.seen[0].headers


@pytest.mark.parametrize("host", ["lfs.example.test", "[::1]"])
def test_the_proxy_gets_its_login_and_the_servers_name(server, host):
    server.settings.append(("http.proxy", f"http://name:p%40ss@{server.address}"))
    get(f"http://{host}:81/object?x")
    server.answer = (502, b"Server: test\r\n\r\n")
    with pytest.raises(Failure, match="Tunnel connection failed: 502"):
        get(f"https://{host}/object", {"Authorization": "Bearer token"})
    assert [each.target for each in server.seen] == [f"http://{host}:81/object?x", f"{host}:443"]
    assert [each.headers["Proxy-Authorization"] for each in server.seen] == [basic("name:p@ss")] * 2
    assert "Authorization" not in server.seen[1].headers


@pytest.mark.parametrize("headers", [{"Authorization": "secret\r\nX: y"}, {"X": "\u2603"}])
def test_a_header_that_cannot_be_sent_is_a_plain_failure(server, headers):
    with pytest.raises(Failure, match=r"does not speak HTTP as it should\.$"):
        get(server.url, headers)


def test_an_answer_is_not_decompressed(server):
    packed = gzip.compress(bytes(1 << 20))
    server.answer = (200, b"Content-Encoding: gzip\r\n\r\n" + packed)
    assert get(server.url) == packed


def test_an_upload_takes_flat_memory(server, tmp_path):
    get(server.url)  # so that loading the library is not counted
    with open(tmp_path / "large", "w+b") as file:
        file.truncate(32 << 20)
        tracemalloc.start()
        try:
            with lfs_http.request("PUT", server.url, {}, file):
                _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert server.seen[1].headers["Content-Length"] == str(32 << 20) and peak < 2 << 20


def test_the_library_is_not_loaded_until_a_server_is_asked():
    modules = "stockade.git.worker.main, stockade.git.remotes.worker.lfs_transfer"
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert "httpx2" not in loaded.split()
