"""How to start our servers and their peers."""

import json
import time
from contextlib import contextmanager
from functools import partial

from harness import connect, node_server, python_server
from speed_rows.model.row import TRANSPORTS
from speed_rows.model.works import Program, Request
from stockade.attacks.web import WebClient, WebServer, entry_for

USERS = [f"user{number}" for number in range(50)]  # each one's token is their name
IDLE_SECONDS = 2  # less than an HTTP server keeps an idle connection


class WebSession(WebClient):
    """A client that knows its server's process, as one over stdio does, and that outlasts a long preparation."""

    def __init__(self, server, token):
        super().__init__(server.port, token)
        self.process, self.port, self._last_used = server.process, server.port, time.monotonic()

    def post(self, body, headers=None):
        if time.monotonic() - self._last_used > IDLE_SECONDS:
            self.connection.close()
        reply = super().post(body, headers)
        self._last_used = time.monotonic()
        return reply


class Server:
    """A command that serves over stdio. `covers` names it if it is a subcommand of ours."""

    transports = ("stdio",)

    def __init__(self, label, argv, covers=None):
        self.label, self.argv, self.covers = label, argv, covers

    def command(self, side):
        return side.fill(self.argv)

    def start(self, side):
        return connect(self.command(side), side.env)

    def call(self, tool, /, **arguments):
        return Request(self, tool, "tools/call", {"name": tool, "arguments": arguments})

    def request(self, method, /, **params):
        return Request(self, method, method, params)


class HttpServer(Server):
    transports = ("http",)

    def __init__(self, label, argv, covers=None, *, is_stateless=False):
        super().__init__(label, argv, covers)
        self.is_stateless = is_stateless

    @contextmanager
    def start(self, side):
        with WebServer(self.command(side), side.env) as server:
            session = WebSession(server, USERS[0])
            yield session if self.is_stateless else session.initialize()


class Serve(HttpServer):
    """`stockade serve` with these keys in its policy, over the side's transport."""

    def __init__(self, *, prefix=(), transports=TRANSPORTS, is_stateless=False, limits=None, **keys):
        argv = [*prefix, "$stockade", "serve", "--policy"]
        super().__init__("ours, with little to do", argv, "stockade serve", is_stateless=is_stateless)
        self.transports = transports
        self.keys = {"version": 1, "limits": {"calls_per_minute": 10**8, **(limits or {})}, **keys}

    def policy(self, side):
        """The path of the policy, which is written and pinned when it is first asked for."""
        if self not in side.policies:
            keys = side.fill(self.keys)
            if side.transport == "http":
                keys["http"] = {"users": {name: entry_for(name) for name in USERS}}
            path = side.root / f"policy{len(side.policies)}.yaml"
            path.write_text(json.dumps(keys))
            if "servers" in keys:
                Program("$stockade", "policy", "pin", path, "--yes")(side)
            side.policies[self] = path
        return side.policies[self]

    def command(self, side):
        address = ["--http", "127.0.0.1:0"] if side.transport == "http" else []
        return [*super().command(side), self.policy(side), *address]

    def start(self, side):
        return super().start(side) if side.transport == "http" else Server.start(self, side)


def subcommand(name, *arguments):
    return Server(f"stockade {name}", ["$stockade", name, *arguments], f"stockade {name}")


def _reference(install, *arguments):
    """It is installed when it is first started."""
    return Server("the reference", lambda side: [*install(), *side.fill(arguments)])


REFERENCE_FILESYSTEM = _reference(partial(node_server, "server-filesystem", "2026.8.31"), "$tree")
REFERENCE_GIT = _reference(partial(python_server, "mcp-server-git", "2026.10.19"), "-r", "$tree")
REFERENCE_POSTGRES = _reference(partial(node_server, "server-postgres", "0.6.2"), "$url")
