"""`stockade serve` as a whole: its memory, its list of tools, and what only HTTP has."""

import sys
from concurrent.futures import ThreadPoolExecutor

from speed_rows.command import SUCCESS
from speed_rows.model.row import ONCE, SLOW, Row
from speed_rows.model.servers import (
    REFERENCE_FILESYSTEM,
    REFERENCE_GIT,
    REFERENCE_POSTGRES,
    USERS,
    HttpServer,
    Serve,
    WebSession,
)
from speed_rows.model.works import IMPORT_SDK, FirstReply, Memory, proportional_set_size, sum_of_peaks
from speed_rows.model.worlds import ONE_FILE, REPOSITORY
from stockade.attacks.cluster import free_port

ALL_SERVERS = Serve(
    files={"write": ["$tree"]},
    filesystem={},
    git={},
    postgres={"databases": {"shop": {"url": "$url"}}},
    command={"programs": {"true": {}}},
)
FOR_A_TEAM = Serve(transports=["http"], files={"write": ["$root/users/$${user}"]}, filesystem={})
ECHO = """
import socket, sys, threading, time
from mcp.server.mcpserver import MCPServer
server = MCPServer("echo", log_level="WARNING")
@server.tool()
async def echo(text: str) -> str:
    return text
port = int(sys.argv[1])
def announce_once_listening():
    while socket.socket().connect_ex(("127.0.0.1", port)):
        time.sleep(0.02)
    print(f"Serving at http://127.0.0.1:{port}/mcp", file=sys.stderr, flush=True)
threading.Thread(target=announce_once_listening, daemon=True).start()
server.run("streamable-http", port=port)
"""


def one_call_each(filesystem, git, postgres):
    return [
        filesystem.call("list_directory", path="$tree"),
        git.call("git_status", repo_path="$tree"),
        postgres.call("query", sql="SELECT 1"),
    ]


def memory(name, measure, **options):
    command = ALL_SERVERS.call("run_command", command=["true"]).expecting(SUCCESS)
    ours = Memory(measure, command, *one_call_each(ALL_SERVERS, ALL_SERVERS, ALL_SERVERS))
    references = Memory(measure, *one_call_each(REFERENCE_FILESYSTEM, REFERENCE_GIT, REFERENCE_POSTGRES))
    references.label = "the three references"
    return Row(name, REPOSITORY, ours, references, pace=ONCE, **options)


def over_an_echo(name, is_stateless):
    ours = Serve(transports=["http"], is_stateless=is_stateless, files={"write": ["$tree"]}, filesystem={})
    argv = [sys.executable, "-c", ECHO, lambda side: str(free_port())]
    stock = HttpServer("an echo on the SDK", argv, is_stateless=is_stateless)
    text = {"text": lambda side: (side.tree / "small.txt").read_text()}
    return Row(name, ONE_FILE, ours.call("read_text_file", path="small.txt"), stock.call("echo", **text))


class MemoryOfEachUser(Memory):
    """What each further user adds, once all have made the requests at the same time."""

    def __call__(self, side):
        first = side.client(self.requests[0].server)

        def work(name):
            session = WebSession(first, name).initialize()
            for request in self.requests:
                request.send(side, session)

        work(USERS[0])
        before = self.measure(first)
        with ThreadPoolExecutor(len(USERS)) as threads:
            list(threads.map(work, USERS[1:]))
        added = self.measure(first) - before
        side.stop_server()
        return added / len(USERS[1:])


ROWS = [
    over_an_echo("http:session", is_stateless=False),
    over_an_echo("http:stateless", is_stateless=True),
    Row(
        "memory:each_user",
        ONE_FILE,
        MemoryOfEachUser(proportional_set_size, FOR_A_TEAM.call("write_file", path="small", content="x")),
        Memory(proportional_set_size, REFERENCE_FILESYSTEM.call("write_file", path="$tree/small", content="x")),
        pace=ONCE,
    ),
    Row("tools/list", REPOSITORY, ALL_SERVERS.request("tools/list"), REFERENCE_FILESYSTEM.request("tools/list")),
    Row("serve", REPOSITORY, FirstReply(ALL_SERVERS.call("list_directory", path="$tree")), IMPORT_SDK, pace=SLOW),
    memory("memory:pss", proportional_set_size, target=0.8),
    memory("memory:peaks", sum_of_peaks),
]
