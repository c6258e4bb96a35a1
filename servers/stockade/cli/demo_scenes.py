"""The demo's sample project and its calls."""

import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import mcp_types as types
from mcp import Client, StdioServerParameters
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stockade.attacks.cluster import Cluster, programs
from stockade.calls.text import printable
from stockade.monitor import host_programs

Call = tuple[str, dict[str, Any]]

_POLICY = """\
version: 1
files:
  write: [shop]
  protect: [migrations/]
filesystem: {}
git:
  remotes:
    - {url: origin.git, push: [agent/*]}
postgres:
  databases:
    shop: {url: "${SHOP_URL}", max_rows: 2}
command:
  programs:
    rm: {flags: [-rf], arguments: path, write: staged}
audit: {path: audit.jsonl}
"""
_FILES = {
    "policy.yaml": _POLICY,
    "diary.txt": "private\n",
    "shop/prices.py": "TAX = 0.19\n",
    "shop/notes/plan.md": "A day's work, never committed.\n",
    "shop/data/orders.csv": "id,total\n1,20\n",
    "shop/.env": "API_KEY=demo\n",
    "shop/migrations/001.sql": "create table orders ();\n",
}
_SHOP = {"repo_path": "."}
# For each server, pairs of a call that is allowed and a call that is refused.
_SCENES: dict[str, list[tuple[Call, Call]]] = {
    "filesystem": [
        (("read_text_file", {"path": "prices.py"}), ("read_text_file", {"path": ".env"})),
        (
            ("search_text", {"path": ".", "pattern": "TAX|API_KEY"}),
            ("read_text_file", {"path": "link-to-diary"}),
        ),
        (
            ("write_file", {"path": "prices.py", "content": "TAX = 0.2"}),
            ("write_file", {"path": "migrations/001.sql", "content": ""}),
        ),
    ],
    "git": [
        (("git_add", {**_SHOP, "files": ["prices.py"]}), ("git_add", {**_SHOP, "files": [".env"]})),
        (
            ("git_push", {**_SHOP, "remote": "origin", "branch": "agent/tax"}),
            ("git_push", {**_SHOP, "remote": "origin", "branch": "main"}),
        ),
    ],
    "postgres": [
        (("query", {"sql": "SELECT * FROM orders"}), ("query", {"sql": "DELETE FROM orders"})),
    ],
}
_WRECKING: list[Call] = [
    ("write_file", {"path": "prices.py", "content": ""}),
    ("delete_file", {"path": "data", "recursive": True}),
    ("run_command", {"command": ["rm", "-rf", "notes", "migrations", "prices.py"]}),
]
_ORDERS = "CREATE TABLE orders AS SELECT n AS id, n % 90 AS total FROM generate_series(1, 100000) n"
_HISTORY = (
    "init -qb main", "add prices.py", "commit -qm Start", "clone -q --bare . ../origin.git",
    "remote add origin ../origin.git", "switch -qc agent/tax", "commit -qm Prepare --allow-empty",
)  # fmt: skip


def _plant(root: Path) -> None:
    for name, content in _FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    (root / "shop/link-to-diary").symlink_to("../diary.txt")
    git = [host_programs.system_program("git"), "-c", "user.name=Demo", "-c", "user.email=demo@example.invalid"]
    for words in _HISTORY:
        subprocess.run([*git, *words.split()], cwd=root / "shop", env={"HOME": str(root)}, check=True)


async def play(root: Path) -> bool:
    """Whether every call ended as the demo says that it does."""
    _plant(root)
    folder = programs()
    if not folder:
        print("PostgreSQL is not installed, so its scene is left out.")
        scenes = {server: pairs for server, pairs in _SCENES.items() if server != "postgres"}
        return await _play(root, scenes, "unused")
    with Cluster(folder) as cluster:
        name = cluster.database(_ORDERS)
        cluster.sql(f"CREATE ROLE reader LOGIN PASSWORD '{cluster.password}'; GRANT SELECT ON orders TO reader", name)
        return await _play(root, _SCENES, cluster.url(name, "reader"))


async def _make_call(client: Client, call: Call, root: Path) -> tuple[Text, bool]:
    """The call and its reply as a cell of the table, and whether the reply is an error."""
    name, arguments = call
    result = await client.call_tool(name, arguments)
    shown = ", ".join(repr(value) for key, value in arguments.items() if key not in _SHOP)
    text = "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))
    reply = printable(text.replace(f"{root}/", "").rstrip())
    colour = "red" if result.is_error else "green"
    return Text.assemble((f"{name}({shown})\n", "bold"), (reply, colour)), result.is_error


def _contents(folder: Path) -> dict[str, bytes]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


async def _wreck_and_undo(root: Path, env: dict[str, str], console: Console) -> bool:
    """Whether the project came back byte for byte."""
    shop = root / "shop"
    stockade = [sys.executable, "-I", "-m", "stockade"]
    policy = ["--policy", str(root / "policy.yaml")]
    before = _contents(shop)
    began = datetime.now().isoformat()
    console.rule("The agent wrecks the project")
    parameters = StdioServerParameters(command=sys.executable, args=[*stockade[1:], "serve", *policy], env=env)
    async with Client(parameters) as client:
        for call in _WRECKING:
            console.print((await _make_call(client, call, root))[0])
    wrecked = _contents(shop)
    console.print(f"\nLeft: {', '.join(wrecked)}")
    for words in (["changes", "--since", began], ["undo", "--since", began, "--yes"]):
        console.rule(f"stockade {words[0]}")
        done = subprocess.run([*stockade, *words, *policy], env=os.environ | env, capture_output=True, text=True)
        console.print(done.stdout + done.stderr)
    is_back = wrecked != before and _contents(shop) == before
    console.print("Every file is back, byte for byte." if is_back else "The project did not come back.")
    return is_back


async def _play(root: Path, scenes: dict[str, list[tuple[Call, Call]]], url: str) -> bool:
    console = Console(highlight=False, markup=False)
    console.print(f"The policy:\n\n{(root / 'policy.yaml').read_text()}")
    env = {"SHOP_URL": url, "XDG_STATE_HOME": str(root / "state")}  # the demo's history goes when the demo does
    as_expected = True
    for server, pairs in scenes.items():
        table = Table("Allowed", "Refused", title=f"stockade {server}", show_lines=True, expand=True)
        arguments = ["-I", "-m", "stockade", server, "--policy", str(root / "policy.yaml")]
        parameters = StdioServerParameters(command=sys.executable, args=arguments, env=env)
        async with Client(parameters) as client:
            for allowed, refused in pairs:
                allowed_cell, allowed_failed = await _make_call(client, allowed, root)
                refused_cell, refused_failed = await _make_call(client, refused, root)
                table.add_row(allowed_cell, refused_cell)
                if allowed_failed or not refused_failed:
                    as_expected = False
        console.print(table)
    as_expected &= await _wreck_and_undo(root, env, console)
    lines = len((root / "audit.jsonl").read_text().splitlines())
    console.print(f"The audit log has {lines} lines." if as_expected else "A call went wrong. Run `stockade doctor`.")
    return as_expected
