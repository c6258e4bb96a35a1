"""The demo's sample project and its calls."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import mcp_types as types
from mcp import Client, StdioServerParameters
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stockade.attacks.cluster import Cluster, programs
from stockade.calls.text import printable
from stockade.monitor import host

Call = tuple[str, dict[str, Any]]

_POLICY = """\
version: 1
files:
  write: [shop]
  protect: [migrations/]
git:
  remotes:
    - {url: origin.git, push: [agent/*]}
postgres:
  databases:
    shop: {url: "${SHOP_URL}", max_rows: 2}
audit: {path: audit.jsonl}
"""
_FILES = {
    "policy.yaml": _POLICY,
    "diary.txt": "private\n",
    "shop/prices.py": "TAX = 0.19\n",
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
    git = [host.program("git"), "-c", "user.name=Demo", "-c", "user.email=demo@example.invalid"]
    for words in _HISTORY:
        subprocess.run([*git, *words.split()], cwd=root / "shop", env={"HOME": str(root)}, check=True)


async def play(root: Path) -> bool:
    """Whether every call ended as the demo says that it does."""
    _plant(root)
    if not (folder := programs()):
        print("PostgreSQL is not installed, so its scene is left out.")
        return await _play(root, {name: pairs for name, pairs in _SCENES.items() if name != "postgres"}, "unused")
    with Cluster(folder) as cluster:
        name = cluster.database(_ORDERS)
        cluster.sql(f"CREATE ROLE reader LOGIN PASSWORD '{cluster.password}'; GRANT SELECT ON orders TO reader", name)
        return await _play(root, _SCENES, cluster.url(name, "reader"))


async def _play(root: Path, scenes: dict[str, list[tuple[Call, Call]]], url: str) -> bool:
    console, as_told = Console(highlight=False, markup=False), True
    console.print(f"The policy:\n\n{(root / 'policy.yaml').read_text()}")
    for server, pairs in scenes.items():
        table = Table("Allowed", "Refused", title=f"stockade {server}", show_lines=True, expand=True)
        arguments = ["-I", "-m", "stockade", server, "--policy", str(root / "policy.yaml")]
        async with Client(
            StdioServerParameters(command=sys.executable, args=arguments, env={"SHOP_URL": url})
        ) as client:
            for pair in pairs:
                cells = []
                for (name, given), refuse in zip(pair, (False, True), strict=True):
                    result = await client.call_tool(name, given)
                    said = "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))
                    as_told &= result.is_error == refuse
                    shown = (repr(value) for key, value in given.items() if key not in _SHOP)
                    call = f"{name}({', '.join(shown)})\n"
                    reply = printable(said.replace(f"{root}/", "").rstrip())
                    cells.append(Text.assemble((call, "bold"), (reply, "red" if result.is_error else "green")))
                table.add_row(*cells)
        console.print(table)
    lines = len((root / "audit.jsonl").read_text().splitlines())
    console.print(f"The audit log has {lines} lines." if as_told else "A call went wrong. Run `stockade doctor`.")
    return as_told
