"""Around a program that is not ours. Before it, a worker finds what to guard; after it, what to quarantine."""

import asyncio
import dataclasses
import fcntl
import logging
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Denied, Failure
from stockade.guards import running
from stockade.guards.facts import Found
from stockade.guards.steps import RECHECK, SCAN, SWEEP, Recheck, Scan, Sweep
from stockade.monitor.launcher import Launcher
from stockade.monitor.recovery import changing, despite_cancellation
from stockade.monitor.specs import grants_spec, with_paths
from stockade_policy.decision import deny
from stockade_policy.files import Files
from stockade_policy.loading.users import spelt
from stockade_policy.paths import join, overlaps
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.programs.worker.main"
HEARTBEAT_SECONDS = 0.1
SLACK_NS = 400 * 10**6  # from the last heartbeat to the latest moment at which the program could still have run
ENDED_SECONDS = 60.0  # longer than any survey that could have seen the program's work

_log = logging.getLogger(__name__)


class ProgramGuard:
    def __init__(
        self,
        launcher: Launcher,
        toolchains: Iterable[str] = (),
        module: str = WORKER,
        *,
        layers: bool = False,
        links: Iterable[tuple[str, str]] = (),
    ) -> None:
        self._launcher = launcher
        self._policy = launcher.policy
        self._toolchains = [path for path in toolchains if not self._policy.files.grant_for(path)]
        self._links = tuple(links)  # on the way to those
        self._quarantine = join(self._policy.state_folder, "quarantine")
        if self._policy.user:
            self._quarantine = join(self._quarantine, spelt(self._policy.user))
        self._running = join(launcher.programs_folder, running.RUNNING)
        self._ended = join(launcher.programs_folder, running.ENDED)
        self.pool = launcher.pool(module, self._spec, launcher.changes_setup, records=layers)

    def _spec(self) -> SandboxSpec:
        with suppress(OSError):  # `watching` reports it
            os.makedirs(self._quarantine, 0o700, exist_ok=True)
        read = [*self._toolchains, *self._launcher.view.external_git_dirs]
        spec = with_paths(self._policy, grants_spec(self._policy, write=True), read, [self._quarantine])
        return dataclasses.replace(spec, links=(*spec.links, *self._links))

    async def refresh(self) -> None:
        await self._launcher.refresh(self.pool, exact=True)

    async def scan(self, files: Files, toolchain: Iterable[str], *, write: bool, stores: Iterable[str] = ()) -> Found:
        await self.refresh()
        question = Scan(files, tuple(toolchain), write, tuple(stores))
        if not write:
            return await self.pool.step(SCAN, question, Found)
        async with changing(self._launcher):  # a folder that moves could be missed
            return await self.pool.step(SCAN, question, Found)

    async def unguarded(self, question: Recheck) -> list[str]:
        """What has become guarded, or has been replaced, since a program's sandbox was made."""
        await self.refresh()
        return await self.pool.step(RECHECK, question, list[str])

    @asynccontextmanager
    async def watching(self, files: Files, before: Found, notices: list[str]) -> AsyncIterator["Watch"]:
        """For a program that writes in place. However it ends, the guarded paths that have appeared are moved out."""
        path = join(self._running, os.urandom(8).hex())
        fd = self._write_record(path, running.Record(files, before, time.time_ns()))
        heartbeat = asyncio.create_task(_beat(fd))
        watch = Watch(self, path, before, notices)
        try:
            yield watch
        finally:
            heartbeat.cancel()
            try:
                await despite_cancellation(watch.finish())
            finally:
                os.close(fd)

    def _write_record(self, path: str, record: running.Record) -> int:
        """It is locked for as long as this process watches the program. It appears whole and locked."""
        draft = join(self._launcher.programs_folder, os.path.basename(path))
        try:
            for folder in (self._running, self._ended, self._quarantine):
                os.makedirs(folder, 0o700, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(pack(record))
                file.flush()
                os.rename(draft, path)
                return os.dup(file.fileno())
        except OSError as error:
            reason = f"{self._policy.state_folder} cannot be written: {error.strerror}"
            raise Denied(deny("state", reason, "The user can mend that, or set XDG_STATE_HOME.")) from None

    async def sweep(self, record: str, died: int = 0) -> list[str]:
        async with changing(self._launcher):
            notices = await self.pool.step(SWEEP, Sweep(record, self._quarantine, died), list[str])
        for notice in notices:
            _log.warning("%s", notice)
        return notices

    def close_record(self, record: str, before: Found) -> None:
        if before.links:  # a survey that is under way may have missed a link that the program had removed
            self._forget_old_records()
            os.rename(record, join(self._ended, os.path.basename(record)))
        else:
            os.unlink(record)

    def _forget_old_records(self) -> None:
        for entry in os.scandir(self._ended):
            with suppress(FileNotFoundError):
                if time.time() - entry.stat().st_ctime > ENDED_SECONDS:
                    os.unlink(entry.path)

    async def close(self) -> None:
        await self.pool.retire()


class Watch:
    """Over one program that writes in place."""

    def __init__(self, guard: ProgramGuard, record: str, before: Found, notices: list[str]) -> None:
        self._guard = guard
        self._record = record
        self._before = before
        self._finished = False
        self.notices = notices

    async def sweep(self) -> bool:
        """False if it failed. The record then stays."""
        try:
            self.notices += await self._guard.sweep(self._record)
        except (Failure, Denied, SandboxError) as error:
            self.notices.append(f"What the program made could not be checked, and the next change tries again: {error}")
            _log.error("%s", self.notices[-1])
            return False
        return True

    async def finish(self, *, sweep: bool = True) -> None:
        if not self._finished:
            self._finished = True
            if not sweep or await self.sweep():
                self._guard.close_record(self._record, self._before)


async def _beat(fd: int) -> None:
    """If Stockade is killed, the record's time tells the program's work from what the person did afterwards."""
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        os.utime(fd)


async def recover(launcher: Launcher) -> None:
    """Check the work of each program that was running in these grants when its Stockade was killed."""
    folder = join(launcher.programs_folder, running.RUNNING)
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        with suppress(FileNotFoundError, BlockingIOError), open(join(folder, name), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.exists(file.name):
                await _recover_one(launcher, file.name, file.read())


async def _recover_one(launcher: Launcher, path: str, data: bytes) -> None:
    try:
        record = unpack(data, running.Record)
    except ValueError:
        _log.error("%s is damaged. Check the project for files that a program should not have made.", path)
        os.unlink(path)
        return
    policy = launcher.policy
    roots = record.files.write_roots
    if not any(overlaps(root, policy.files.roots) for root in roots):
        return
    # The program's grants may be wider than this server's.
    guard = ProgramGuard(
        Launcher(replace(policy, files=record.files, writable=(*policy.writable, *roots)), launcher.locks)
    )
    try:
        notices = await guard.sweep(path, died=os.stat(path).st_mtime_ns + SLACK_NS)
        guard.close_record(path, record.before)
    finally:
        await guard.close()
    if notices:  # the caller expects other files than there now are
        said = "\n".join(notices)
        raise Failure(
            f"Nothing was done. Stockade had been killed while a program ran, and has now cleaned up:\n{said}"
        )
