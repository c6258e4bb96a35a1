"""A small read over HTTP against an echo on the SDK's stock server, and 50 users at once."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import calling, compare, megabytes, ours, report
from stockade.attacks.cluster import free_port
from stockade.attacks.web import WebClient, WebServer, entry_for

ECHO = """
import sys
from mcp.server.mcpserver import MCPServer
server = MCPServer("echo", log_level="WARNING")
@server.tool()
async def echo(text: str) -> str:
    return text
print(f"Serving at http://127.0.0.1:{sys.argv[1]}/mcp", file=sys.stderr, flush=True)
server.run("streamable-http", port=int(sys.argv[1]))
"""
NAMES = [f"user{number}" for number in range(50)]


def work(port, name):
    client = WebClient(port, name).initialize()
    for number in range(50):
        calling(client, "write_file", path="small", content=f"{name} {number}")()
        assert client.call("read_text_file", path="small").text == f"{name} {number}"


def main(folder):
    http = {"users": {name: entry_for(name) for name in NAMES}}
    command = ours("serve", folder, files={"write": ["users/${user}"]}, filesystem={}, http=http)
    with (
        WebServer([sys.executable, "-c", ECHO, str(free_port())]) as stock,
        WebServer([*command, "--http", ":0"]) as mine,
    ):
        before = megabytes(mine, "VmRSS")
        with ThreadPoolExecutor(len(NAMES)) as threads:
            list(threads.map(work, [mine.port] * len(NAMES), NAMES))
        report("each of 50 users, who met no error", (megabytes(mine, "VmRSS") - before) / len(NAMES), 30, unit=" MB")
        for protocol, begin in (("2026-07-28", lambda client: client), ("2025-11-25", WebClient.initialize)):
            read = calling(begin(WebClient(mine.port, NAMES[0])), "read_text_file", path="small")
            compare(
                f"a small read, {protocol}",
                read,
                calling(begin(WebClient(stock.port)), "echo", text="user0 49"),
                1000,
                1.3,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch).resolve())
