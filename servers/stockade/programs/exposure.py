"""A sandbox hides what was there at its start. A program that has run beside a new hidden path may have read it.

It is then stopped, and nothing that came from it is shown or kept.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress

from stockade.calls.text import some_of
from stockade.calls.tool import Denied, Failure
from stockade.guards.facts import for_program, holds_revealed, with_facts
from stockade.guards.steps import Update
from stockade.monitor.watcher import Watcher
from stockade_policy.builtin import TRANSIT
from stockade_policy.files import Files
from stockade_policy.paths import upwards
from stockade_sandbox.diagnose import SandboxError

POLL_SECONDS = 0.03  # between two looks at the watcher's queue, unless an update takes over a quarter of that
WITHHELD = "It may have read that, so its output and what it had not yet landed were thrown away. Run it again."

_cleaning_up: set[asyncio.Event] = set()  # one for each exposed program whose traces are not yet gone


def inodes_of(paths: Collection[str]) -> dict[str, int]:
    """A mount goes when its path is replaced."""
    found = {}
    for path in paths:
        with suppress(OSError):
            found[path] = os.lstat(path).st_ino
    return found


class Exposure:
    def __init__(self, watcher: Watcher, files: Files) -> None:
        """Make it right after the survey by which the sandbox is made."""
        self._watcher = watcher
        self._files = files
        found = for_program(watcher.found, files)
        self._covered = {*found.hidden, *found.closed}
        self._masks: dict[str, int] = {}
        self._over = asyncio.Event()
        self.cause = asyncio.Future[str]()
        watcher.listeners.add(self._note)

    def note_masks(self, masks: Collection[str]) -> None:
        """The hidden paths that a mount covers, and not a layer."""
        self._masks = inodes_of(masks)

    def _note(self, update: Update) -> None:
        hidden = update.appeared | (self._watcher.found.hidden if update.found else {})
        new = {path: is_dir for path, is_dir in hidden.items() if self._covered.isdisjoint(upwards(path))}
        files = with_facts(self._files, self._watcher.found.facts) if new else self._files
        exposed = {path for path, is_dir in new.items() if _may_hold_secret(files, path, is_dir)}
        exposed |= self._masks.keys() & update.appeared.keys()
        if update.lost_track:
            exposed |= {path for path, inode in inodes_of(self._masks).items() if inode != self._masks[path]}
        if exposed:
            self._expose(f"a hidden path was made or replaced while it ran: {some_of(sorted(exposed), 5)}")

    def _expose(self, cause: str) -> None:
        if not self.cause.done():
            self.cause.set_result(cause)
            _cleaning_up.add(self._over)

    async def check(self) -> bool:
        """Whether it has been exposed by now."""
        try:
            await self._watcher.survey(self)
        except (Failure, Denied, SandboxError) as error:
            self._expose(f"the grants could not be checked while it ran: {error}")
        return self.cause.done()

    @asynccontextmanager
    async def followed(self, after_check: Callable[[], Awaitable[None]] | None = None) -> AsyncIterator[None]:
        """Check it again and again."""
        is_over = asyncio.Future[None]()

        async def follow() -> None:
            pause = POLL_SECONDS
            while not (await asyncio.wait([is_over], timeout=pause))[0]:
                began = time.monotonic()
                if not await self.check() and after_check:
                    await after_check()
                pause = max(POLL_SECONDS, 4 * (time.monotonic() - began))

        following = asyncio.create_task(follow())
        try:
            yield
        finally:
            is_over.set_result(None)
            await following

    async def close(self) -> None:
        """Once all that the program left has been landed or thrown away."""
        self._watcher.listeners.discard(self._note)
        _cleaning_up.discard(self._over)
        self._over.set()
        await self._watcher.release(self)


def _may_hold_secret(files: Files, path: str, is_dir: bool) -> bool:
    """Not the `.git` of a new work tree, which only names a folder, nor another call's change on its way."""
    if f"/{TRANSIT}" in path or (path.endswith("/.git") and not is_dir):
        return False
    return bool(files.denial_for(path, "read", is_dir)) and not (is_dir and holds_revealed(files, path))


async def exposed_programs_gone() -> None:
    """A new program could otherwise hear from one of them, through its port or its lasting home."""
    for over in list(_cleaning_up):
        await over.wait()
