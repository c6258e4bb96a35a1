"""A landing that is under way: what its journal says, taking its steps, and ending it. Recovery shares all of this."""

import os
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.history.steps import LANDING_JOURNAL
from stockade.history.worker import attributes, disk, progress, refill
from stockade.history.worker.entries import Entry, State, is_folder
from stockade.history.worker.in_use import InUse
from stockade.history.worker.journal import Journal
from stockade.history.worker.refill import Refill
from stockade.history.worker.step import Step, reverse, take
from stockade.history.worker.store import History, Numbered
from stockade_policy.paths import join, upwards

FORMAT = 3


class ChangedMeanwhile(Failure):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{one_line(path)} was changed by someone else meanwhile, so nothing was done. Look at it again."
        )
        self.path = path


class Stage(Struct, omit_defaults=True):
    """One line of the journal: how far a landing has come."""

    version: int
    change: str
    roots: bytes
    holders: list[str] = []
    expected: list[str] = []  # holders with something in them that the history is to keep
    number: int = 0  # the change's number in the history, or 0 if it is not recorded
    steps: list[Step] | None = None  # None: not yet begun; empty: all taken
    is_lenient: bool = False
    folders: list[tuple[str, State]] = []  # folders that get their modes once the steps are taken
    refills: list[Refill] = []
    appended: str = ""  # a file that is being appended to
    unsettled: Numbered | None = None  # the record, while the database may lack it and the new file may be unsynced


def journal_of(history: History) -> Journal[Stage]:
    return Journal(join(history.folder, LANDING_JOURNAL), Stage)


class StepResults(NamedTuple):
    taken: list[Step]
    skipped: list[Step]
    # What stopped the landing; any steps still in `taken` could not be rolled back.
    error: OSError | Failure | None = None


def take_all(steps: list[Step], *, lenient: bool) -> StepResults:
    """Take all the steps, or roll back those taken. A lenient landing instead skips an entry that cannot land."""
    taken: list[Step] = []
    skipped = []
    for step in progress.counted(steps, "Putting files in place"):
        try:
            if not take(step, lenient=lenient) and not _releases_a_lock(step):
                raise ChangedMeanwhile(step.path)
            taken.append(step)
        except (OSError, ChangedMeanwhile) as error:
            if lenient and step.role == "entry" and isinstance(error, (ChangedMeanwhile, InUse, PermissionError)):
                skipped.append(step)
                continue
            if step.role == "move" and isinstance(error, PermissionError):
                error.filename = step.path if step.before else step.slot  # what was to be moved
            staying = [each for each in reversed(taken) if not try_to_take(reverse(each))]
            return StepResults(staying, without(steps, staying), error)
    return StepResults(taken, skipped)


def _releases_a_lock(step: Step) -> bool:
    """Return whether the step removes a lock. Such a step has not failed if someone has removed the lock already."""
    return step.role == "lock" and not step.after


def without(steps: list[Step], others: list[Step]) -> list[Step]:
    left_out = set(map(id, others))
    return [step for step in steps if id(step) not in left_out]


def try_to_take(step: Step) -> bool:
    with suppress(OSError):
        return take(step, lenient=True)
    return False


def is_at_or_below(path: str, tops: set[str]) -> bool:
    """Return whether the path is one of `tops`, or lies below one."""
    return bool(tops) and not tops.isdisjoint(upwards(path))


def rescue(slot: str, path: str) -> str:
    """Move something that is not ours to remove out of a holder, to a new name near its path.

    Return a sentence that says so.
    """
    folder = next(each for each in upwards(os.path.dirname(path)) if is_folder(disk.state_of(each)))
    target = join(folder, f"{disk.name_of(path)[:50]}.recovered-{os.urandom(3).hex()}")
    disk.rename(slot, target)
    return f"{one_line(path)} could not be put back, and is now {one_line(target)}."


def close(history: History, journal: Journal[Stage], stage: Stage, not_taken: list[Step]) -> list[str]:
    """End the taking of steps, and make the record say what really landed. Return sentences for the person."""
    steps = stage.steps or []
    is_journalled = needs_journal(steps, stage)
    notices = []
    for step in reversed(steps):
        if step.role == "move" and step.before and disk.state_of(step.slot) and not try_to_take(reverse(step)):
            notices.append(rescue(step.slot, step.path))
    for step in not_taken:
        if _releases_a_lock(step):
            try_to_take(step)
    skipped = {step.path for step in not_taken if step.role == "entry"}
    unmoved = {step.path for step in not_taken if step.role == "move" and step.after}
    has_failed = bool(steps) and (len(not_taken) == len(steps) or any(step.role != "entry" for step in not_taken))
    has_git_landed = not has_failed or any(step.role == "git" for step in without(steps, not_taken))

    def has_not_landed(entry: Entry) -> bool:
        if is_folder(entry.before) and is_folder(entry.after):
            return has_failed
        return entry.moved_to in unmoved if entry.moved_to else is_at_or_below(entry.path, skipped)

    if not_taken and stage.number:
        is_still_recorded = history.leave_out(stage.number, has_not_landed, keep_git=has_git_landed)
        if not is_still_recorded:
            stage.number = 0
    for path, state in stage.folders:
        if not has_not_landed(Entry(path, None if is_at_or_below(path, skipped) else state, state)):
            _finish_folder(path, state)
    stage.refills = [each for each in stage.refills if not is_at_or_below(each.step.path, skipped)]
    stage.steps = []
    stage.folders = []
    if is_journalled:
        with suppress(OSError):  # this sync also commits the earlier renames
            disk.sync(os.path.dirname(steps[-1].path))
        journal.write(stage, durable=True)
    return notices


def needs_journal(steps: list[Step], stage: Stage) -> bool:
    """Return whether the steps must be written to the journal.

    One swap of a file with its own holder need not be, since the file and the holder show whether it has happened.
    """
    if len(steps) != 1:
        return bool(steps)
    [step] = steps
    is_simple = stage.holders == [step.slot] and not is_folder(step.before) and not is_folder(step.after)
    return not is_simple or bool(stage.refills or stage.expected)


def _finish_folder(path: str, state: State) -> None:
    with suppress(OSError):  # the folder has gone, or is another user's
        disk.set_mode(path, state.mode | 0o700)
        with disk.Opened(path, disk.LIST) as fd:
            attributes.apply(fd, state.attributes, attributes.mode_for_copy(fd, state))


def remove_holders(stage: Stage) -> None:
    """Remove the holders that have nothing for the history."""
    for holder in stage.holders:
        if holder not in stage.expected:
            with suppress(OSError):
                disk.remove(holder)


class Finished(NamedTuple):
    not_refilled: list[str]
    said: list[str]


def finish(history: History, journal: Journal[Stage], stage: Stage) -> Finished:
    """Carry out the refills, move what was displaced to the history, remove the holders and clear the journal.

    Call this after `close`, or in its place if no step was taken.
    """
    not_refilled = []
    if stage.steps == []:  # all taken, whereas None means not begun
        for each in stage.refills:
            if not refill.carry_out(each):
                not_refilled.append(each.step.path)
    notices = []
    remove_holders(stage)
    if stage.expected:
        try:
            staying = history.take_in_holders()
        except Failure as failure:
            staying = dict.fromkeys(stage.expected, str(failure).removesuffix("."))
        for holder, why in staying.items():
            notices.append(f"Earlier versions stay in {one_line(holder)} until the history can take them: {why}.")
    journal.clear()
    return Finished(not_refilled, notices)
