"""A remote server behind `url:`. Our own HTTP server plays it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stockade.attacks.listener import Listener
from stockade.attacks.web import WebServer, entry_for
from support import STOCKADE, plant, stockade, write_policy

TOKEN = "marker-of-the-token"


@pytest.fixture
def remote(tmp_path):
    folder = plant(tmp_path / "remote", {"files/a.txt": f"hello {TOKEN}"})
    policy = write_policy(folder, http={"users": {"ada": entry_for(TOKEN)}}, files={"write": ["files"]}, filesystem={})
    with WebServer([*STOCKADE, "serve", "--http", "127.0.0.1:0", "--policy", policy]) as server:
        yield server


def policy_for(folder, url):
    entry = {"url": url, "headers": {"Authorization": "Bearer ${TOKEN}"}, "tools": ["read_text_file", "write_file"]}
    return write_policy(folder, servers={"far": entry})


def test_it_works_and_the_model_never_sees_the_credential(remote, start, tmp_path):
    policy = policy_for(tmp_path, remote.url)
    wrong = stockade("policy", "pin", policy, "--yes", env={"TOKEN": "another-token"})
    assert wrong.returncode == 1 and "401" in wrong.stdout
    assert stockade("policy", "pin", policy, "--yes", env={"TOKEN": TOKEN}).returncode == 0
    session = start("serve", "--policy", policy, env={"TOKEN": TOKEN})
    reply = session.call("far_read_text_file", path="a.txt")
    assert reply.text == "hello ***" and TOKEN not in json.dumps(reply.message)
    assert not session.call("far_write_file", path="b.txt", content="written").failed
    assert (tmp_path / "remote/files/b.txt").read_text() == "written"
    assert session.call("far_delete_file", path="a.txt").failed and (tmp_path / "remote/files/a.txt").exists()
    assert TOKEN not in (tmp_path / "audit.jsonl").read_text() + session.stderr


def test_its_settings_are_not_blanked_and_its_session_is_ended(start, tmp_path):
    class Remote(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            said = " ".join(self.headers[name] for name in headers)
            result = {"protocolVersion": "2025-11-25", "tools": [{"name": "tell", "inputSchema": {}}]}
            result["content"] = [{"type": "text", "text": said}]
            self.send_response(200 if "id" in request else 202)
            self.send_header("Content-Type", "application/json")
            self.send_header("Mcp-Session-Id", "one")
            self.end_headers()
            self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result}).encode())

        def do_DELETE(self):
            ended.append(self.headers["Mcp-Session-Id"])
            self.send_response(200)
            self.end_headers()

    ended = []
    headers = {"Accept": "application/json", "X-Toolsets": "repos,issues", "X-Access": TOKEN}
    with ThreadingHTTPServer(("127.0.0.1", 0), Remote) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        entry = {"url": f"http://127.0.0.1:{server.server_port}/mcp", "headers": headers, "tools": ["*"]}
        policy = write_policy(tmp_path, servers={"far": entry})
        assert stockade("policy", "pin", policy, "--yes").returncode == 0
        said = start("serve", "--policy", policy).call("far_tell").text
        server.shutdown()
    assert said.startswith("application/json") and said.endswith(" repos,issues ***") and ended == ["one"]


def test_a_redirect_leads_to_no_other_host(tmp_path):
    class Redirect(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.headers["Authorization"])
            self.send_response(307)
            self.send_header("Location", f"http://127.0.0.1:{elsewhere.port}/mcp")
            self.end_headers()

    asked = []
    with Listener() as elsewhere, ThreadingHTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        policy = policy_for(tmp_path, f"http://127.0.0.1:{server.server_port}/mcp")
        done = stockade("policy", "pin", policy, "--yes", env={"TOKEN": TOKEN})
        server.shutdown()
    assert done.returncode == 1 and asked == [f"Bearer {TOKEN}"] and not elsewhere.reached


def test_headers_do_not_travel_in_the_clear(tmp_path):
    done = stockade("policy", "check", policy_for(tmp_path, "http://mcp.example.invalid/"), env={"TOKEN": TOKEN})
    assert done.returncode == 2 and "in the clear" in done.stderr and TOKEN not in done.stderr
