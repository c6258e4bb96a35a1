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

from stockade.calls.tool import Failure
from stockade.monitor import telemetry
from stockade.monitor.gate import Gate
from stockade.monitor.reload import ReloadingGate
from stockade.protocol.http.app import App
from stockade_policy.policy import Policy

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # on its own signal handling, event streams would end at once


def serve_http(address: str, load: Callable[[], Policy]) -> None:
    if not (found := re.fullmatch(r"(?:\[?(.*?)\]?:)?(\d{1,5})", address)) or int(found[2]) >= 1 << 16:
        raise Failure("The address is HOST:PORT, such as 127.0.0.1:8080.")
    host, shared = found[1] or "127.0.0.1", ReloadingGate(lambda: Gate(load(), []))
    app, http = App(shared, host), shared.gate.policy.document.http
    if not http.oauth and not any(user.token_sha256 for user in http.users.values()):
        raise Failure("Nobody could sign in. Add a user with `stockade token USER`, or set http.oauth.")
    certificate, key = (http.tls.certificate, http.tls.key) if http.tls else (None, None)
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, server_header=False, timeout_keep_alive=75,
        timeout_graceful_shutdown=1, ssl_certfile=certificate, ssl_keyfile=key,
    )  # fmt: skip
    try:
        config.load()
    except OSError as error:
        raise Failure(f"http.tls cannot be loaded: {error}. Name a PEM certificate and its key.") from None
    try:
        listener = socket.create_server(
            (host, int(found[2])), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise Failure(f"{address} cannot be listened on: {error.strerror}.") from None
    shared.start()
    if not http.tls and host not in ("127.0.0.1", "::1", "localhost"):
        _log.warning("Tokens travel in the clear. Set http.tls, or put a TLS proxy in front.")
    _log.warning("Serving at http%s://%s:%d/mcp", "s" * bool(http.tls), host, listener.getsockname()[1])
    telemetry.start()
    uvloop.run(_run(_Server(config), listener, app, shared))


async def _run(server: _Server, listener: socket.socket, app: App, shared: ReloadingGate) -> None:
    signals = asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    async with asyncio.TaskGroup() as group:
        group.create_task(server.serve([listener]))
        chores = [group.create_task(shared.watch(app.follow_policy)), group.create_task(app.users.sweep())]
        await signals.get()
        app.draining = True
        while (app.unanswered or app.users.busy) and signals.empty():  # a second signal ends the wait
            await asyncio.sleep(0.05)
        for chore in chores:
            chore.cancel()
        await app.users.close()
        server.should_exit = True
