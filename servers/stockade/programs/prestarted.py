"""Sandboxes that are started in a layer of their own, and then wait for their command.

Starting is the slow part of a launch. So while one program runs, the next sandbox for the same rule is started. That
sandbox is used only if nothing that it was made from has changed.
"""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from stockade.guards.facts import Found
from stockade.guards.steps import Update
from stockade.history.recovery import run_uncancelled
from stockade.monitor.sandboxes.process import StartedSandbox
from stockade.programs.guard import require_few_mounts
from stockade.programs.layers import private_layer
from stockade.programs.sandbox import ProgramSandbox
from stockade_policy.paths import upwards
from stockade_sandbox.spec import SandboxSpec

SPARE_SECONDS = 60.0

Complete = Callable[[SandboxSpec], Awaitable[SandboxSpec]]  # adds what goes on top of the layer


class PrestartedSandbox:
    def __init__(self, sandbox: ProgramSandbox, found: Found, spec: SandboxSpec) -> None:
        """Create this right after the survey, and then call `start`."""
        self._sandbox = sandbox
        self._found = found
        self._made_from = dataclasses.replace(spec, directory="/")
        self._stack = AsyncExitStack()
        self._mounted = [*spec.read, *spec.write, *spec.masks, spec.home or "/"]
        self._inodes_and_modes = _inodes_and_modes(self._mounted)
        # The layer has copied the modes of these folders, or has looked them up on the way to a mount.
        self._looked_up = {folder for path in self._mounted for folder in upwards(os.path.dirname(path))}
        self._is_outdated = False
        self._scratch_version = sandbox.launcher.history.scratch_version
        sandbox.launcher.watcher.listeners.add(self._note)
        self._stack.callback(sandbox.launcher.watcher.listeners.discard, self._note)

    def _note(self, update: Update) -> None:
        is_touched = not self._looked_up.isdisjoint(update.changed)
        self._is_outdated |= (
            is_touched or update.lost_track or not self._found.hidden.keys().isdisjoint(update.appeared)
        )

    def start(self, complete: Complete, stdin: int | None = None, after: "PrestartedSandbox | None" = None) -> None:
        self._starting = asyncio.create_task(self._start(complete, stdin, after))

    async def _start(self, complete: Complete, stdin: int | None, after: "PrestartedSandbox | None") -> None:
        if after:  # starting both at once would need a second worker
            await asyncio.wait([after._starting])
        sandbox = self._sandbox
        self.layer = await self._stack.enter_async_context(private_layer(sandbox.launcher, sandbox.guard.pool))
        sandbox.launcher.watcher.listeners.add(self.layer.note)
        self._stack.callback(sandbox.launcher.watcher.listeners.discard, self.layer.note)
        self.spec = await complete(await sandbox.cover(self._made_from, self._found, self.layer, grants=True))
        require_few_mounts(self.spec, self._found)
        self.started = StartedSandbox(self.spec, (), stdin, confined=True)
        self._stack.push_async_callback(self.started.aclose)

    async def ready(self) -> None:
        """Wait until the sandbox has started, or raise the error that prevented that."""
        await asyncio.shield(self._starting)
        await self.layer.begin()

    def fits(self, sandbox: ProgramSandbox, found: Found, spec: SandboxSpec) -> bool:
        """Return whether this sandbox is the same as one that would be started now from these arguments."""
        if sandbox.launcher.history.scratch_version != self._scratch_version:  # its layer has been removed
            return False
        if self._is_outdated or (self._starting.done() and not self._is_waiting()):
            return False
        is_alike = sandbox.key == self._sandbox.key and dataclasses.replace(spec, directory="/") == self._made_from
        return is_alike and found == self._found and _inodes_and_modes(self._mounted) == self._inodes_and_modes

    def _is_waiting(self) -> bool:
        return not self._starting.exception() and self.started.sandbox.running

    async def aclose(self) -> None:
        async def close() -> None:
            await asyncio.gather(self._starting, return_exceptions=True)
            await self._stack.aclose()

        await run_uncancelled(close())


def _inodes_and_modes(paths: list[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path)
            found[path] = status.st_ino, status.st_mode
    return found


class SpareSandbox:
    """Holds at most one prestarted sandbox, for the rule that was used last."""

    def __init__(self) -> None:
        self._prestarted: PrestartedSandbox | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._closing: set[asyncio.Task[None]] = set()

    def swap(self, sandbox: ProgramSandbox, found: Found, spec: SandboxSpec, complete: Complete) -> PrestartedSandbox:
        """Return a sandbox for this call, and start one for the next. Call this right after the survey."""
        prestarted = self._prestarted if self._prestarted and self._prestarted.fits(sandbox, found, spec) else None
        if prestarted:
            self._prestarted = None
        else:
            prestarted = PrestartedSandbox(sandbox, found, spec)
            prestarted.start(complete)
        self._drop()
        # A view of git and shared files must be set up at the time of the call, so they rule out a spare.
        if sandbox.program.git == "hidden" and not sandbox.program.shared:
            self._prestarted = PrestartedSandbox(sandbox, found, spec)
            self._prestarted.start(complete, after=prestarted)
            self._expiry = asyncio.get_running_loop().call_later(SPARE_SECONDS, self._drop)
        return prestarted

    def _drop(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self._prestarted:
            closing = asyncio.create_task(self._prestarted.aclose())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        self._prestarted = None

    async def close(self) -> None:
        self._drop()
        await asyncio.gather(*self._closing)
