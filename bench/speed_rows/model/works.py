"""The kinds of work. Each is called with a side, returns its figure, and raises if the call has failed."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from harness import family, megabytes
from stockade.attacks.session import Result

SETTLING_SECONDS = 1  # for the sandboxes that a server starts ahead of the next call


class CallFailed(Exception):
    pass


def timed(function, *arguments, **keywords):
    """The milliseconds that it took, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return (time.perf_counter() - start) * 1000, result


class Work:
    unit = "ms"
    transports = ("stdio",)
    covers = None
    _expected = ""

    def expecting(self, pattern):
        """For a call that could do nothing, or the wrong thing, without an error. A named group is remembered."""
        self._expected = pattern
        return self

    def _check(self, side, what, text, *, failed):
        found = re.search(self._expected, text)
        if failed or not found:
            lack = "" if failed else f" did not say {self._expected!r}"
            raise CallFailed(f"{what}{lack}: {text[:3000]}")
        side.remembered |= found.groupdict()


class Request(Work):
    """Made by a server's `call` or `request`."""

    def __init__(self, server, covers, method, params):
        self.server, self.covers, self.method, self.params = server, covers, method, params
        self.label, self.transports = server.label, server.transports

    def send(self, side, client):
        taken, message = timed(client.request, self.method, side.fill(self.params))
        result = Result(message)
        self._check(side, f"{self.covers} on {side.name}", "\n".join(result.blocks), failed=result.failed)
        return taken

    def __call__(self, side):
        return self.send(side, side.client(self.server))


class FirstReply(Work):
    """From the start of a server's process to its reply to this request."""

    def __init__(self, request):
        self.request, self.server = request, request.server
        self.label, self.covers, self.transports = self.server.label, self.server.covers, self.server.transports

    def __call__(self, side):
        side.stop_server()
        self.server.command(side)  # builds and installs what the command names
        starting, client = timed(side.client, self.server)
        taken = starting + self.request.send(side, client)
        side.stop_server()
        return taken


def sum_of_peaks(client):
    return megabytes(client)


def proportional_set_size(client):
    """A page that several processes share is divided among them."""
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in family(client.process.pid))
    return sum(int(rollup.partition("\nPss:")[2].split()[0]) for rollup in rollups) / 1024


class Memory(Work):
    """Of new servers, all running at once, after they have answered these requests."""

    unit = "MB"

    def __init__(self, measure, *requests):
        self.measure, self.requests = measure, requests
        self.label, self.transports = requests[0].label, requests[0].transports

    def __call__(self, side):
        side.stop_server()
        with ExitStack() as running:
            servers = dict.fromkeys(request.server for request in self.requests)
            clients = {server: running.enter_context(server.start(side)) for server in servers}
            for request in self.requests:
                request.send(side, clients[request.server])
            time.sleep(SETTLING_SECONDS)
            return sum(map(self.measure, clients.values()))


class Program(Work):
    """It runs in the project, unless `folder` says otherwise."""

    def __init__(self, *argv, label="", folder="$tree", stdin="", exit_code=0, needs_terminal=False):
        self.argv, self.label, self.folder = argv, label or f"`{argv[0]}`", folder
        self.stdin, self.exit_code, self.needs_terminal = stdin, exit_code, needs_terminal

    def __call__(self, side):
        argv = side.fill(self.argv)
        options = {"cwd": side.fill(self.folder), "env": side.env, "capture_output": True}
        with ExitStack() as opened:
            if self.needs_terminal:
                _, options["stdin"] = (opened.enter_context(open(end, "rb")) for end in os.openpty())
            else:
                options["input"] = side.fill(self.stdin).encode()
            taken, done = timed(subprocess.run, argv, **options)
        what = f"{' '.join(map(str, argv))} (exit code {done.returncode})"
        output = (done.stdout + done.stderr).decode(errors="replace")
        self._check(side, what, output, failed=done.returncode != self.exit_code)
        return taken


class Subcommand(Program):
    def __init__(self, name, *arguments, **options):
        super().__init__("$stockade", *name.split(), *arguments, **options)
        self.covers = f"stockade {name}"


class Sql(Work):
    """On a connection that stays open."""

    label = "psycopg"

    def __init__(self, statement):
        self.statement = statement

    def __call__(self, side):
        connection, statement = side.connection, side.fill(self.statement)

        def run():
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

        return timed(run)[0]


def importing(module, code=""):
    return Program(sys.executable, "-c", code or f"import {module}", label=f"`import {module}`", folder="$root")


IMPORT_CLICK = importing("click")
IMPORT_SDK = importing("mcp", "import mcp, os; os._exit(0)")
BWRAP = ("bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
BWRAP_TRUE = Program(*BWRAP, "true", label="`bwrap … true`", folder="$root")
