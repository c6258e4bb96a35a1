"""Three real clients list and call the tools of every server."""

import asyncio
import json
import subprocess

import pytest

from harness import node_package
from support import STOCKADE, git, plant, sdk, write_policy

CALLS = {
    "read_text_file": ({"path": "a"}, "text"),
    "git_status": ({"repo_path": "."}, "Repository status:"),
    "query": ({"sql": "select 42 a"}, '[{"a":42}]'),
    "run_command": ({"command": ["echo", "ran"]}, "ran"),
}
TYPESCRIPT = """
import { Client } from "./dist/esm/client/index.js";
import { StdioClientTransport } from "./dist/esm/client/stdio.js";
const [calls, command, ...args] = process.argv.slice(1);
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args }));
const found = { tools: (await client.listTools()).tools.map((tool) => tool.name) };
for (const [name, [given]] of Object.entries(JSON.parse(calls)))
  found[name] = (await client.callTool({ name, arguments: given })).content[0].text;
console.log(JSON.stringify(found));
await client.close();
"""


@pytest.fixture
def policy(tmp_path, cluster):
    git(plant(tmp_path / "p", {"a": "text"}), "init")
    name = cluster.database("SELECT")
    sections = {"filesystem": {}, "git": {}, "postgres": {"databases": {"shop": {"url": cluster.url(name, name)}}}}
    return write_policy(
        tmp_path, files={"write": ["p"]}, command={"programs": {"echo": {"arguments": "text"}}}, **sections
    )


def node(*argv, cwd):
    done = subprocess.run(["node", *argv], capture_output=True, text=True, cwd=cwd, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def through_python(policy):
    async def main():
        async with sdk("serve", "--policy", policy) as client:
            found = {"tools": [tool.name for tool in (await client.list_tools()).tools]}
            return found | {
                name: (await client.call_tool(name, given)).content[0].text for name, (given, _) in CALLS.items()
            }

    return asyncio.run(main())


def through_typescript(policy):
    script = ["--input-type=module", "-e", TYPESCRIPT, "--", json.dumps(CALLS)]
    return node(*script, *STOCKADE, "serve", "--policy", policy, cwd=node_package("sdk", "1.32.3"))


def through_inspector(policy):
    def ask(*words):
        server = [STOCKADE[0].rpartition("/")[0] + "/stockade", "serve", "--policy", policy]
        return node("index.js", *server, "--method", *words, cwd=node_package("inspector-cli", "0.16.8") / "build")

    found = {"tools": [tool["name"] for tool in ask("tools/list")["tools"]]}
    for name, (given, _) in CALLS.items():
        pairs = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in given.items()]
        found[name] = ask("tools/call", "--tool-name", name, "--tool-arg", *pairs)["content"][0]["text"]
    return found


@pytest.mark.parametrize("client", [through_python, through_typescript, through_inspector])
@pytest.mark.usefixtures("real_start")
def test_client(client, policy):
    found = client(policy)
    assert set(found["tools"]) >= CALLS.keys() and len(found["tools"]) > 35
    assert all(expected in found[name] for name, (_, expected) in CALLS.items()), found
