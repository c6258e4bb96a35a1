"""After a change was cut off. A landing that has begun is finished."""

import os

from stockade.history.steps import STAGING, Setup
from stockade.history.worker import disk, landing
from stockade.history.worker.landing import Stage
from stockade.history.worker.step import Step, take
from stockade.history.worker.store import History
from stockade_policy.paths import join

_CLOCK_TICK_NS = 20 * 10**6


def recover(setup: Setup, history: History) -> list[str]:
    said = []
    journal = landing.journal_of(history)
    touched = journal.touched
    if stage := journal.read():
        said.append(_finish_landing(setup, history, stage, touched))
    journal.clear()
    disk.remove(join(history.folder, STAGING))
    return said


def _finish_landing(setup: Setup, history: History, stage: Stage, touched: int) -> str:
    if stage.steps is None or (stage.appended and not _append_was_whole(history, stage)):
        stage.number = history.number_of(stage.change) or 0
        landing.abandon(history, stage)
        return "A change was cut off before it landed. Nothing of it stays."
    if stage.steps or stage.modes:
        skipped = [step.path for step in stage.steps if not _taken(step)]
        landing.steps_taken(history, stage, skipped)
    landing.finish(history, stage)
    return "A change was cut off while it landed. It has been finished."


def _taken(step: Step) -> bool:
    try:
        return take(step, lenient=True)
    except PermissionError:  # it would stop every later change
        return False


def _append_was_whole(history: History, stage: Stage) -> bool:
    """If only a part was written, that is cut off again."""
    for stored in history.stored(stage.number):
        entry = stored.entry
        assert entry.before
        new = history.new_content(stored) or b""
        added = new if entry.appended else new[entry.before.size :]
        now = disk.state_of(entry.path)
        if not now or now.inode != entry.before.inode:
            return True
        with disk.Opened(entry.path, os.O_RDWR) as fd:
            tail = os.pread(fd, len(added), entry.before.size)
            if tail != added and added.startswith(tail) and tail:
                os.ftruncate(fd, entry.before.size)
        return tail == added
    return True
