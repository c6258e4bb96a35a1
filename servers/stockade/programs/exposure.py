"""Detects that a running program may have read a hidden path.

A sandbox hides only the paths that existed when it started. If a hidden path appears or is replaced later, the program
is "exposed": it is stopped, and none of its output or unlanded changes are shown or kept.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Protocol

from stockade.calls.text import some_of
from stockade.calls.tool import Denied, Failure
from stockade.guards.facts import for_program, holds_revealed, with_facts
from stockade.guards.stamp import Stamp, stamp
from stockade.guards.steps import Update
from stockade.guards.watcher import Watcher
from stockade_policy.builtin import TRANSIT
from stockade_policy.files import Files
from stockade_policy.paths import upwards
from stockade_sandbox.diagnose import SandboxError

POLL_SECONDS = 0.03  # the shortest pause between two checks
PAUSE_FACTOR = 8  # a pause is at least this many times as long as the check before it
WITHHELD = "It may have read that, so its output and what it had not yet landed were thrown away. Run it again."

_cleaning_up: set[asyncio.Event] = set()  # one for each exposed program whose traces are not yet gone


class HidingLayer(Protocol):
    @property
    def hidden(self) -> Collection[str]: ...

    async def uncovered(self, paths: list[str]) -> list[str]:
        """Return those of `paths` that the layer no longer hides as it did at the start."""


class Exposure:
    def __init__(self, watcher: Watcher, files: Files) -> None:
        """Create this right after the survey from which the sandbox is made, so that no update is missed."""
        self._watcher = watcher
        self._files = files
        found = for_program(watcher.found, files)
        self._stamps = {path: stamp(path, follow=False) for path in found.hidden}
        self._covered = {*found.hidden, *found.closed}
        self._layer: HidingLayer | None = None
        self._replaced: set[str] = set()  # covered paths at which a new entry has appeared since the last check
        self._moved: set[str] = set()  # folders that were moved, and that the program may still reach
        self._checking = asyncio.Lock()
        self._closed = asyncio.Event()
        self.cause = asyncio.Future[str]()  # why the program is exposed; pending until it is
        watcher.listeners.add(self._note)

    def note_layer(self, layer: HidingLayer) -> None:
        """Record the paths that `layer` hides.

        A mount stops hiding a path when the host replaces that path. A layer goes on hiding it, unless the program has
        changed the layer there.
        """
        self._layer = layer
        self._covered.update(layer.hidden)

    def _note(self, update: Update) -> None:
        self._moved.update(update.moved)
        if reached := sorted(path for path in update.changed_elsewhere if not self._moved.isdisjoint(upwards(path))):
            self._expose(f"a folder was moved out of its sight and then changed while it ran: {some_of(reached, 5)}")
        now = self._watcher.found
        new = update.appeared | (now.hidden if update.found else {})
        if update.lost_track:
            self._replaced.update(path for path, was in self._stamps.items() if self._was_replaced(path, was))
        if not new and not update.aliases:
            return
        files = with_facts(self._files, now.facts)
        secrets = {path for path, is_dir in new.items() if _may_hold_secret(files, path, is_dir)}
        aliases = {
            name for name, path in update.aliases.items() if _may_hold_secret(files, path, now.hidden.get(path, False))
        }
        self._replaced.update(self._covered & (aliases | secrets.intersection(update.appeared)))
        exposed = [path for path in secrets | aliases if self._covered.isdisjoint(upwards(path))]
        # The sandbox hides by path, and the program can still reach a moved folder under its old path.
        exposed += [path for path in secrets & update.appeared.keys() if self._is_in_moved_folder(path)]
        if exposed:
            self._expose_to(update.aliases.get(path, path) for path in exposed)

    def _is_in_moved_folder(self, path: str) -> bool:
        return not self._moved.isdisjoint(upwards(os.path.dirname(path)))

    def _was_replaced(self, path: str, was: Stamp) -> bool:
        """Return whether the hidden entry may have been replaced since it had the stamp `was`.

        Under a mount only a new inode counts: an edit in place changes the time too, but the mount outlasts it.
        """
        now = stamp(path, follow=False)
        if not now or not was or (self._layer and path in self._layer.hidden and not os.path.isdir(path)):
            return bool(now) and now != was
        return now[0] != was[0]

    def _expose_to(self, paths: Iterable[str]) -> None:
        self._expose(f"a hidden path was made or replaced while it ran: {some_of(sorted(set(paths)), 5)}")

    def _expose(self, cause: str) -> None:
        if not self.cause.done():
            self.cause.set_result(cause)
            _cleaning_up.add(self._closed)

    async def check(self) -> bool:
        """Catch up with the watcher, and return whether the program has been exposed by now."""
        try:
            await self._watcher.survey(self)
            async with self._checking:
                replaced, self._replaced = self._replaced, set()
                in_layer = replaced.intersection(self._layer.hidden) if self._layer else set()
                if self._layer and in_layer:
                    replaced = (replaced - in_layer).union(await self._layer.uncovered(sorted(in_layer)))
                if replaced:
                    self._expose_to(replaced)
        except (Failure, Denied, SandboxError) as error:
            self._expose(f"the grants could not be checked while it ran: {error}")
        return self.cause.done()

    @asynccontextmanager
    async def followed(self, after_check: Callable[[], Awaitable[None]] | None = None) -> AsyncIterator[None]:
        """Check in the background while the block runs. `after_check` is called after each check that finds nothing."""
        is_over = asyncio.Future[None]()

        async def follow() -> None:
            pause = POLL_SECONDS
            while True:
                await asyncio.wait([is_over], timeout=pause)
                if is_over.done():
                    return
                began = time.monotonic()
                if not await self.check() and after_check:
                    await after_check()
                pause = max(POLL_SECONDS, PAUSE_FACTOR * (time.monotonic() - began))

        following = asyncio.create_task(follow())
        try:
            yield
        finally:
            is_over.set_result(None)
            await following

    async def close(self) -> None:
        """Stop watching. Call this once everything that the program left has been landed or discarded."""
        self._watcher.listeners.discard(self._note)
        _cleaning_up.discard(self._closed)
        self._closed.set()
        await self._watcher.release(self)


def _may_hold_secret(files: Files, path: str, is_dir: bool) -> bool:
    """Return whether `path` is hidden and could hold a secret.

    Two hidden things cannot: the `.git` file of a new work tree, which only names a folder, and another call's change
    in transit.
    """
    if f"/{TRANSIT}" in path or (path.endswith("/.git") and not is_dir):
        return False
    return bool(files.denial_for(path, "read", is_dir)) and not (is_dir and holds_revealed(files, path))


async def wait_for_exposed_programs() -> None:
    """Wait until every exposed program has been cleaned up.

    Otherwise a new program could learn a secret from an exposed one, through its port or its lasting home.
    """
    for over in list(_cleaning_up):
        await over.wait()
