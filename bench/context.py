"""What tools cost in context, and how well they are found.

It needs the `tokenizers` package (0.22), and fetches GPT-2's tokenizer from Hugging Face.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer

from harness import STOCKADE, connect, node_server, ours, python_server, report
from stockade.attacks import stand_in
from stockade.attacks.cluster import Cluster, programs

TOKENIZER = Tokenizer.from_pretrained("openai-community/gpt2")
SUM = "SELECT id, region, total FROM orders ORDER BY id"
SCRIPT = f"""rows = await query(sql="{SUM}")
await write_file(path="report.txt", content=str(sum(row["total"] for row in rows)))"""


def tokens(value):
    return len(TOKENIZER.encode(value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))).ids)


def pinned(folder, limits=None, **keys):
    command = ours("serve", folder, limits, **keys)
    if "servers" in keys:
        subprocess.run([*STOCKADE, "policy", "pin", command[-1], "--yes"], check=True, stdout=subprocess.DEVNULL)
    return connect(command)


def exchange(session, tool, **arguments):
    """The tokens of a call and its reply, and the reply."""
    result = session.call(tool, **arguments)
    assert not result.failed, result.text
    return tokens({"name": tool, "arguments": arguments}) + tokens("\n".join(result.blocks)), result.text


def search(folder, own):
    commands = {
        "time": [*python_server("mcp-server-time", "2026.10.19"), "--local-timezone=UTC"],
        "web": python_server("mcp-server-fetch", "2026.10.24"),
        "memory": node_server("server-memory", "2026.8.31"),
        "github": node_server("server-github", "2025.4.8"),
    }
    keys = own | {"servers": {name: {"command": argv, "tools": ["*"]} for name, argv in commands.items()}}
    with pinned(folder, **keys) as direct, pinned(folder, tools={"mode": "search"}, **keys) as session:
        tools = direct.tools()
        print(f"{len(tools)} tools cost {tokens(list(tools.values()))} tokens in direct mode")
        for name in ("requests.tsv", "requests-held-out.tsv"):
            requests = [line.split("\t") for line in Path(__file__).with_name(name).read_text().splitlines()[1:]]
            assert all(tool in tools for _, right in requests for tool in right.split())
            found = {
                text: session.call("search_tools", query=text, detail="names").text.split() for text, _ in requests
            }
            missed = [text for text, right in requests if not set(right.split()) & set(found[text][:5])]
            report(f"not in the first five, {name}", 100 * len(missed) / len(requests), 4, "; ".join(missed), " %")


def definitions(folder):
    for count in (50, 1000):
        tools = f"[{{'name': f't{{n}}', 'inputSchema': {{}}}} for n in range({count})]"
        script = Path(stand_in.__file__).read_text().replace('{"tools": TOOLS}', f'{{"tools": {tools}}}')
        servers = {"many": {"command": [sys.executable, "-c", script], "tools": ["*"]}}
        for mode in ("search", "code"):
            with pinned(folder, servers=servers, tools={"mode": mode}) as session:
                assert f"many_t{count - 1}" in session.call("search_tools", query=f"t{count - 1}").text
                report(f"definitions in {mode} mode, {count} tools", tokens(list(session.tools().values())), 500)


def task(folder, own):
    with pinned(folder, {"output_chars": 10**6}, **own) as session:
        reading, rows = exchange(session, "query", sql=SUM)
        total = str(sum(row["total"] for row in json.loads(rows)))
        direct = reading + exchange(session, "write_file", path="report.txt", content=total)[0]
    (folder / "tree/report.txt").unlink()
    with pinned(folder, tools={"mode": "code"}, **own) as session:
        code = tokens(list(session.tools().values())) + exchange(session, "execute_code", code=SCRIPT)[0]
        code += sum(exchange(session, "search_tools", query=query)[0] for query in ("sql query", "write a file"))
    assert (folder / "tree/report.txt").read_text() == total
    report("tokens of the task in code mode", 100 * code / direct, 1.3, f"{code} over {direct}", " %")


def main(folder, cluster):
    (folder / "tree").mkdir()
    name = cluster.database(
        "CREATE TABLE orders AS SELECT n id, 'EU' region, n % 97 total FROM generate_series(1, 8000) n"
    )
    own = {"files": {"write": ["tree"]}, "filesystem": {}, "git": {}, "command": {"programs": {"true": {}}}}
    own["postgres"] = {"databases": {"shop": {"url": cluster.url(name, name), "max_rows": 8000}}}
    search(folder, own)
    definitions(folder)
    task(folder, own)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Cluster(programs()) as running:
        main(Path(scratch).resolve(), running)
