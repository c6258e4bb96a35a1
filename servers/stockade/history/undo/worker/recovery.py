"""Recovering after a change was cut off.

A landing that has begun is finished, if all that it has yet to replace is unchanged. Otherwise its record is cut down
to what has landed, and the monitor takes that back with an ordinary undo. Recovery itself destroys nothing.
"""

import os
import time
from contextlib import closing, suppress

from msgspec.structs import replace

from stockade.calls.frames import unpack
from stockade.calls.text import one_line, some_of
from stockade.calls.tool import Failure
from stockade.history.identity import is_replaced
from stockade.history.steps import Recovered
from stockade.history.undo.worker import unsettled
from stockade.history.worker import disk, format_1
from stockade.history.worker import stage as stages
from stockade.history.worker.database import Damaged
from stockade.history.worker.entries import Entry, is_folder, looks_the_same
from stockade.history.worker.journal import Journal
from stockade.history.worker.refill import Refill
from stockade.history.worker.stage import Stage
from stockade.history.worker.step import Step, displaced_something_else, reverse, was_taken
from stockade.history.worker.store import History
from stockade_policy.paths import within

_FINISHED = "(cut off, and finished by recovery)"
_ON_RECORD = "A change was cut off as it ended. It is on record."


def recover(history: History) -> Recovered:
    with closing(stages.journal_of(history)) as journal:
        said = format_1.finish_landing(history)
        if not (stage := journal.read()):
            journal.clear()
            return Recovered(said)
        if stage.version > stages.FORMAT:
            raise Failure("A newer Stockade began that change. The user can run `stockade changes` with that version.")
        stage = _with_current_names(history, stage)
        if stage.unsettled:
            said += unsettled.settle(history, journal, stage)
        if _are_roots_replaced(history, stage):
            return _recover_in_replaced_folder(history, journal, stage)
        stage.number = _number_of(history, stage)
        if not stage.number and stage.expected and stage.steps is not None:
            said += [
                f"{one_line(holder)} holds what it replaced." for holder in stage.expected if disk.state_of(holder)
            ]
        recovered = (
            _recover_without_steps(history, stage)
            if stage.steps is None
            else _recover_with_steps(history, journal, stage)
        )
        said = [*recovered.said, *said, *stages.finish(history, journal, stage).said]
    if history.settings:
        history.contents.remove_strays()
    return replace(recovered, said=said)


def _with_current_names(history: History, stage: Stage) -> Stage:
    """Return the stage with its paths' present names, since the project may have been renamed."""
    present_name = history.renamer_for(stage.roots)

    def with_present_names(step: Step) -> Step:
        return replace(step, path=present_name(step.path), slot=present_name(step.slot))

    return replace(
        stage,
        holders=list(map(present_name, stage.holders)),
        expected=list(map(present_name, stage.expected)),
        steps=None if stage.steps is None else list(map(with_present_names, stage.steps)),
        folders=[(present_name(path), state) for path, state in stage.folders],
        refills=[Refill(with_present_names(each.step), each.wanted) for each in stage.refills],
    )


def _are_roots_replaced(history: History, stage: Stage) -> bool:
    """Return whether a root that the landing used has gone, or has been replaced by another folder."""
    present_name = history.renamer_for(stage.roots)
    roots = {present_name(root): identity for identity, root in unpack(stage.roots, dict[str, str]).items()}
    used = (root for root in roots if any(within(holder, root) for holder in stage.holders))
    return any(is_replaced(root, roots[root]) or not disk.state_of(root) for root in used)


def _recover_in_replaced_folder(history: History, journal: Journal[Stage], stage: Stage) -> Recovered:
    """Handle a landing whose folder has been replaced, perhaps by a copy.

    The journal identifies files by inode, so it says nothing about the files there now. The record stays as it is.
    """
    holders = [holder for holder in stage.holders if disk.state_of(holder)]
    # A local clone copies a holder in git's object store too, so such a holder does not show a copy of the project.
    if all(os.path.dirname(holder).endswith("/objects") for holder in holders):
        return Recovered(is_elsewhere=True)
    history.contents.copy_from_holders(history.renamer_for)
    journal.clear()
    problem = (
        "A change was cut off before this folder was copied, so it cannot be finished. `stockade undo` takes it back."
    )
    names = one_line(some_of(holders))
    return Recovered([f"{problem} What it replaced may lie in {names}, and git may have left locks."])


def _number_of(history: History, stage: Stage) -> int:
    """Return the number of the cut-off change, or 0 if it is not recorded. No other change can have come after it."""
    try:
        number, change = history.newest()
    except Damaged:
        history.database.set_aside()
        return 0
    return number if change == stage.change else 0


