"""The monitor's side of recovery: whatever cuts a change off, the disk ends in the old state or the new one."""

import asyncio
import dataclasses
import fcntl
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec.structs import replace

from stockade.calls.requests import ShowProgress
from stockade.calls.text import one_line
from stockade.calls.tool import Approval, Denied, Failure, StepFailed
from stockade.history import descriptions
from stockade.history.steps import LANDING_JOURNAL, RECOVER, RECOVERY
from stockade.history.undo.steps import UNDO, Outcome, Undo
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import Pool
from stockade.monitor.sandboxes.specs import grants_spec, with_paths
from stockade_policy.files import CEILING_HIDE, CEILING_PROTECT
from stockade_policy.paths import join, overlaps
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.history.undo.worker.main"

# The rules that differ between policies; all servers share the built-in ones.
_POLICY_SPECIFIC_RULES = ("files.hide", "files.protect", CEILING_HIDE, CEILING_PROTECT)

_log = logging.getLogger(__name__)


async def run_uncancelled(work: Coroutine[Any, Any, object]) -> None:
    """Run the work to its end. If the caller is cancelled meanwhile, raise that only afterwards."""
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


def policy_of(policy: Policy, about: descriptions.Description) -> Policy:
    """Rebuild the policy of the server that last used a history, as far as an undo needs it.

    Whatever the present policy, or any other server on those folders, hides or protects is guarded too.
    """
    others = [found.about.files for found in descriptions.read_descriptions(descriptions.folders(policy))]
    others = [files for files in others if any(overlaps(root, about.files.roots) for root in files.roots)]
    denials = list(about.files.denials)
    for other in (policy.files, *others):
        denials += [
            each for each in other.denials if each.rule in _POLICY_SPECIFIC_RULES and each not in about.files.denials
        ]
    files = replace(about.files, denials=tuple(denials))
    document = replace(policy.document, history=about.settings or False, command=None)
    writable = (*policy.writable, *about.files.write_roots)
    return replace(policy, document=document, files=files, user=about.user, writable=writable)


@asynccontextmanager
async def history_worker(launcher: Launcher, *, will_undo: bool = False) -> AsyncIterator[Pool]:
    policy = launcher.policy

    def spec() -> SandboxSpec:
        grants = with_paths(policy, grants_spec(policy, write=True), write=launcher.view.external_git_dirs)
        return dataclasses.replace(grants, changes_closed_folders=True)

    pool = launcher.pool(WORKER, spec, launcher.changes_setup, records=True)
    try:
        await launcher.refresh(pool, exact=True, will_survey=will_undo)
        yield pool
    finally:
        await pool.retire()


async def take_back(pool: Pool, undo: Undo, progress: Callable[[str], None] = lambda _: None) -> Outcome:
    """Have a worker carry out the undo. The caller must hold the turn for changes."""

    async def show(request: ShowProgress) -> None:
        progress(request.text)

    try:
        return await pool.step(UNDO, undo, allowed={ShowProgress: show})
    except StepFailed as failed:
        if question := failed.reply.question:
            raise Failure(f"Nothing was done, since this would lose something for good. {question.reason}") from None
        raise


async def _recover(launcher: Launcher) -> None:
    async with history_worker(launcher) as pool:
        try:
            recovered = await pool.step(RECOVER, None)
        except Failure as failure:
            problem = "A change was cut off, and cannot be finished or taken back yet."
            raise Failure(f"{problem} {failure} Once the user has mended that, the next change does it.") from None
        if recovered.is_elsewhere:
            fix = f"The user can put it back, or remove {launcher.history.path}/{LANDING_JOURNAL}."
            raise Failure(f"A change was cut off in a folder that has since been moved or replaced. {fix}")
        for sentence in recovered.said:
            _log.warning("%s", sentence)
        if recovered.to_take_back:
            approval = Approval(change=os.urandom(4).hex(), tool=RECOVERY)
            try:
                outcome = await take_back(
                    pool, Undo(numbers=(recovered.to_take_back,), only=(), approval=approval, act=True)
                )
                for path, why in outcome.left.items():
                    _log.warning("%s", one_line(f"{path} stays, since {why}."))
            except Failure as failure:
                _log.error("%s `stockade undo` can try again.", failure)


def _lock_journal_briefly(folder: str, flags: int = 0) -> None:
    """A worker that has replied keeps the journal locked until its change has settled."""
    fd = os.open(join(folder, LANDING_JOURNAL), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | flags)
    finally:
        os.close(fd)


def _is_settling(folder: str) -> bool:
    try:
        _lock_journal_briefly(folder, fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


async def is_cut_off(folder: str) -> bool:
    """Wait for the history's last change to settle, and return whether it was cut off.

    Without the turn for changes, one that is under way counts too.
    """
    if not descriptions.has_journal(folder):
        return False
    with suppress(OSError):
        await asyncio.to_thread(_lock_journal_briefly, folder)
    return descriptions.has_journal(folder)


async def _recover_own(launcher: Launcher) -> None:
    """Recover the launcher's history if a change was cut off. The caller must hold the turn for changes."""
    if await is_cut_off(launcher.history.path):
        await run_uncancelled(_recover(launcher))


def _cut_off_neighbours(launcher: Launcher) -> list[descriptions.StoredHistory]:
    cut_off = (found for found in launcher.history.neighbours() if descriptions.has_journal(found.folder))
    present = (found.under_present_names(launcher.policy.files.roots) for found in cut_off)
    return [found for found in present if found.is_in_place]


async def _recover_neighbours(launcher: Launcher) -> None:
    """Recover each overlapping history under that history's own turn.

    A failure is logged, and does not stop other work.
    """
    for found in _cut_off_neighbours(launcher):
        neighbour = Launcher(policy_of(launcher.policy, found.about), launcher.locks, found)
        try:
            async with neighbour.locks.hold(neighbour.change_turn):
                await _recover_own(neighbour)
        except (Failure, Denied, SandboxError) as error:
            _log.error("%s", error)
        finally:
            neighbour.history.close()


@asynccontextmanager
async def turn_for_changes(launcher: Launcher) -> AsyncIterator[None]:
    """Hold the turn for changes to the write grants, and recover from a cut-off change before and after the block.

    Every change holds this turn, so a journal that is not empty belongs to no running change, unless that is still
    settling. Neighbours are recovered with the turn released, since each needs its own.
    """
    for is_first_try in (True, False):
        async with launcher.locks.hold(launcher.change_turn):
            if not is_first_try or not _cut_off_neighbours(launcher):
                await _recover_own(launcher)
                try:
                    yield
                finally:
                    if not _is_settling(launcher.history.path):
                        await _recover_own(launcher)
                return
        await _recover_neighbours(launcher)


async def recover_at_start(launcher: Launcher) -> None:
    """Recover from the changes that any killed Stockade has left unfinished in these grants."""
    await _recover_neighbours(launcher)
    if descriptions.has_journal(launcher.history.path):
        try:
            async with turn_for_changes(launcher):
                pass
        except (Failure, Denied, SandboxError) as error:
            _log.error("%s", error)
