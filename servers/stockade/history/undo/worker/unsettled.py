"""Settling a change that was cut off while its record and its new content were only safe in the journal."""

from contextlib import suppress

from stockade.history.worker import disk
from stockade.history.worker.database import Damaged
from stockade.history.worker.entries import State
from stockade.history.worker.journal import Journal
from stockade.history.worker.stage import Stage, try_to_take
from stockade.history.worker.step import Step
from stockade.history.worker.store import History


def settle(history: History, journal: Journal[Stage], stage: Stage) -> list[str]:
    """Store the record and sync the new file. Return sentences for the person.

    The change is then like any other that was recorded and cut off, whether or not it has landed.
    """
    change = stage.unsettled
    assert change
    said = []
    try:
        if history.newest()[0] < change.number:
            history.store(change, stage.roots)
    except Damaged:
        history.database.set_aside()
        history.store(change, stage.roots)
        said.append("The history was damaged, so earlier changes can no longer be undone.")
    [entry] = change.record.entries
    content = next((each.data for each in change.contents if each.key == entry.new), None)
    if entry.after and content is not None:
        path = history.renamer_for(stage.roots)(entry.path)
        _make_durable(path, entry.after, content, slot=f"{stage.holders[0]}-again")
    stage.unsettled = None
    journal.write(stage, durable=True)
    return said


def _make_durable(path: str, written: State, content: bytes, slot: str) -> None:
    """Sync the file. If a power failure has taken its data, replace it with a whole one."""
    disk.remove(slot)
    found = disk.state_of(path)
    if found and _has_lost_data(path, found, written, content):
        disk.make(slot, written, content)
        disk.sync(slot)
        try_to_take(Step(path, slot, found, disk.state_of(slot)))
        disk.remove(slot)
    if found and found.kind == "file":
        with suppress(FileNotFoundError, PermissionError):
            disk.sync(path)


def _has_lost_data(path: str, found: State, written: State, content: bytes) -> bool:
    """Return whether this is the file that was written, untouched since, with bytes missing and none different."""
    if (found.kind, found.inode, found.mtime) != ("file", written.inode, written.mtime) or found.size > len(content):
        return False
    left = disk.read(path, found.size)
    if left is None or left == content:
        return False
    return all(byte in (0, wanted) for byte, wanted in zip(left, content, strict=False))
