"""Each user's own front, sessions and sandboxes. Users share no object but the policy's text."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from stockade.assembly import build_gate
from stockade.monitor.gate import Gate
from stockade.monitor.reload import ReloadingGate
from stockade.protocol.http.capacity import Capacity
from stockade.protocol.http.identity import Person
from stockade.protocol.server import Front
from stockade.registry import enabled_servers, installation
from stockade_policy.loading.load import for_user
from stockade_policy.policy import Policy

SESSION_SECONDS = 1800
MAX_SESSIONS = 100
MAX_USERS = 1000
START_SECONDS = 2

_log = logging.getLogger(__name__)


class User:
    def __init__(self, person: Person, shared: Callable[[], Policy]) -> None:
        self._person = person
        self._shared = shared
        self._reloading = ReloadingGate(self._build_gate)
        self._front = Front("serve", self._reloading)
        # The SDK's limit on a body is lifted: `App` has checked the size already, against a limit that can change.
        self.sessions = StreamableHTTPSessionManager(
            self._front.server,
            session_idle_timeout=SESSION_SECONDS,
            max_sessions=MAX_SESSIONS,
            max_request_body_size=1 << 40,
        )
        self.open_requests = 0  # requests in progress
        self.calls = 0  # the open requests that still await a reply
        self.is_outdated = False  # the policy has changed
        self.last_used = time.monotonic()  # when a request last began or ended
        self.ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def _build_gate(self) -> Gate:
        policy = for_user(self._shared(), self._person.name, installation(), self._person.claimed)
        return build_gate(policy, enabled_servers(policy))

    async def _run(self) -> None:
        try:
            await self._reloading.gate.recover()
        except OSError as error:  # the user's requests must not wait for ever; their next change tries again
            _log.error("a cut-off change could not be recovered: %s", error)
        async with self.sessions.run():
            self.ready.set()
            await self._stopping.wait()
        await self._front.conversations.close()
        await self._reloading.gate.retire()
        await self._reloading.close()

    async def follow_policy(self) -> None:
        self._reloading.replace(self._build_gate())
        self.is_outdated = False
        await self._front.tools_changed()

    @property
    def busy(self) -> bool:
        return self._reloading.busy

    def drop_unstarted(self) -> None:
        self._front.conversations.drop_unstarted()

    @property
    def can_suspend(self) -> bool:
        return not (self.calls or self.busy or any(service.has_jobs for service in self._reloading.gate.services))

    async def suspend(self) -> None:
        await self._reloading.gate.suspend()

    async def stop(self) -> None:
        self._stopping.set()
        await self._task


class Users:
    def __init__(self, shared: Callable[[], Policy]) -> None:
        self._shared = shared
        self._users: dict[Person, User] = {}
        self._awake: dict[User, None] = {}  # the users that may have sandboxes, the least recently used first
        self._starting = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        self.queued = 0  # requests that wait for their turn to start sandboxes
        self.capacity = Capacity()

    @property
    def busy(self) -> bool:
        """Whether any call runs. A call can outlive its request, or wait between two requests."""
        return any(user.busy for user in self._users.values())

    def drop_unstarted(self) -> None:
        for user in self._users.values():
            user.drop_unstarted()

    def is_awake(self, person: Person) -> bool:
        return self._users.get(person) in self._awake

    @asynccontextmanager
    async def turn_to_start(self) -> AsyncIterator[None]:
        """Limit how many users start sandboxes at once, so that the others are still served.

        A slow call gives its turn up after START_SECONDS.
        """
        self.queued += 1
        try:
            await self._starting.acquire()
        finally:
            self.queued -= 1
        with ExitStack() as turn:
            turn.callback(self._starting.release)
            turn.callback(asyncio.get_running_loop().call_later(START_SECONDS, turn.close).cancel)
            yield

    async def get(self, person: Person) -> User | None:
        """Return the person's `User`, made at their first request, or None if there are too many users."""
        if person in self._users and self._users[person].is_outdated:
            await self._update(person)
        if person not in self._users and len(self._users) < MAX_USERS:
            self._users[person] = User(person, self._shared)
        if user := self._users.get(person):
            await user.ready.wait()
        return user

    async def make_room(self, user: User, calls: int = 1) -> bool:
        """Make room for more calls of this user, by suspending idle users. Return whether that succeeded."""
        exact = False
        while True:
            may_be_awake = user in self._awake or len(self._awake) < self.capacity.max_awake
            if may_be_awake and self.capacity.fits(calls + sum(each.calls for each in self._awake), exact=exact):
                self._awake.pop(user, None)
                self._awake[user] = None
                return True
            idle = next((other for other in self._awake if other.can_suspend), None)
            if not idle:
                return False
            del self._awake[idle]
            await idle.suspend()
            exact = True

    async def follow_policy(self) -> None:
        """Move the users to the new policy one by one, so that others are served meanwhile.

        All are marked first. `get` updates a marked user, so no new request is served under the old policy.
        """
        for user in self._users.values():
            user.is_outdated = True
        for person in list(self._users):
            await self._update(person)
            await asyncio.sleep(0)

    async def _update(self, person: Person) -> None:
        try:
            if (user := self._users.get(person)) and user.is_outdated:
                await user.follow_policy()
        except Exception as error:
            _log.error("The changed policy does not load for %r, who is cut off: %s", person.name, error)
            await self._drop(person)

    async def sweep(self) -> None:
        """For ever, suspend the users who are idle, and drop those whose sessions have expired."""
        while True:
            idle = self._shared().document.http.idle
            await asyncio.sleep(min(5, idle / 2))
            for person, user in list(self._users.items()):
                unused_for = time.monotonic() - user.last_used
                if unused_for > max(idle, SESSION_SECONDS) and not user.open_requests:
                    await self._drop(person)
                elif unused_for > idle and user in self._awake and not user.busy:
                    del self._awake[user]
                    await user.suspend()

    async def _drop(self, person: Person) -> None:
        if user := self._users.pop(person, None):
            self._awake.pop(user, None)
            await user.stop()

    async def close(self) -> None:
        await asyncio.gather(*map(self._drop, list(self._users)))
