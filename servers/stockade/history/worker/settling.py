"""Landing a change of one path with a single wait for the disk.

The record, with the old and the new content, is synced to the journal, and the path is swapped. The change settles
after the reply: the new file is synced, and the record goes into the database. Until then recovery can do both from
the journal, and whoever takes the turn for changes waits.
"""

import os
from contextlib import ExitStack, suppress
from functools import partial

from msgspec.structs import replace

from stockade.calls.tool import Failure
from stockade.history.worker import disk
from stockade.history.worker import stage as stages
from stockade.history.worker.arriving import Arrivals
from stockade.history.worker.entries import Entry
from stockade.history.worker.journal import Journal
from stockade.history.worker.stage import ChangedMeanwhile, Stage
from stockade.history.worker.step import Step
from stockade.history.worker.store import History
from stockade.worker.loop import after_reply


def _brings_a_file(step: Step) -> bool:
    return step.role == "entry" and step.after is not None and step.after.kind == "file"


def can_wait(stage: Stage, entries: list[Entry], steps: list[Step], arrivals: Arrivals) -> bool:
    """Return whether the landing is one plain step, whose new file recovery could write again from the record."""
    if len(entries) != 1 or stage.folders or stage.refills or stage.expected:
        return False
    [entry], [step] = entries, steps
    return not _brings_a_file(step) or (entry.new in arrivals.contents and not stages.needs_journal(steps, stage))


def land(history: History, journal: Journal[Stage], stage: Stage, step: Step, opened: ExitStack) -> None:
    """Take the step, and have the change settle after the reply. `opened` closes the journal, and is taken over."""
    try:
        # Both files stay open. The new one is then synced whatever name it has, and the old one is freed later.
        new_file = opened.enter_context(disk.Opened(step.slot, disk.READ)) if _brings_a_file(step) else None
        if step.before:
            opened.enter_context(disk.Opened(step.path, os.O_PATH | os.O_NOFOLLOW))
    except OSError as error:
        if error.errno in disk.NOT_THERE:
            raise ChangedMeanwhile(step.path) from None
        raise
    steps = [step]
    journal.hold()
    is_journalled = stages.needs_journal(steps, stage)
    journal.write(replace(stage, steps=steps) if is_journalled else stage, durable=True)
    stage.steps = steps
    if failure := stages.take_all(steps, lenient=False).error:
        stage.steps = stage.unsettled = None
        journal.write(stage, durable=True)
        stages.finish(history, journal, stage)
        raise failure
    if is_journalled:  # or recovery would take the step again, if the person has reversed it by then
        with suppress(OSError):
            journal.write(replace(stage, steps=[]))
    stages.remove_holders(stage)
    after_reply(partial(_settle, history, journal, stage, new_file, opened.pop_all()))


def _settle(history: History, journal: Journal[Stage], stage: Stage, new_file: int | None, opened: ExitStack) -> None:
    """If this fails, the journal stays as it is, and the next change or command recovers from it."""
    assert stage.unsettled
    with opened, suppress(OSError, Failure):
        if new_file is not None:
            os.fsync(new_file)
        history.store(stage.unsettled, stage.roots)
        stage.unsettled = None
        stages.close(history, journal, stage, [])
        journal.clear()
