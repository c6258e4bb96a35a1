"""The watcher as the monitor sees it: one worker that keeps the survey of the grants complete and current.

The kernel queues an event before the change that caused it returns. So while the queue is empty, the survey holds.
"""

import asyncio
import dataclasses
import os
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Denied
from stockade.guards import change_queue, running
from stockade.guards.facts import Facts, Found
from stockade.guards.setup import GuardSetup
from stockade.guards.steps import UPDATE, Update, WatcherSetup
from stockade.monitor.sandboxes.pool import Pool, Worker
from stockade.monitor.sandboxes.specs import grants_spec, with_paths
from stockade_policy.files import Files
from stockade_policy.model import GB, Program
from stockade_policy.paths import join, within
from stockade_policy.patterns import Patterns
from stockade_policy.policy import Policy
from stockade_policy.programs import files_for
from stockade_sandbox.diagnose import SandboxError

WORKER = "stockade.guards.worker.main"

Listener = Callable[[Update], None]


def _revealed(policy: Policy) -> Patterns:
    programs = policy.document.command.programs.values() if policy.document.command else ()
    every = Program(reveal=tuple(text for program in programs for text in program.reveal))
    by_grant = (files_for(policy.files, root, every).revealed.patterns for root in policy.files.roots)
    return Patterns(tuple(pattern for patterns in by_grant for pattern in patterns))


def _outer_git_paths(files: Files, host: Facts) -> tuple[str, ...]:
    """Return the git paths outside the grants, for grants that are linked work trees or lie inside a work tree.

    The watcher needs them to see which keys are committed.
    """
    enclosing = (top for top in host.work_trees if any(within(root, top) for root in files.roots))
    paths = {path for top in enclosing for path in (join(top, ".git"), host.work_trees[top])}
    return tuple(sorted(path for path in paths if not files.grant_for(path)))


def _discard_error(task: asyncio.Task[None]) -> None:
    """Retrieve a failed update's exception, so that asyncio does not log it. The next call retries the update."""
    if not task.cancelled():
        task.exception()


class Watcher:
    def __init__(
        self, policy: Policy, programs_folder: str, setup: Callable[[], GuardSetup], version: Callable[[], int]
    ) -> None:
        self._policy = policy
        self._programs_folder = programs_folder
        self._setup = setup
        self._pool = Pool(self._spawn, policy.files.roots, version)
        self._queue: int | None = None
        self._is_queue_reliable = False  # whether an empty queue shows that nothing has changed
        self._users: set[object] = set()
        self._updating: asyncio.Task[None] | None = None
        self._packed = b""
        self.found = Found(Facts())
        self.listeners: set[Listener] = set()

    def _spawn(self) -> Worker:
        self._close_queue()
        self._queue = change_queue.make_queue()
        with suppress(OSError):  # then no program can start either
            os.makedirs(join(self._programs_folder, running.RUNNING), 0o700, exist_ok=True)
        setup = self._setup()
        git_paths = _outer_git_paths(self._policy.files, unpack(setup.host_facts, Facts))
        spec = with_paths(self._policy, grants_spec(self._policy, write=False), [self._programs_folder, *git_paths])
        document = self._policy.document
        return Worker(
            WORKER,
            dataclasses.replace(spec, enters_closed_folders=True, tells_owners_apart=True),
            WatcherSetup(setup, self._queue, _revealed(self._policy), git_paths),
            replace(document.limits, media_bytes=GB),  # a survey can be far larger than a reply to a model
            confined=document.sandbox,
            inherited=() if self._queue is None else (self._queue,),
        )

    def _close_queue(self) -> None:
        self._is_queue_reliable = False
        if self._queue is not None:
            os.close(self._queue)
        self._queue = None

    def warm(self, user: object) -> None:
        if not self._users and self._policy.files.grants:
            with suppress(SandboxError, Denied):  # the first survey reports it
                self._pool.start_idle_worker()
        self._users.add(user)

    @property
    def is_current(self) -> bool:
        if not self._is_queue_reliable or self._queue is None:
            return False
        return change_queue.is_empty(self._queue) and not self._pool.is_outdated()

    async def survey(self, user: object) -> bytes:
        """Return a packed `Found` that reflects every change made before this call.

        `self.found` is the same, unpacked.
        """
        self._users.add(user)
        if self._updating and not self._updating.done():  # it may have begun before the newest change
            await asyncio.wait([self._updating])
        if not self.is_current:
            await asyncio.shield(self._begin_update())  # a first survey of a large grant outlasts a call's deadline
        return self._packed

    def catch_up(self) -> None:
        """Start an update in the background after a change, so that the next call need not wait for one."""
        if self._is_queue_reliable and not self.is_current:
            self._begin_update()

    def _begin_update(self) -> asyncio.Task[None]:
        if not self._updating or self._updating.done():
            self._updating = asyncio.create_task(self._update())
            self._updating.add_done_callback(_discard_error)
        return self._updating

    async def _update(self) -> None:
        self._is_queue_reliable = False
        if not self._policy.files.grants:
            self._packed = self._packed or pack(self.found)
            return
        update = await self._pool.step(UPDATE, None)
        if update.found:
            self._packed = update.found
            self.found = unpack(update.found, Found)
        self._is_queue_reliable = not update.must_poll
        for listener in list(self.listeners):
            listener(update)

    async def release(self, user: object) -> None:
        self._users.discard(user)
        if not self._users and self._updating and not self._updating.done():
            self._updating.cancel()
            await asyncio.wait([self._updating])
        if not self._users:
            self._close_queue()
            await self._pool.retire()
