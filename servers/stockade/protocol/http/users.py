"""Each user's own front, sessions and sandboxes. Users share no object but the policy's text."""

import asyncio
import logging
import time
from collections.abc import Callable

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from stockade.monitor.gate import Gate
from stockade.monitor.reload import ReloadingGate
from stockade.protocol.server import Front
from stockade.registry import assemble, installation, turned_on
from stockade_policy.loading.load import for_user
from stockade_policy.policy import Policy

SESSION_SECONDS = 1800
MAX_SESSIONS = 100
MAX_USERS = 1000

_log = logging.getLogger(__name__)


class User:
    def __init__(self, name: str, shared: Callable[[], Policy]) -> None:
        self._name = name
        self._shared = shared
        self._reloading = ReloadingGate(self._gate)
        self._front = Front("serve", self._reloading)
        # The size of a body has been checked already, by a limit that can change.
        self.sessions = StreamableHTTPSessionManager(
            self._front.server,
            session_idle_timeout=SESSION_SECONDS,
            max_sessions=MAX_SESSIONS,
            max_request_body_size=1 << 40,
        )
        self.open = 0  # requests in progress
        self.used = time.monotonic()  # when one last began or ended
        self.ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def _gate(self) -> Gate:
        policy = for_user(self._shared(), self._name, installation())
        return assemble(policy, turned_on(policy))

    async def _run(self) -> None:
        await self._reloading.gate.recover()
        async with self.sessions.run():
            self.ready.set()
            await self._stopping.wait()
        await self._front.conversations.close()
        await self._reloading.gate.retire()
        await self._reloading.close()

    async def follow_policy(self) -> None:
        self._reloading.replace(self._gate())
        await self._front.tools_changed()

    @property
    def busy(self) -> bool:
        return self._reloading.busy

    def drop_unstarted(self) -> None:
        self._front.conversations.drop_unstarted()

    async def rest(self) -> None:
        """Stop the sandboxes. The next call starts new ones."""
        for service in self._reloading.gate.services:
            if not self._reloading.gate.running:
                await service.close()

    async def stop(self) -> None:
        self._stopping.set()
        await self._task


class Users:
    def __init__(self, shared: Callable[[], Policy]) -> None:
        self._shared = shared
        self._users: dict[str, User] = {}

    @property
    def busy(self) -> bool:
        """A call can outlive its request, or wait between two."""
        return any(user.busy for user in self._users.values())

    def drop_unstarted(self) -> None:
        for user in self._users.values():
            user.drop_unstarted()

    async def get(self, name: str) -> User | None:
        """None if there is no room."""
        if name not in self._users and len(self._users) < MAX_USERS:
            self._users[name] = User(name, self._shared)
        if user := self._users.get(name):
            await user.ready.wait()
        return user

    async def follow_policy(self) -> None:
        for name, user in list(self._users.items()):
            try:
                await user.follow_policy()
            except Exception as error:
                _log.error("The changed policy does not load for %r, who is cut off: %s", name, error)
                await self._drop(name)

    async def sweep(self) -> None:
        while True:
            idle = self._shared().document.http.idle
            await asyncio.sleep(min(5, idle / 2))
            for name, user in list(self._users.items()):
                unused_for = time.monotonic() - user.used
                if unused_for > max(idle, SESSION_SECONDS) and not user.open:
                    await self._drop(name)
                elif unused_for > idle:
                    await user.rest()

    async def _drop(self, name: str) -> None:
        if user := self._users.pop(name, None):
            await user.stop()

    async def close(self) -> None:
        await asyncio.gather(*map(self._drop, list(self._users)))
