"""Keeping the history within its bounds: what goes first, and when the person must be asked."""

import os
import re
import time
from collections.abc import Callable

from stockade.calls.frames import pack, unpack
from stockade.calls.text import one_line, size, some_of
from stockade.calls.tool import Approval, Denied
from stockade.history.steps import FULL_RULE
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, short
from stockade.history.worker.store import ALL_BYTES, DEPENDENCY, PERSONS, REPLACEABLE, History, Weights
from stockade_policy.decision import confirm
from stockade_policy.paths import join, upwards, within

MAX_NAMED = 5
SLACK = 0.9  # once it is full, what is cheap to lose goes down to this share, so that not every change has to trim

_DEPENDENCY_FOLDER = re.compile(
    r"/(node_modules|\.pnpm-store|\.yarn/cache|\.venv|venv|\.tox|\.nox|site-packages|__pycache__|\.\w+_cache|\.cache"
    r"|target|build|dist|\.next|\.nuxt|\.turbo|\.gradle|\.terraform)(?=/)"
)
_MAKERS = ("write_file", "edit_file", "copy_file", "run_command")  # what git or an undo writes can be the person's
_WEIGHTS = "dependency_bytes, replaceable_bytes, persons_bytes, row_bytes"


def dependency_folder(history: History, entry: Entry) -> str:
    """The one that an entry lies in or is, if any. The folders above a grant do not count."""
    root = next((root for root in history.roots if within(entry.path, root)), "")
    is_folder = entry.before is not None and entry.before.kind == "folder"
    found = _DEPENDENCY_FOLDER.search(f"{entry.path}/" if is_folder else entry.path, len(root))
    return entry.path[: found.end()] if found else ""


def rater(history: History) -> Callable[[Entry], int]:
    """Gives the worth of an entry's old content."""
    moved_to: set[str] | None = None

    def was_moved_there(path: str) -> bool:
        nonlocal moved_to
        if moved_to is None:
            rows = history.run("SELECT moved_to FROM entries WHERE moved_to IS NOT NULL")
            moved_to = {os.fsdecode(target) for (target,) in rows}
        return bool(moved_to) and not moved_to.isdisjoint(upwards(path))

    def worth(entry: Entry) -> int:
        if not entry.before:
            return REPLACEABLE
        if not entry.moved_to and dependency_folder(history, entry) and not was_moved_there(entry.path):
            return DEPENDENCY
        after, tool = history.latest_after(entry.path)
        if after and tool in _MAKERS and (after.size, after.mtime) == (entry.before.size, entry.before.mtime):
            return REPLACEABLE
        return PERSONS

    return worth


def require_room(history: History, approval: Approval, weights: Weights) -> None:
    """Under `full: confirm`, return only if nothing of the person's would go, or if they have agreed."""
    settings = history.settings
    if not settings or settings.full != "confirm" or history.total_bytes + sum(weights) <= settings.max_bytes:
        return
    _expire(history)
    [(needed,)] = history.run("SELECT total(persons_bytes + row_bytes) FROM changes WHERE persons_bytes")
    if needed + weights.persons + weights.rows <= settings.max_bytes or not (needed or weights.persons):
        return
    if weights.persons + weights.rows > settings.max_bytes and weights.persons:
        loss = f"It replaces or deletes {size(weights.persons)} of your files, which could then not be brought back."
    else:
        loss = "To make room, the oldest changes to your files would be forgotten, and could no longer be undone."
    call = one_line(f"{approval.tool} {approval.label}".strip())
    question = f"Allow {call}?\nThe history holds at most {size(settings.max_bytes)} (history.max_bytes). {loss}"
    if question not in approval.questions:
        raise Denied(confirm(FULL_RULE, question))


def trim(history: History, newest: int) -> str:
    """After a change has landed. Says what is no longer kept."""
    settings = history.settings
    if not settings:
        history.forget(newest)
        return ""
    _expire(history)
    most = settings.max_bytes
    if history.total_bytes <= most:
        return ""
    lost: list[str] = []
    weights = _weights(history, newest)
    if weights.persons + weights.rows > most:  # it could never fit, so it pushes nothing out
        lost += _give_up(history, newest, PERSONS)
    for worth, column in ((DEPENDENCY, "dependency_bytes"), (REPLACEABLE, "replaceable_bytes")):
        for (number,) in history.run(f"SELECT number FROM changes WHERE {column} ORDER BY number"):
            if history.total_bytes > SLACK * most:
                lost += _give_up(history, number, worth)
        if history.total_bytes <= most:
            break
    dropped = _drop_oldest(history, newest, most, spare_persons=settings.full == "confirm")
    history.shrink()
    return _notice(history, lost, dropped)


def _expire(history: History) -> None:
    assert history.settings
    while oldest := history.run("SELECT number, time FROM changes ORDER BY number LIMIT 1"):
        number, made = oldest[0]
        if made > time.time() - history.settings.keep:
            return
        history.forget(number)
        history.shrink()


def _weights(history: History, number: int) -> Weights:
    return Weights(*history.run(f"SELECT {_WEIGHTS} FROM changes WHERE number = ?", number)[0])


def _give_up(history: History, number: int, worth: int) -> list[str]:
    """The old contents of one worth in one change. Returns the paths that a person would miss."""
    lost: dict[str, None] = {}
    with history.transaction():
        for stored in history.stored(number):
            if stored.worth != worth or not stored.entry.before or stored.entry.moved_to:
                continue
            if worth == DEPENDENCY:  # half of such a folder is worse than none
                lost[dependency_folder(history, stored.entry)] = None
                history.delete_entry(stored)
            elif stored.has_old or stored.entry.kept:
                lost[stored.entry.path] = None
                history.run("UPDATE entries SET old = NULL, kept = NULL WHERE rowid = ?", stored.row)
                if stored.entry.kept:
                    disk.remove(join(history.kept, stored.entry.kept))
        weights = list(_weights(history, number))
        weights[worth] = 0
        if worth == REPLACEABLE:
            history.run("UPDATE entries SET new = NULL WHERE change = ?", number)
        history.weigh(number, Weights(*weights))
        [(earlier,)] = history.run("SELECT lost FROM changes WHERE number = ?", number)
        named = [*unpack(earlier or b"[]", list[str]), *lost]
        history.run("UPDATE changes SET lost = ? WHERE number = ?", pack(named[:1000]), number)
    return list(lost)


def _drop_oldest(history: History, newest: int, most: int, *, spare_persons: bool) -> int:
    if history.total_bytes <= most:
        return 0
    order = "persons_bytes > 0, number" if spare_persons else "number"
    excess = history.total_bytes - most
    if (own := sum(_weights(history, newest))) > most:  # its entries alone are too many, and they stay
        excess -= own
    dropped = 0
    for number, weight in history.run(
        f"SELECT number, {ALL_BYTES} FROM changes WHERE number != ? ORDER BY {order}", newest
    ):
        if excess > 0:
            history.forget(number)
            excess -= weight
            dropped += 1
    history.run("UPDATE totals SET dropped = dropped + ?", dropped)
    return dropped


def _notice(history: History, lost: list[str], dropped: int) -> str:
    names = [short(path, history.roots[0]) for path in dict.fromkeys(lost)]
    parts = []
    if names:
        parts.append(f"earlier versions of {some_of(names, MAX_NAMED)}")
    if dropped:
        parts.append("one old change" if dropped == 1 else f"{dropped} old changes")
    return f"The history is full (history.max_bytes), and no longer keeps {', or '.join(parts)}." if parts else ""
