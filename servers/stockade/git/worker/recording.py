"""Recording what git changes. Git works in place, so all that it may touch is saved first.

If it fails or is cut off halfway, the journal stays, and the monitor has it all taken back.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.frames import pack
from stockade.calls.text import lines_of
from stockade.calls.tool import Effect, Failure, Reply
from stockade.git.job import Settings
from stockade.git.worker import linked, state
from stockade.git.worker.repository import Repository
from stockade.history.steps import GIT_JOURNAL
from stockade.history.worker import disk, room
from stockade.history.worker.entries import Entry, State, file_size, for_log, in_order, is_folder, summary
from stockade.history.worker.journal import Journal
from stockade.history.worker.landing import MAX_MERGED, SMALL_BYTES
from stockade.history.worker.store import History, weights_of
from stockade_policy.paths import join

HEARTBEAT_SECONDS = 0.1


class Begun(Struct, frozen=True):
    version: int
    number: int
    top: str
    settings: Settings
    before: state.Values
    started: int  # nanoseconds since 1970
    git_dirs: dict[str, linked.Snapshot] = {}  # of the work trees that it may remove, by key


def journal_of(history: History) -> Journal[Begun]:
    return Journal(join(history.folder, GIT_JOURNAL), Begun)


def _at_stake(repo: Repository) -> list[Entry]:
    """The paths that git will write, the folders that it may make or remove for them, and what is in their way."""
    tops = {repo.top, *repo.files.roots}
    paths = set()
    for path in repo.will_write:
        while path not in tops and path not in paths:
            paths.add(path)
            path = os.path.dirname(path)
    states = disk.states_of(paths)
    for path in repo.will_write - tops:
        if is_folder(states[path]) and not os.path.lexists(join(path, ".git")):
            states |= {inner: found for inner, found in disk.below_folder(path) if is_folder(found)}
    return in_order(Entry(path, found, found) for path, found in states.items())


def _with_content(history: History, change: str, entry: Entry, count: int) -> Entry:
    size = file_size(entry.before)
    if not entry.before or size is None:
        return entry
    if size <= MAX_MERGED:
        return replace(entry, old=disk.read(entry.path, size))
    kept = f"{change}/{count}"
    os.makedirs(join(history.kept, change), 0o700, exist_ok=True)
    disk.make(join(history.kept, kept), entry.before, entry.path)
    return replace(entry, kept=kept)


@contextmanager
def _beating(journal: Journal[Begun]) -> Iterator[None]:
    """If Stockade is killed, the journal's time tells git's work from what the person did afterwards."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            journal.touch()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        journal.touch()


def recorded(repo: Repository, effect: Effect) -> Reply:
    history = History(repo.setup.history)
    approval = repo.job.approval
    entries = _at_stake(repo)
    # That git has a copy counts for nothing: an undo may remove the stash or the branch that holds it.
    worths = list(map(room.rater(history), entries))
    going = [name for name, top in linked.tops(repo).items() if top in repo.will_write]
    git_dirs = {state.WORK_TREE + name: linked.snapshot(repo, name) for name in going}
    weights = weights_of(zip(entries, worths, strict=True))
    if git_dirs:
        weights = weights._replace(rows=weights.rows + len(pack(git_dirs)))
    room.require_room(history, approval, weights)
    settings = tuple((key, value) for key, value in repo.config.settings if not key.startswith("filter."))
    before = state.read(repo)
    journal = journal_of(history)
    with history.transaction():
        begun = Begun(1, history.begin(approval), repo.top, settings, before, time.time_ns(), git_dirs)
        journal.write(begun)
        saved = (_with_content(history, approval.change, entry, count) for count, entry in enumerate(entries))
        history.add(begun.number, zip(saved, worths, strict=True))
    with _beating(journal):
        try:
            reply = effect()
        except Failure:
            if all(disk.state_of(entry.path) == entry.before for entry in entries) and state.read(repo) == before:
                history.forget(begun.number)
                journal.clear()
            raise
        return conclude(repo, history, begun, reply)


def _is_as_before(before: State | None, after: State | None) -> bool:
    return before == after or (is_folder(before) and is_folder(after))


def conclude(repo: Repository, history: History, begun: Begun, reply: Reply) -> Reply:
    """Record how things now are."""
    saved = history.stored(begun.number)
    values = state.without_others_work_trees(state.read(repo), begun.before, {each.entry.path for each in saved})
    head = values[state.HEAD]
    change = state.GitChange(
        begun.top, begun.settings, *state.differing(begun.before, values), head, values.get(head, ""), begun.git_dirs
    )
    rated = []
    room_left = SMALL_BYTES
    with history.transaction():
        now = disk.states_of(stored.entry.path for stored in saved)
        for stored in saved:
            entry = stored.entry
            entry.after = now[entry.path]
            if _is_as_before(entry.before, entry.after):
                history.delete_entry(stored)
                continue
            size = file_size(entry.after)
            if size is not None and size <= min(MAX_MERGED, room_left):
                entry.new = disk.read(entry.path, size)
                room_left -= size
            history.set_after(stored.row, entry.after, entry.new)
            rated.append((entry, stored.worth))
        items = summary([entry for entry, _ in rated])
        git = pack([change]) if change.after else b""
        weights = weights_of(rated)
        history.describe(begun.number, items, weights._replace(rows=weights.rows + len(git)), git)
    journal_of(history).clear()
    if not rated and not git:
        history.forget(begun.number)
        return reply
    moved = (value for key, value in change.after.items() if key == state.HEAD or key.startswith(state.REF))
    commits = [value for value in moved if value and not value.startswith(state.REF)]
    changed = for_log(repo.job.approval.change if history.settings else "", items, commits)
    return replace(reply, notice=lines_of(reply.notice, room.trim(history, begun.number)), changed=changed)
