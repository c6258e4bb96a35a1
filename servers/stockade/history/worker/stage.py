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
from stockade.history.worker.store import History
from stockade_policy.paths import join, upwards

FORMAT = 2


class ChangedMeanwhile(Failure):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{one_line(path)} was changed by someone else meanwhile, so nothing was done. Look at it again."
        )
        self.path = path


class Stage(Struct, omit_defaults=True):
    version: int
    change: str
    roots: bytes
    holders: list[str] = []
    expected: list[str] = []  # holders with something in them that the history is to keep
    number: int = 0  # of the change in the history
    steps: list[Step] | None = None  # None: not yet begun; empty: all taken
    is_lenient: bool = False
    folders: list[tuple[str, State]] = []  # get their modes once the steps are taken
    refills: list[Refill] = []
    appended: str = ""  # a file that is being appended to


def journal_of(history: History) -> Journal[Stage]:
    return Journal(join(history.folder, LANDING_JOURNAL), Stage)


class Progress(NamedTuple):
    taken: list[Step]
    skipped: list[Step]
    error: OSError | Failure | None = None  # which stopped it. What is still `taken` could not be taken back.


def take_all(steps: list[Step], *, lenient: bool) -> Progress:
    """A lenient landing skips an entry that cannot land. Otherwise, all steps are taken or none."""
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
            return Progress(staying, without(steps, staying), error)
    return Progress(taken, skipped)


def _releases_a_lock(step: Step) -> bool:
    """That is no failure if someone has removed it already."""
    return step.role == "lock" and not step.after


def without(steps: list[Step], others: list[Step]) -> list[Step]:
    left_out = set(map(id, others))
    return [step for step in steps if id(step) not in left_out]


def try_to_take(step: Step) -> bool:
    with suppress(OSError):
        return take(step, lenient=True)
    return False


def is_covered(path: str, tops: set[str]) -> bool:
    return bool(tops) and not tops.isdisjoint(upwards(path))


def rescue(slot: str, path: str) -> str:
    """Something in a holder that is not ours to remove gets a name near its path. Gives a sentence that says so."""
    folder = next(each for each in upwards(os.path.dirname(path)) if is_folder(disk.state_of(each)))
    target = join(folder, f"{disk.name_of(path)[:50]}.recovered-{os.urandom(3).hex()}")
    disk.rename(slot, target)
    return f"{one_line(path)} could not be put back, and is now {one_line(target)}."


def close(history: History, journal: Journal[Stage], stage: Stage, not_taken: list[Step]) -> list[str]:
    """No further step will be taken. Makes the record say what happened. Gives sentences for the person."""
    steps = stage.steps or []
    is_journalled = needs_journal(steps, stage)
    said = []
    for step in reversed(steps):
        if step.role == "move" and step.before and disk.state_of(step.slot) and not try_to_take(reverse(step)):
            said.append(rescue(step.slot, step.path))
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
        return entry.moved_to in unmoved if entry.moved_to else is_covered(entry.path, skipped)

    if not_taken and stage.number and not history.leave_out(stage.number, has_not_landed, keep_git=has_git_landed):
        stage.number = 0
    for path, state in stage.folders:
        if not has_not_landed(Entry(path, None if is_covered(path, skipped) else state, state)):
            _finish_folder(path, state)
    stage.refills = [each for each in stage.refills if not is_covered(each.step.path, skipped)]
    stage.steps = []
    stage.folders = []
    if is_journalled:
        with suppress(OSError):  # it commits the renames before it too
            disk.sync(os.path.dirname(steps[-1].path))
        journal.write(stage, durable=True)
    return said


def needs_journal(steps: list[Step], stage: Stage) -> bool:
    """One swap of a file with its own holder needs no line: those two show whether it has happened."""
    if len(steps) != 1:
        return bool(steps)
    [step] = steps
    is_simple = stage.holders == [step.slot] and not is_folder(step.before) and not is_folder(step.after)
    return not is_simple or bool(stage.refills or stage.expected)


def _finish_folder(path: str, state: State) -> None:
    with suppress(OSError):  # it has gone, or is another user's
        disk.set_mode(path, state.mode | 0o700)
        with disk.Opened(path, disk.LIST) as fd:
            attributes.give(fd, state.attributes, attributes.mode_for_copy(fd, state))


class Finished(NamedTuple):
    not_refilled: list[str]
    said: list[str]


def finish(history: History, journal: Journal[Stage], stage: Stage) -> Finished:
    """After `close`, or in its place if no step was taken. What was displaced goes to the history."""
    not_refilled = [each.step.path for each in stage.refills if stage.steps == [] and not refill.carry_out(each)]
    said = []
    for holder in stage.holders:
        if holder not in stage.expected:
            with suppress(OSError):
                disk.remove(holder)
    if stage.expected:
        try:
            staying = history.take_in_holders()
        except Failure as failure:
            staying = dict.fromkeys(stage.expected, str(failure).removesuffix("."))
        for holder, why in staying.items():
            said.append(f"Earlier versions stay in {one_line(holder)} until the history can take them: {why}.")
    journal.clear()
    return Finished(not_refilled, said)
