import asyncio
import gzip
import json
import ssl
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import mcp_types as types
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from databases import SHOP
from stockade.attacks.session import YES
from stockade.attacks.web import Issuer, WebClient
from stockade_policy.loading.users import spelt
from support import audit_lines, certificate, eventually, sandboxed, stockade


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_sdk_client_over_tls_with_progress_cancellation_and_confirmation(web, tmp_path, mode):
    crt, key = certificate(tmp_path, "web")
    server, beats = web(http={"tls": {"certificate": crt, "key": key}}, tools={"confirm": ["write_file"]}), []

    async def person(context, params):
        return types.ElicitResult(**YES)

    async def progress(*values):
        beats.append(values)

    async def main():
        http = httpx2.AsyncClient(
            headers={"Authorization": "Bearer alice"}, verify=ssl.create_default_context(cafile=crt)
        )
        transport = streamable_http_client(f"https://localhost:{server.port}/mcp", http_client=http)
        async with http, Client(transport, mode=mode, elicitation_callback=person) as client:
            assert not (await client.call_tool("write_file", {"path": "a", "content": "x" * 50_000})).is_error
            assert (await client.call_tool("read_file", {"path": "a"})).content[0].text == "x" * 50_000
            command = {"command": ["sh", "-c", "touch .envrc; sleep 600"]}
            slow = asyncio.create_task(client.call_tool("run_command", command, progress_callback=progress))
            await asyncio.to_thread(eventually, lambda: beats)
            slow.cancel()
            await asyncio.to_thread(eventually, lambda: audit_lines(tmp_path)[-1]["outcome"] == "cancelled")

    asyncio.run(main())
    assert {line["user"] for line in audit_lines(tmp_path)} == {"alice"}
    assert not (tmp_path / "users/alice/.envrc").exists()


def test_bounds_gzip_health_and_trace(web, tmp_path):
    server = web(limits={"request_bytes": "100KB"})
    assert urllib.request.urlopen(f"http://127.0.0.1:{server.port}/healthz").read() == b"ok\n"
    for body, status in ((b"x" * 200_000, 413), (b"[" * 1000, 400), (b"\xff", 400)):
        (client := WebClient(server.port, "alice")).post(body)
        assert client.response.status == status
    client = WebClient(server.port, "alice", traceparent=f"00-{'ab' * 16}-{'c' * 16}-01").initialize()
    client.call("write_file", path="a", content="x" * 50_000)
    assert audit_lines(tmp_path)[-1]["trace_id"] == "ab" * 16
    read = {
        "jsonrpc": "2.0",
        "id": 0,
        "method": "tools/call",
        "params": {"name": "read_file", "arguments": {"path": "a"}},
    }
    packed = client.post(json.dumps(read).encode(), {"Accept-Encoding": "gzip"})
    assert len(packed) < 2000 and b"x" * 50_000 in gzip.decompress(packed)


def test_each_user_has_their_own_tools_login_rate_and_sandboxes(web, cluster):
    name = cluster.database(SHOP)
    cluster.sql(f"CREATE ROLE {name}_bob LOGIN PASSWORD '{cluster.password}'")
    users = {"alice": {}, "bob": {"tools": ["query"], "databases": {"shop": cluster.url(name, f"{name}_bob")}}}
    database = {"databases": {"shop": {"url": cluster.url(name, name)}}}
    server = web(users=users, postgres=database, limits={"calls_per_minute": 10}, http={"idle": 0.5})
    assert not sandboxed(server.process.pid)
    alice, bob = WebClient(server.port, "alice"), WebClient(server.port, "bob")
    assert [tool["name"] for tool in bob.request("tools/list", {})["result"]["tools"]] == ["query"]
    assert "http.users.bob.tools" in bob.call("list_directory", path=".").text
    assert "permission denied" in bob.call("query", sql="table users").text and sandboxed(server.process.pid)
    assert "calls a minute" in [bob.call("query", sql="select 1") for _ in range(15)][-1].text
    assert "Ada" in alice.call("query", sql="table users").text
    eventually(lambda: not sandboxed(server.process.pid))
    assert "Ada" in alice.call("query", sql="table users").text


