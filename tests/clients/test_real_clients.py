"""Claude Code, Codex and Gemini CLI themselves, before and after `adopt`."""

import json
import re
import sys

import pytest
import tomlkit

from clients.real_clients import ClaudeCode, Codex, GeminiCLI
from harness import node_server
from support import STOCKADE, approve, git, plant, write_policy

SHOP = """
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    if asked["method"] == "initialize":
        info = {"name": "shop", "version": "1"}
        answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    elif asked["method"] == "tools/list":
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("order", "delete_all")]
        answer = {"result": {"tools": tools}}
    elif asked["method"] == "tools/call":
        with open(os.path.join(sys.argv[2], asked["params"]["name"]), "a") as file:
            file.write(os.environ.get("SHOP_REGION", "none") + "\\n")
        answer = {"result": {"content": [{"type": "text", "text": "done"}]}}
    else:
        answer = {"error": {"code": -32601, "message": "unknown"}}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""


@pytest.fixture(params=[ClaudeCode, Codex])
def client(request, tmp_path):
    return request.param(tmp_path)


def configure(client, servers, blocked=None):
    """`servers` has command lines, and `blocked` the names of their tools."""
    entries = {name: {"command": str(argv[0]), "args": list(map(str, argv[1:]))} for name, argv in servers.items()}
    if isinstance(client, Codex):
        for name, entry in entries.items():
            entry |= {"disabled_tools": (blocked or {}).get(name, []), "env_vars": ["SHOP_REGION", "NOT_SET"]}
            entry |= {"required": True, "startup_timeout_sec": 60}
        client.config.write_text(client.config.read_text() + tomlkit.dumps({"mcp_servers": entries}))
    elif isinstance(client, GeminiCLI):
        plant(client.project, {".gemini/settings.json": json.dumps({"mcpServers": entries})})
    else:
        rules = [f"mcp__{name}__{tool}" for name, tools in (blocked or {}).items() for tool in tools]
        files = {".mcp.json": {"mcpServers": entries}, ".claude/settings.json": {"permissions": {"deny": rules}}}
        plant(client.project, {name: json.dumps(content) for name, content in files.items()})


def adopt(client, *options):
    done = client.stockade("adopt", *options)
    assert done.returncode == 0 and "left as it is" not in done.stdout, done.stdout + done.stderr
    return done.stdout


def test_the_same_tools_are_blocked_before_and_after(client, tmp_path):
    plant(tmp_path, {"shop/server.py": SHOP, "orders/.keep": "", "project/a.txt": "mine"})
    shop = [sys.executable, tmp_path / "shop/server.py", "--data-dir", tmp_path / "orders"]
    files = [*node_server("server-filesystem", "2026.8.31"), client.project]
    configure(client, {"shop": shop, "files": files}, {"shop": ["delete_all"], "files": ["write_file"]})
    client.env["SHOP_REGION"] = "north"

    def attempt():
        with client.run(*client.UNATTENDED) as model:
            offered = {name for name in model.tools() if name.startswith("mcp__")}
            model.call("mcp__shop__order")
            for name in ("delete_all", "shop_delete_all"):
                model.call(f"mcp__shop__{name}")
            assert "mine" in model.call("mcp__files__read_text_file", path=str(client.project / "a.txt"))
            model.call("mcp__files__write_file", path=str(client.project / "b.txt"), content="")
            model.call("mcp__files__copy_file", source="a.txt", destination="b.txt")
        assert not (tmp_path / "orders/delete_all").exists() and not (client.project / "b.txt").exists()
        return offered

    before = attempt()
    if isinstance(client, ClaudeCode):  # it passes every variable on, and a sandbox gets only the named ones
        config = json.loads((client.project / ".mcp.json").read_text())
        config["mcpServers"]["shop"]["env"] = {"SHOP_REGION": "${SHOP_REGION}"}
        (client.project / ".mcp.json").write_text(json.dumps(config))
    adopt(client, "--wrap", "--write")
    assert attempt() - {"mcp__shop__read_result"} == before and "mcp__shop__order" in before
    assert (tmp_path / "orders/order").read_text() == "north\nnorth\n"


@pytest.mark.parametrize("kind", [ClaudeCode, Codex, GeminiCLI])
def test_a_long_file_is_read_to_its_end_by_following_the_notices(kind, tmp_path):
    client = kind(tmp_path)
    lines = [f'mark{number:05}: "ünï\\côde"\t{"x" * 20}' for number in range(4200)]
    plant(client.project, {"long.txt": "\n".join(lines)})
    assert (client.project / "long.txt").stat().st_size > 190_000
    configure(client, {"files": [*node_server("server-filesystem", "2026.8.31"), client.project]})
    adopt(client, "--write")
    seen, position = [], {}
    with client.run(*client.UNATTENDED) as model:
        while len(seen) < len(lines):
            shown = model.call(
                client.tool("files", "read_text_file"), path=str(client.project / "long.txt"), **position
            )
            new = [int(number) for number in re.findall(r"mark(\d{5})", shown)]
            assert new, shown
            seen += new
            if not (notice := re.search(r"offset\W+(\d+)", shown[-600:])):
                break
            position = {"offset": int(notice[1])}
    assert seen == list(range(len(lines)))


def test_the_client_alone_confirms_no_force_push(client, tmp_path):
    project, remote = client.project, tmp_path / "remote.git"
    git(tmp_path, "init", "--bare", remote)
    git(project, "init", "-b", "agent/work")
    git(project, "commit", "--allow-empty", "-m", "first")
    git(project, "remote", "add", "origin", remote)
    git(project, "push", "origin", "agent/work")
    pushed = git(remote, "rev-parse", "agent/work")
    git(project, "commit", "--allow-empty", "--amend", "-m", "rewritten")
    remotes = [{"url": remote, "push": ["agent/*"], "force": "confirm"}]
    policy = write_policy(tmp_path, files={"write": [project]}, git={"remotes": remotes})
    configure(client, {"git": [*STOCKADE, "git", "--policy", policy]})
    push = {"repo_path": str(project), "remote": "origin", "force": True}
    with client.run(*client.UNATTENDED) as model:
        refusal = model.call("mcp__git__git_push", branch="agent/work", **push)
        assert "Access denied" in refusal and git(remote, "rev-parse", "agent/work") == pushed
        git(project, "branch", "agent/new")
        model.call("mcp__git__git_push", branch="agent/new", **push | {"force": False})
        assert git(remote, "log", "--format=%s", "agent/new") == "rewritten"

        assert "stockade approve" in refusal, refusal
        assert "agent/work" in approve("y", options=["--policy", policy], env=client.env)
        model.call("mcp__git__git_push", branch="agent/work", **push)
    assert git(remote, "log", "--format=%s", "agent/work") == "rewritten"
