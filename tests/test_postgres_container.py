"""The choice of a container, and what is asked of Docker. The engine here is a stand-in that runs nothing."""

import json
import re
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from testcontainers.core.config import testcontainers_config

from postgres_container import in_container, wants_container

REPLIES = {
    "/version": {"ApiVersion": "1.47"},
    "/images/postgres:18/json": {"Id": "image"},
    "/containers/create": {"Id": "box"},
    "/containers/box/json": {"Id": "box"},
    "/containers/box/exec": {"Id": "probe"},
    "/exec/probe/json": {"ExitCode": 0},
}


class Engine(BaseHTTPRequestHandler):
    def answer(self):
        path = re.sub(r"^/v[\d.]+|\?.*", "", self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests[self.command, path] = json.loads(body or "null")
        self.send_response_only(200)
        self.end_headers()
        if path == "/_ping":
            self.wfile.write(b"OK")
        elif path != "/exec/probe/start":  # whose reply is the probe's output
            self.wfile.write(json.dumps(REPLIES.get(path, {})).encode())

    do_GET = do_POST = do_DELETE = answer


@pytest.fixture
def engine_socket(tmp_path_factory, monkeypatch):
    """Where Docker is looked for. Nothing listens there yet."""
    path = tmp_path_factory.mktemp("docker") / "socket"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    monkeypatch.setattr(testcontainers_config, "tc_properties", {})  # its tc.host would come first
    monkeypatch.delenv("TEST_POSTGRES", raising=False)
    return path


@pytest.fixture
def requests(engine_socket, monkeypatch):
    """The body of each request to a stand-in that listens there, by method and path."""
    monkeypatch.setattr(testcontainers_config, "_ryuk_disabled", True)  # the reaper is a real container
    with socketserver.UnixStreamServer(str(engine_socket), Engine) as server:
        server.requests = {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.requests
        server.shutdown()


def test_with_no_engine_a_container_is_used_only_on_demand(engine_socket, monkeypatch):
    assert not wants_container()
    monkeypatch.setenv("TEST_POSTGRES", "container")
    assert wants_container()
    monkeypatch.setenv("TEST_POSTGRES", "docker")
    with pytest.raises(AssertionError, match="container or initdb"):
        wants_container()


def test_an_engine_that_answers_is_used_unless_initdb_is_demanded(requests, monkeypatch):
    monkeypatch.setenv("TEST_POSTGRES", "initdb")
    assert not wants_container() and not requests
    monkeypatch.delenv("TEST_POSTGRES")
    assert wants_container()


def test_the_container_listens_at_the_servers_url_and_is_removed(requests):
    with in_container() as server:
        assert ("POST", "/containers/box/start") in requests and ("DELETE", "/containers/box") not in requests
    assert ("DELETE", "/containers/box") in requests
    created = requests["POST", "/containers/create"]
    env = dict(entry.split("=", 1) for entry in created["Env"])
    port = env["PGPORT"]
    assert created["HostConfig"]["PortBindings"] == {f"{port}/tcp": [{"HostIp": "127.0.0.1", "HostPort": port}]}
    login = f"{env['POSTGRES_USER']}:{env['POSTGRES_PASSWORD']}"
    assert server.url() == f"postgresql://{login}@127.0.0.1:{port}/{env['POSTGRES_DB']}"
    assert created["Image"] == "postgres:18" and "-A scram-sha-256" in env["POSTGRES_INITDB_ARGS"]
