"""Forwards the ports of jobs. Other commands and the host's loopback reach those ports, and nothing else in a job."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from stockade_sandbox.launch import Sandbox
from stockade_sandbox.network import LOCALHOST, Unreachable
from stockade_sandbox.network_access import NetworkAccess
from stockade_sandbox.relay import Relay


@dataclass
class _Member:
    own: Sequence[int]
    shared: set[int]  # other jobs' ports that are already forwarded on this job's loopback


class Ports:
    def __init__(self) -> None:
        self._members: dict[Sandbox, _Member] = {}
        self._host = Relay(NetworkAccess(()))
        self._on_host: set[int] = set()
        self._opening = asyncio.Lock()
        self._sharing: set[asyncio.Task[None]] = set()

    @property
    def open(self) -> set[int]:
        return {port for member in self._members.values() for port in member.own}

    async def connect(self, port: int, protocol: asyncio.Protocol) -> None:
        """Connect to the newest job that listens on the port. Several jobs of one rule have the same ports."""
        for sandbox, member in reversed(list(self._members.items())):
            if port in member.own and sandbox.relay and sandbox.relay.loopback:
                with suppress(Unreachable):
                    return await sandbox.relay.loopback.connect("localhost", port, protocol)
        raise Unreachable(f"localhost:{port}: no job listens there yet")

    async def add(self, sandbox: Sandbox, own: Sequence[int], shared: Sequence[int], *, on_host: bool) -> list[str]:
        """Open the job's ports to other jobs, and to the host if `on_host`. Return a sentence for each port."""
        self._members[sandbox] = _Member(own, set(shared))
        for other, member in self._members.items():
            for port in self.open - member.shared - set(member.own):
                member.shared.add(port)
                task = asyncio.create_task(self._share(other, port))  # not awaited: the other job may be stalled
                self._sharing.add(task)
                task.add_done_callback(self._sharing.discard)
        sentences = []
        for port in own:
            async with self._opening:
                problem = await self._listen_on_host(port) if on_host else "they are not at this machine"
            who = f"Other commands, but not the user ({problem})," if problem else "Other commands and the user"
            sentences.append(f"{who} can reach it at localhost:{port}.")
        self._close_unused()  # the job may have ended meanwhile
        return sentences

    async def _share(self, sandbox: Sandbox, port: int) -> None:
        if not sandbox.relay:
            return
        await sandbox.relay.share(port, self.connect)
        if port not in self.open or sandbox not in self._members:
            sandbox.relay.unshare(port)

    async def _listen_on_host(self, port: int) -> str:
        """Listen on the host's loopback. Return why that is not possible, or an empty string."""
        if port in self._on_host:
            return ""
        for host in LOCALHOST:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                await self._host.accept_shared(socket.create_server((host, port), family=family), port, self.connect)
            except OSError as error:
                if error.errno == errno.EADDRINUSE or family == socket.AF_INET:  # a machine may lack IPv6
                    self._leave_host(port)
                    if error.errno == errno.EADDRINUSE:
                        return "the port is in use on their machine"
                    return f"the port cannot be opened on their machine ({os.strerror(error.errno or 0)})"
        self._on_host.add(port)
        return ""

    def _leave_host(self, port: int) -> None:
        self._on_host.discard(port)
        self._host.unshare(port)

    def remove(self, sandbox: Sandbox) -> None:
        self._members.pop(sandbox, None)
        self._close_unused()

    def _close_unused(self) -> None:
        for port in self._on_host - self.open:
            self._leave_host(port)
        for sandbox, member in self._members.items():
            for port in member.shared - self.open:
                member.shared.discard(port)
                if sandbox.relay:
                    sandbox.relay.unshare(port)