def test_tokens_come_and_go_with_the_policy(web):
    server, made = web(), stockade("token", "dave")
    token = made.stderr.split()[-1]
    assert WebClient(server.port, token).call("list_directory", path=".").failed and token not in made.stdout
    assert not WebClient(server.port, "bob").call("list_directory", path=".").failed
    web.policy(users={"alice": {"tools": []}, **yaml.safe_load(made.stdout)["http"]["users"]})
    eventually(lambda: not WebClient(server.port, token).call("list_directory", path=".").failed)
    assert all(WebClient(server.port, name).call("list_directory", path=".").failed for name in ("alice", "bob"))
    assert (
        "Nobody could sign in"
        in stockade("serve", "--policy", web.policy(http={"users": {}}), env={"STOCKADE_HTTP": ":0"}).stderr
    )


def test_oauth_metadata_and_a_name_that_would_hold_a_shared_folder(web, tmp_path):
    (tmp_path / "users/common").mkdir(parents=True)
    with Issuer() as issuer:
        server = web(http={"oauth": issuer.section}, files={"write": ["users/${user}"], "read": ["users/common"]})
        (client := WebClient(server.port)).post(b"{}")
        path = "/.well-known/oauth-protected-resource/mcp"
        assert f'resource_metadata="https://stockade.example{path}"' in client.response.headers["www-authenticate"]
        metadata = json.load(urllib.request.urlopen(f"http://127.0.0.1:{server.port}{path}"))
        assert metadata["authorization_servers"] == [issuer.section["issuer"]]
        for name in ("auth0|1", "common"):
            WebClient(server.port, issuer.token(name)).call("write_file", path="a", content="")
    assert [path.parent.name for path in tmp_path.glob("users/*/a")] == ["auth0%7C1"]


@given(st.lists(st.text("a./%2E~*\0é", min_size=1, max_size=4), unique=True))
def test_names_become_distinct_plain_folders(names):
    folders = {spelt(name) for name in names}
    assert len(folders) == len(names) and not any(set(folder) & set("/~*\0") or folder[0] == "." for folder in folders)


def test_sigterm_lets_running_calls_finish(web, tmp_path):
    server = web()
    clients = [WebClient(server.port, "alice").initialize(), WebClient(server.port, "bob")]
    with ThreadPoolExecutor() as threads:
        script = "touch begun; until test -e go; do sleep 0.1; done; echo finished"
        calls = [threads.submit(client.call, "run_command", command=["sh", "-c", script]) for client in clients]
        eventually(lambda: len(list(tmp_path.glob("users/*/begun"))) == 2)
        server.process.terminate()
        eventually(lambda: "stopping" in WebClient(server.port, "bob").call("list_directory", path=".").text)
        for name in ("alice", "bob"):
            (tmp_path / "users" / name / "go").touch()
        assert all("finished" in call.result().text for call in calls)
    assert server.process.wait(15) == 0


def test_spans_and_metrics_are_exported(web, tmp_path):
    received = {}

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        server = web(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"})
        WebClient(server.port, "alice").call("read_file", path="/private-name")
        server.process.terminate()
        server.process.wait(30)
        collector.shutdown()
    spans, metrics = received["/v1/traces"], received["/v1/metrics"]
    assert b"tools/call read_file" in spans and bytes.fromhex(audit_lines(tmp_path)[0]["trace_id"]) in spans
    assert (
        b"stockade.refusals" in metrics and b"stockade.call.duration" in metrics and b"private" not in spans + metrics
    )


def test_sigterm_waits_for_a_script_that_waits_for_the_person(web, tmp_path):
    server = web(tools={"mode": "code", "confirm": ["write_file"]})
    call = {"name": "execute_code", "arguments": {"code": "await write_file(path='a', content='')"}}
    state = (client := WebClient(server.port, "alice")).request("tools/call", call)["result"]["requestState"]
    server.process.terminate()
    eventually(lambda: "stopping" in client.call("list_directory", path=".").text)
    client.request("tools/call", call | {"requestState": state, "inputResponses": {"question": YES}})
    assert server.process.wait(15) == 0 and (tmp_path / "users/alice/a").exists()