def _recover_without_steps(history: History, stage: Stage) -> Recovered:
    """Recover a landing whose journal lists no steps.

    It may have landed all the same, since the journal lists no step for an append, or for the swap of one file with its
    own holder.
    """
    entries = [stored.entry for stored in history.stored(stage.number)] if stage.number else []
    if stage.appended and entries and _complete_append(history, entries[0]):
        return Recovered([_ON_RECORD])
    if len(entries) == len(stage.holders) == 1 and _has_swapped(entries[0], stage.holders[0]):
        displaced = disk.state_of(stage.holders[0])
        # Someone saved the file in the moment of the swap.
        if displaced and not looks_the_same(displaced, entries[0].before):
            return Recovered([_ON_RECORD, stages.rescue(stage.holders[0], entries[0].path)])
        return Recovered([_ON_RECORD])
    if stage.number:
        history.forget([stage.number], leaves_gap=False)
    stage.expected = list({*stage.expected, *history.contents.expected().intersection(stage.holders)})
    return Recovered(["A change was cut off before it landed. Nothing of it stays."])


def _has_swapped(entry: Entry, holder: str) -> bool:
    waiting = disk.state_of(holder)
    if entry.moved_to or any(map(is_folder, (waiting, entry.before, entry.after))):
        return False
    # A refill always has its steps in the journal.
    if entry.after and entry.before and entry.after.inode == entry.before.inode:
        return False
    if entry.after:
        return not waiting or waiting.inode != entry.after.inode
    return bool(waiting) or not looks_the_same(disk.state_of(entry.path), entry.before)


def _complete_append(history: History, entry: Entry) -> bool:
    """Return whether the append must stay on record. If only a part of it was written, write the rest."""
    assert entry.before
    now = disk.state_of(entry.path)
    added = history.contents.get(entry.new)
    if not now or now.inode != entry.before.inode or not isinstance(added, bytes):
        return True
    added = added if entry.appended else added[entry.before.size :]
    with suppress(OSError), disk.Opened(entry.path, os.O_RDWR | os.O_APPEND | os.O_NONBLOCK) as fd:
        tail = os.pread(fd, len(added), entry.before.size)
        # When a process is killed, the kernel cuts its write short only at the end of a page.
        if tail and tail != added and added.startswith(tail) and not now.size % os.sysconf("SC_PAGE_SIZE"):
            os.write(fd, added[len(tail) :])
            return True
        return tail == added
    return True


def _recover_with_steps(history: History, journal: Journal[Stage], stage: Stage) -> Recovered:
    """Finish a landing whose journal lists its steps, or report the part that must be taken back."""
    steps = stage.steps or []
    said = []
    pending = []
    waiting_for = set()  # a lock's release and a move's second half look taken while their first halves are not
    for step in steps:
        pair = step.path if step.role == "lock" else step.slot
        if pair in waiting_for or not _was_taken(step):
            pending.append(step)
            waiting_for.add(pair)
        elif _displaced_something_else(step):  # someone saved the file in the moment of the swap
            if stages.try_to_take(reverse(step)):
                pending.append(step)
            else:
                said.append(stages.rescue(step.slot, step.path))
    taken = stages.without(steps, pending)
    # Go on regardless if an undo could not take back the part that has landed: an unrecorded change, a part of git's
    # files, or some of several moves.
    must_go_on = not stage.number or any(step.role in ("git", "move") for step in taken)
    if must_go_on:
        not_taken = [step for step in pending if not stages.try_to_take(step)]
        is_stopped = False
    else:
        _taken, not_taken, error = stages.take_all(pending, lenient=stage.is_lenient)
        is_stopped = bool(error)
    said += stages.close(history, journal, stage, not_taken)
    if is_stopped:
        sentence = "A change was cut off while it landed, and what it was to replace has been changed since."
        return Recovered([f"{sentence} It is taken back.", *said], to_take_back=stage.number)
    if not steps and stage.number:
        return Recovered([_ON_RECORD, *said])
    if pending and stage.number:
        sql = "UPDATE changes SET label = trim(label || ' ' || ?), time = ? WHERE number = ?"
        history.run(sql, _FINISHED, time.time(), stage.number)
    exceptions = f", but for {one_line(some_of(step.path for step in not_taken))}" if not_taken else ""
    return Recovered([f"A change was cut off while it landed. It has been finished{exceptions}.", *said])


def _was_taken(step: Step) -> bool:
    with suppress(PermissionError):  # the step then counts as pending, and fails when it is tried
        if step.role != "move" and not disk.state_of(os.path.dirname(step.slot)):  # someone has removed the holder
            found = disk.state_of(step.path)
            if step.role == "entry":
                return not looks_the_same(found, step.before)
            return bool(found and step.after and found.inode == step.after.inode)
        return was_taken(step)
    return False


def _displaced_something_else(step: Step) -> bool:
    with suppress(PermissionError):
        return displaced_something_else(step, disk.state_of(step.slot))
    return False
