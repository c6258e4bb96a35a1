"""Around each change: whatever cuts it off, the disk is left in the old state or the new one."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from stockade.calls.tool import Denied, Failure
from stockade.history.steps import RECOVER
from stockade.monitor import history
from stockade.monitor.launcher import Launcher
from stockade.monitor.pool import Pool
from stockade.monitor.specs import grants_spec, with_paths
from stockade_policy.paths import overlaps
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.history.undo.worker.main"

_log = logging.getLogger(__name__)


async def despite_cancellation(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    task.result()
    if cancelled:
        raise asyncio.CancelledError


def policy_of(policy: Policy, about: history.About) -> Policy:
    """The policy of the server that last used a history, as far as an undo needs it."""
    document = replace(policy.document, history=about.settings or False, command=None)
    writable = (*policy.writable, *about.files.write_roots)
    return replace(policy, document=document, files=about.files, user=about.user, writable=writable)


@asynccontextmanager
async def history_worker(launcher: Launcher) -> AsyncIterator[Pool]:
    policy = launcher.policy

    def spec() -> SandboxSpec:
        return with_paths(policy, grants_spec(policy, write=True), write=launcher.view.external_git_dirs)

    pool = launcher.pool(WORKER, spec, launcher.changes_setup, records=True)
    try:
        await launcher.refresh(pool, exact=True)
        yield pool
    finally:
        await pool.retire()


async def _recover(launcher: Launcher) -> None:
    async with history_worker(launcher) as pool:
        try:
            said = await pool.step(RECOVER, None, list[str])
        except Failure as failure:
            problem = "A change was cut off, and cannot be finished or taken back yet."
            raise Failure(f"{problem} {failure} Once the user has mended that, the next change does it.") from None
    for sentence in said:
        _log.warning("%s", sentence)


async def take_back_unfinished(launcher: Launcher) -> None:
    """The caller holds the turn for changes."""
    if history.was_cut_off(launcher.history.path):
        await despite_cancellation(_recover(launcher))


@asynccontextmanager
async def changing(launcher: Launcher) -> AsyncIterator[None]:
    """The write grants, to oneself. Since every change holds this, a journal that is not empty has no owner."""
    async with launcher.locks.hold(launcher.change_turn):
        await take_back_unfinished(launcher)
        try:
            yield
        finally:
            await take_back_unfinished(launcher)


async def at_start(launcher: Launcher) -> None:
    """Deal with what any Stockade that was killed has left in these grants."""
    policy = launcher.policy
    for _, about in history.stored(filter(history.was_cut_off, history.folders(policy))):
        if any(overlaps(root, policy.files.roots) for root in about.files.write_roots):
            theirs = Launcher(policy_of(policy, about), launcher.locks)
            try:
                async with changing(theirs):
                    pass
            except (Failure, Denied, SandboxError) as error:
                _log.error("%s", error)
            finally:
                theirs.history.close()
