"""Sandboxes that are started first, and then wait for their command.

Starting is the slow part of a launch. So each call leaves a spare sandbox for the next call under the same rule. A
spare is used only if nothing that it was made from has changed.
"""

import asyncio
import dataclasses
import os
import stat
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Self, TypeVar

from stockade.guards.birth_time import birth_time_ns
from stockade.guards.facts import Found
from stockade.guards.steps import Update
from stockade.history.recovery import run_uncancelled
from stockade.monitor.sandboxes.process import StartedSandbox
from stockade.programs.guard import require_few_mounts
from stockade.programs.layers import private_layer
from stockade.programs.sandbox import ProgramSandbox, sockets_by_landlock
from stockade.programs.specs import with_exec_shim
from stockade.programs.steps import Shared
from stockade_policy.paths import upwards
from stockade_sandbox.spec import SandboxSpec

SPARE_SECONDS = 60.0
IDLE_SECONDS = 3.0  # after this, a spare gives way to a newer one
START_DELAY_SECONDS = 0.02  # a quick command has had its reply by then, and does not compete with its spare's start
START_SECONDS = 0.1  # a call that follows another sooner than this may have to wait for its sandbox
MAX_CLOSING = 2
MAX_SPARES = 4  # in this process, however many rules and users there are


class PrestartedSandbox:
    """A sandbox on the grants themselves."""

    def __init__(self, sandbox: ProgramSandbox, found: Found, spec: SandboxSpec, stdin: int | None = None) -> None:
        """Create this right after the survey. Nothing runs until `start` or `ready` is called."""
        self.sandbox = sandbox
        self.created_at = time.monotonic()
        self._found = found
        self._made_from = dataclasses.replace(spec, directory="/", waits_for_command=True)
        self._stdin = stdin
        self._stack = AsyncExitStack()
        self._starting: asyncio.Task[None] | None = None
        mounted = [*spec.read, *spec.write, *spec.masks, *spec.pinned, spec.home or "/"]
        self._identities = _identities(mounted)
        # These paths are mounted or lie on the way to a mount, and a layer has copied their modes.
        self._looked_up = {above for path in mounted for above in upwards(path)}
        self._is_outdated = False
        self._versions = sandbox.launcher.history.scratch_version, sandbox.launcher.mounts.version()
        self._listen(self._note)

    def _listen(self, listener: Callable[[Update], None]) -> None:
        listeners = self.sandbox.launcher.watcher.listeners
        listeners.add(listener)
        self._stack.callback(listeners.discard, listener)

    def _note(self, update: Update) -> None:
        is_touched = not self._looked_up.isdisjoint(update.changed)
        self._is_outdated |= (
            is_touched or update.lost_track or not self._found.hidden.keys().isdisjoint(update.appeared)
        )

    def start(self) -> asyncio.Task[None]:
        self._starting = self._starting or asyncio.create_task(self._start())
        return self._starting

    async def _start(self) -> None:
        self.spec = await self._whole_spec()
        require_few_mounts(self.spec, self._found)
        self.started = StartedSandbox(self.spec, (), self._stdin, confined=True)
        self._stack.push_async_callback(self.started.aclose)

    async def _whole_spec(self) -> SandboxSpec:
        return with_exec_shim(sockets_by_landlock(self._made_from))

    async def ready(self) -> None:
        """Wait until the sandbox has started, or raise the error that prevented that."""
        await asyncio.shield(self.start())

    def can_replace(self, fresh: Self) -> bool:
        """Return whether this sandbox is the same as `fresh`, which was created just now, would be."""
        if self._is_outdated or self._has_ended() or self._versions != fresh._versions:
            return False
        is_alike = self._made_from == fresh._made_from and self._found == fresh._found
        return is_alike and self._identities == fresh._identities

    def _has_ended(self) -> bool:
        if not self._starting or not self._starting.done():
            return False
        return bool(self._starting.exception()) or not self.started.sandbox.running

    async def aclose(self) -> None:
        async def close() -> None:
            if self._starting:
                await asyncio.gather(self._starting, return_exceptions=True)
            await self._stack.aclose()

        await run_uncancelled(close())


