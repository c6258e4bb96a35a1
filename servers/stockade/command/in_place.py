"""Jobs that write in place. They run only while they hold the program turn, and stand still for whoever wants it.

So git, and the scan before another program, meet the grants as they would after such a program had ended.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from stockade.calls.tool import Denied, Failure
from stockade.monitor.launcher import Launcher
from stockade.monitor.locks import Locks, Turn
from stockade.monitor.process import Control
from stockade.monitor.recovery import despite_cancellation
from stockade.programs.guard import Watch
from stockade_sandbox.launch import Sandbox

POLL_SECONDS = 0.02
MODESTY_SECONDS = 0.5  # the jobs of two Stockades in one grant take turns of this length

Check = Callable[[], Awaitable[None]]  # stops a job whose sandbox no longer covers all that is guarded

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    folders: tuple[str, ...]
    watch: Watch
    control: Control
    check: Check
    has_run: bool = True  # since its last sweep

    @property
    def sandbox(self) -> Sandbox:
        return self.control.started.result()


class InPlaceJobs:
    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._keeper: asyncio.Task[None] | None = None

    @property
    def _started(self) -> list[_Job]:
        return [job for job in self._jobs if job.control.started.done()]

    @property
    def _folders(self) -> tuple[str, ...]:
        return tuple(sorted({folder for job in self._jobs for folder in job.folders}))

    @asynccontextmanager
    async def with_job(
        self, launcher: Launcher, watching: AbstractAsyncContextManager[Watch], control: Control, check: Check
    ) -> AsyncIterator[None]:
        """The call that starts it holds the turn, until it has called `settle`."""
        async with watching as watch:
            job = _Job(tuple(launcher.policy.files.write_roots), watch, control, check)
            self._jobs.append(job)
            try:
                yield
            finally:
                turn = Turn("program", job.folders, exclusive=True)
                try:
                    async with launcher.locks.hold(turn) if control.started.done() else nullcontext():
                        await watch.finish(sweep=job.has_run)
                finally:
                    self._jobs.remove(job)

    async def settle(self, locks: Locks) -> None:
        """After a job has started. From now on it runs when nobody else has the turn."""
        await self._pause()
        await self._sweep()
        if not self._keeper or self._keeper.done():
            self._keeper = asyncio.create_task(self._keep_running(locks))

    @asynccontextmanager
    async def beside_call(self, watching: AbstractAsyncContextManager[Watch]) -> AsyncIterator[None]:
        """Between a call's scan and its sweep they may run on its turn, so that it can reach their ports."""
        try:
            async with watching, self._running():
                yield
        finally:
            await despite_cancellation(self._sweep())

    async def _keep_running(self, locks: Locks) -> None:
        try:
            while folders := self._folders:
                async with locks.hold(Turn("program", folders, exclusive=True, modesty=MODESTY_SECONDS)):
                    if folders == self._folders:
                        await self._run_until_wanted(locks, folders)
                while locks.is_wanted(folders):
                    await asyncio.sleep(POLL_SECONDS / 4)
        except (Failure, Denied, OSError) as error:
            _log.error("%s", error)
            for job in self._jobs:
                job.control.stop(f"it could not get its turn: {error}")

    async def _run_until_wanted(self, locks: Locks, folders: tuple[str, ...]) -> None:
        try:
            async with self._running():
                while self._jobs and not locks.is_wanted(folders):
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            await self._sweep()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        try:
            for job in self._started:
                await job.check()  # a checkout may have brought a guarded path, which must not pass for the job's
                if not job.control.stopping.done():
                    job.has_run = True
                    job.sandbox.resume()
            yield
        finally:
            await despite_cancellation(self._pause())

    async def _pause(self) -> None:
        for job in self._started:
            if not await job.sandbox.pause():
                job.control.stop("it would not stand still for another call")
                await job.sandbox.until_stopped()

    async def _sweep(self) -> None:
        for job in self._started:
            if job.has_run and await job.watch.sweep():
                job.has_run = False
            if job.watch.notices:
                job.control.stop("a hidden or protected path appeared while it ran")
