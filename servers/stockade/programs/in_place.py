"""Watches a program that writes in place, and quarantines the guarded paths that it made once it has ended."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from stockade.calls.frames import pack, unpack
from stockade.calls.text import one_line, some_of
from stockade.calls.tool import Denied, Failure
from stockade.guards import running, secret_rules
from stockade.guards.facts import Found
from stockade.guards.steps import SWEEP, Sweep
from stockade.history.recovery import run_uncancelled, turn_for_changes
from stockade.monitor.locks import liveness
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import Pool
from stockade.monitor.sandboxes.specs import grants_spec, with_paths
from stockade_policy.decision import deny
from stockade_policy.files import Files
from stockade_policy.loading.users import spelt
from stockade_policy.paths import join, overlaps
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.programs.worker.main"
HEARTBEAT_SECONDS = 0.1
SLACK_NS = 400 * 10**6  # from the last heartbeat to the latest moment at which the program could still have run

_log = logging.getLogger(__name__)


def _quarantine_folder(policy: Policy) -> str:
    folder = join(policy.state_folder, "quarantine")
    return join(folder, spelt(policy.user)) if policy.user else folder


def sweeping_spec(launcher: Launcher) -> SandboxSpec:
    """Return the sandbox of a worker that sweeps: the grants, the running programs' records and the quarantine."""
    policy = launcher.policy
    for folder in (_quarantine_folder(policy), launcher.programs_folder):
        with suppress(OSError):  # `watching` reports the failure
            os.makedirs(folder, 0o700, exist_ok=True)
    return with_paths(policy, grants_spec(policy, write=True), [launcher.programs_folder], [_quarantine_folder(policy)])


@asynccontextmanager
async def watching(
    launcher: Launcher, pool: Pool, files: Files, before: Found, notices: list[str]
) -> AsyncIterator[None]:
    """Record that a program runs. However it ends, quarantine the guarded paths that appeared, and add `notices`."""
    record = join(launcher.programs_folder, f"{running.RUNNING}/{os.urandom(8).hex()}")
    fd = _write_record(launcher, record, running.Record(files, before, time.time_ns()))
    heartbeat = asyncio.create_task(_heartbeat(fd))
    launcher.watcher.catch_up()  # it reads the record while the program runs

    async def finish() -> None:
        try:
            notices.extend(await _sweep(launcher, pool, record))
            try:
                await launcher.watcher.survey(pool)  # once the record has gone, the watcher must survey afresh
            finally:
                os.unlink(record)
            notices.extend(_new_secret_notices(before, launcher.watcher.found))
        except (Failure, Denied, SandboxError) as error:
            notices.append(f"What the program made could not be checked, and the next change tries again: {error}")
            _log.error("%s", notices[-1])

    try:
        yield
    finally:
        heartbeat.cancel()
        try:
            await run_uncancelled(finish())
        finally:
            os.close(fd)


def _new_secret_notices(before: Found, now: Found) -> list[str]:
    """Return a notice of the files that have become hidden because they now hold a key or a login.

    They are not quarantined, since a key that the program wrote looks the same as one that the person saved meanwhile.
    """
    new = sorted(path for path, rule in now.facts.guarded - before.facts.guarded if rule in secret_rules.RULES)
    if not (paths := [one_line(path) for path in new if path in now.hidden]):
        return []
    remedy = "If the program made them, the user can list them under files.except, or have it write through a layer."
    return [f"These got a key or a login while it ran, and are hidden from now on: {some_of(paths)}. {remedy}"]


def _write_record(launcher: Launcher, path: str, record: running.Record) -> int:
    """Write and lock the record, and return the descriptor that holds the lock.

    The record is renamed into place, so that `recover` never sees it half written or unlocked.
    """
    draft = join(launcher.programs_folder, os.path.basename(path))
    try:
        for folder in (os.path.dirname(path), _quarantine_folder(launcher.policy)):
            os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            liveness.hold(file.fileno())
            file.write(pack(record))
            file.flush()
            os.rename(draft, path)
            return os.dup(file.fileno())
    except OSError as error:
        reason = f"{launcher.policy.state_folder} cannot be written: {error.strerror}"
        raise Denied(deny("state", reason, "The user can mend that, or set XDG_STATE_HOME.")) from None


async def _heartbeat(fd: int) -> None:
    """Keep touching the record.

    If Stockade is killed, that time separates the program's work from the person's later work.
    """
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        os.utime(fd)


async def _sweep(launcher: Launcher, pool: Pool, record: str, died: int = 0) -> list[str]:
    """Quarantine what the program made. The caller then removes the record; on failure it stays, for another try."""
    async with turn_for_changes(launcher):
        notices = await pool.step(SWEEP, Sweep(record, _quarantine_folder(launcher.policy), died))
    for notice in notices:
        _log.warning("%s", notice)
    return notices


async def recover(launcher: Launcher) -> None:
    """Check the work of each program that was running in these grants when its Stockade was killed."""
    folder = join(launcher.programs_folder, running.RUNNING)
    if not os.path.isdir(folder):
        return
    for name in os.listdir(folder):
        path = join(folder, name)
        with suppress(FileNotFoundError, BlockingIOError), liveness.claim_file(path) as file:
            await _recover_one(launcher, path, file.read())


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
    program_launcher = Launcher(
        replace(policy, files=record.files, writable=(*policy.writable, *roots)), launcher.locks
    )
    pool = program_launcher.pool(WORKER, lambda: sweeping_spec(program_launcher), program_launcher.changes_setup)
    try:
        notices = await _sweep(program_launcher, pool, path, died=os.stat(path).st_mtime_ns + SLACK_NS)
        os.unlink(path)
    finally:
        await pool.retire()
    if notices:  # the caller's view of the files is out of date
        report = "\n".join(notices)
        raise Failure(
            f"Nothing was done. Stockade had been killed while a program ran, and has now cleaned up:\n{report}"
        )