class PrestartedInLayer(PrestartedSandbox):
    """A sandbox in a layer of its own."""

    def __init__(
        self, sandbox: ProgramSandbox, found: Found, spec: SandboxSpec, stdin: int | None, shared: Shared
    ) -> None:
        super().__init__(sandbox, found, spec, stdin)
        self._shared = shared

    async def _whole_spec(self) -> SandboxSpec:
        sandbox = self.sandbox
        self.layer = await self._stack.enter_async_context(private_layer(sandbox.launcher, sandbox.guard.pool))
        self._listen(self.layer.note)
        spec = await sandbox.cover(self._made_from, self._found, self.layer, grants=True)
        return await sandbox.completed(spec, self._shared)

    async def ready(self) -> None:
        await super().ready()
        await self.layer.begin()


def _identities(paths: list[str]) -> dict[str, tuple[int, int, int | None]]:
    """Return what tells each path from one that has replaced it. A new entry can get the inode of the old one."""
    found = {}
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path)
            since = birth_time_ns(path) if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns
            found[path] = status.st_ino, status.st_mode, since
    return found


P = TypeVar("P", bound=PrestartedSandbox)

_all_spares: dict[PrestartedSandbox, "Spares"] = {}  # with their holders, the oldest first


class Spares:
    """Holds a spare sandbox for each rule that was used lately, and clears used sandboxes away after the reply."""

    def __init__(self) -> None:
        self._by_rule: dict[str, tuple[PrestartedSandbox, list[asyncio.TimerHandle]]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def swap(self, fresh: P) -> P | None:
        """Keep `fresh` for the next call. Return the spare that was kept for this call, if it is just the same."""
        spare = self._take(fresh.sandbox.key)
        if isinstance(spare, type(fresh)) and spare.can_replace(fresh):
            is_in_a_hurry = fresh.created_at - spare.created_at < START_SECONDS
            self._keep(fresh, delay=0 if is_in_a_hurry else START_DELAY_SECONDS)
            return spare
        if spare:
            self.close_later(spare)
        self._keep(fresh, delay=START_DELAY_SECONDS)
        return None

    def _keep(self, spare: PrestartedSandbox, delay: float) -> None:
        key, program = spare.sandbox.key, spare.sandbox.program
        # A view of git and shared files must be set up at the time of the call, so they rule out a spare.
        if program.git != "hidden" or program.shared or not self._make_room():
            self.close_later(spare)
            return
        loop = asyncio.get_running_loop()
        timers = [loop.call_later(delay, spare.start), loop.call_later(SPARE_SECONDS, self._drop, key)]
        self._by_rule[key] = spare, timers
        _all_spares[spare] = self

    @staticmethod
    def _make_room() -> bool:
        """Only an idle spare gives way. With many rules in turn, each would otherwise go just before its call."""
        if len(_all_spares) >= MAX_SPARES:
            oldest, holder = next(iter(_all_spares.items()))
            if time.monotonic() - oldest.created_at > IDLE_SECONDS:
                holder._drop(oldest.sandbox.key)
        return len(_all_spares) < MAX_SPARES

    def _take(self, key: str) -> PrestartedSandbox | None:
        if key not in self._by_rule:
            return None
        spare, timers = self._by_rule.pop(key)
        for timer in timers:
            timer.cancel()
        del _all_spares[spare]
        return spare

    def _drop(self, key: str) -> None:
        if spare := self._take(key):
            self.close_later(spare)

    def close_later(self, prestarted: PrestartedSandbox) -> None:
        """Remove a sandbox's layer in the background. No program may be running in it."""
        closing = asyncio.create_task(prestarted.aclose())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)

    async def catch_up(self) -> None:
        """Wait while many sandboxes are still being removed, since each holds descriptors."""
        while len(self._closing) > MAX_CLOSING:
            await asyncio.wait(self._closing, return_when=asyncio.FIRST_COMPLETED)

    async def close(self) -> None:
        for key in list(self._by_rule):
            self._drop(key)
        await asyncio.gather(*self._closing)
