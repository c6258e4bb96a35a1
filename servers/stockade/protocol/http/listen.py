"""Listening, and stopping without cutting a call off."""

import asyncio
import logging
import re
import signal
import socket
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import uvicorn
import uvloop

from stockade.assembly import import_servers
from stockade.calls.tool import Failure
from stockade.monitor.audit import telemetry
from stockade.monitor.gate import Gate
from stockade.monitor.reload import ReloadingGate
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.protocol.http import capacity
from stockade.protocol.http.app import App
from stockade.protocol.server import import_handlers
from stockade.registry import enabled_servers
from stockade_policy.policy import Policy
from stockade_policy.scalars import MAX_PORT

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # uvicorn's own signal handlers would end event streams at once


def _host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[?(?P<host>.*?)\]?:)?(?P<port>\d{1,5})", address)
    if not found or int(found["port"]) > MAX_PORT:
        raise Failure("The address is HOST:PORT, such as 127.0.0.1:8080.")
    return found["host"] or "127.0.0.1", int(found["port"])


def serve_http(address: str, load: Callable[[], Policy]) -> None:
    host, port = _host_and_port(address)

    def without_servers() -> Gate:
        policy = load()
        import_servers(policy, enabled_servers(policy))  # each user's gate is made at their first request
        return Gate(policy, Launcher(policy), [])

    descriptors = capacity.raise_descriptor_limit()
    shared = ReloadingGate(without_servers)
    import_handlers("serve")
    app = App(shared, host)
    http = shared.gate.policy.document.http
    if not http.oauth and not any(user.token_sha256 for user in http.users.values()):
        raise Failure("Nobody could sign in. Add a user with `stockade token USER`, or set http.oauth.")
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=1,
        ssl_certfile=http.tls.certificate if http.tls else None,
        ssl_keyfile=http.tls.key if http.tls else None,
    )
    try:
        config.load()
    except OSError as error:
        raise Failure(f"http.tls cannot be loaded: {error}. Name a PEM certificate and its key.") from None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise Failure(f"{address} cannot be listened on: {error.strerror}.") from None
    shared.start()
    if not http.tls and host not in ("127.0.0.1", "::1", "localhost"):
        _log.warning("Tokens travel in the clear. Set http.tls, or put a TLS proxy in front.")
    if descriptors < capacity.RECOMMENDED_DESCRIPTORS:
        _log.warning("Only %d files may be open, so fewer users are served at a time. Raise LimitNOFILE.", descriptors)
    scheme = "https" if http.tls else "http"
    _log.warning("Serving at %s://%s:%d/mcp", scheme, host, listener.getsockname()[1])
    telemetry.start()
    uvloop.run(_run(_Server(config), listener, app, shared))


async def _run(server: _Server, listener: socket.socket, app: App, shared: ReloadingGate) -> None:
    signals = asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    async with asyncio.TaskGroup() as group:
        group.create_task(server.serve([listener]))
        background = [group.create_task(shared.watch(app.follow_policy)), group.create_task(app.users.sweep())]
        background.append(group.create_task(shared.gate.remove_abandoned()))
        await signals.get()
        app.draining = True
        while (app.unanswered or app.users.busy) and signals.empty():  # a second signal ends the wait
            app.users.drop_unstarted()
            await asyncio.sleep(0.05)
        for task in background:
            task.cancel()
        await app.users.close()
        server.should_exit = True
