"""Opening a history of format 1, which kept each change's contents with that change, and knew no hashes.

All that reads its tables and journals is here. Its folder is renamed by the monitor, in `history/location.py`.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec import Struct, msgpack
from msgspec.structs import replace

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Approval
from stockade.history.steps import KEPT_IN_FORMAT_1, LANDING_JOURNAL, renamed
from stockade.history.worker import attributes, digests, disk
from stockade.history.worker.arriving import with_attributes
from stockade.history.worker.contents import ROW_BYTES, New, Waiting
from stockade.history.worker.database import SCHEMA
from stockade.history.worker.entries import AGENT, Entry, State, in_order, is_folder, summary
from stockade.history.worker.journal import Journal
from stockade.history.worker.stage import is_covered, try_to_take
from stockade.history.worker.step import Step, fingerprint, was_taken
from stockade.history.worker.store import History, Record
from stockade_policy.paths import below, join, within

_PERSONS = 2  # as an entry's `worth`
_GIT_JOURNAL = "git.jsonl"


class _Step(Struct, array_like=True):
    path: str
    slot: str
    before: State | None
    new_inode: int
    contents: str = ""


class _Stage(Struct):
    version: int
    change: str
    holders: list[str]
    steps: list[_Step] | None = None
    modes: list[tuple[str, int]] = []
    keep: dict[str, str] = {}  # holders, and where below `kept` each was to go
    appended: str = ""
    git: bytes = b""


def _cut_off(history: History) -> _Stage | None:
    with closing(Journal(join(history.folder, LANDING_JOURNAL), _Stage)) as journal:
        stage = journal.read()
    return stage if stage and stage.version == 1 else None


def _pending(stage: _Stage) -> Iterator[tuple[_Step, Step]]:
    for old in stage.steps or ():
        step = Step(old.path, old.slot, old.before, State("file", 0, inode=old.new_inode) if old.new_inode else None)
        if not was_taken(step):
            yield old, replace(step, after=disk.state_of(old.slot))


def finish_landing(history: History) -> list[str]:
    """One of format 1 that was cut off, if there is one."""
    if not (stage := _cut_off(history)):
        return []
    for old, step in _pending(stage):
        with suppress(OSError):
            tree = list(disk.below_folder(old.path)) if is_folder(old.before) else []
            rows = sorted((path[len(old.path) :], state.inode, state.size, state.mtime) for path, state in tree)
            if not old.contents or old.contents == hashlib.sha256(ascii(rows).encode()).hexdigest():
                try_to_take(replace(step, old_tree=old.contents and fingerprint(old.path, tree)))
    for path, mode in stage.modes if stage.steps is not None else ():
        with suppress(OSError):
            disk.set_mode(path, mode)
    staying = history.take_in_holders()
    for holder in stage.holders:
        if holder not in staying:
            with suppress(OSError):
                disk.remove(holder)
    if stage.steps is None:
        return ["A change was cut off before it landed. Nothing of it stays."]
    if stage.git:
        return ["An undo was cut off before it had restored a repository. Give the same `stockade undo` again."]
    return ["A change was cut off while it landed. It has been finished."]


def faults(history: History) -> list[str]:
    """A git call that was cut off had a journal of its own, which nothing takes back."""
    path = join(history.folder, _GIT_JOURNAL)
    journal = disk.state_of(path)
    if not journal or not journal.size:
        return []
    mend = f"Look at `git status`, remove any lock that it names, and then remove {path}."
    return [f"An earlier version of Stockade was killed during a git call, which is half done. {mend}"]


def migrate(history: History) -> None:
    """In one transaction. The files of `kept` are then taken in like those of a holder."""
    with history.transaction():
        if history.run("PRAGMA user_version")[0][0] != 1:
            return
        [(dropped,)] = history.run("SELECT dropped FROM totals")
        for name in ("changes", "entries"):
            history.run(f"ALTER TABLE {name} RENAME TO old_{name}")
        for statement in (
            "DROP TABLE totals",
            "DROP INDEX by_change",
            "CREATE INDEX old ON old_entries (change)",
            *SCHEMA,
        ):
            history.run(statement)
        _Converter(history).convert()
        for name in ("changes", "entries"):
            history.run(f"DROP TABLE old_{name}")
        gap = "iif(?1, (SELECT coalesce(min(time), 0) - 0.001 FROM changes), 0)"
        history.run(f"UPDATE totals SET dropped = ?1, gap = {gap}", dropped)
    history.take_in_holders()
    history.database.shrink()


class _Converter:
    def __init__(self, history: History) -> None:
        self._history = history
        self._roots = pack(history.first_identities)
        self._kept = join(history.folder, KEPT_IN_FORMAT_1)
        self._stage = _cut_off(history)
        keep = self._stage.keep if self._stage else {}
        self._holders = {join(self._kept, place): holder for holder, place in keep.items() if disk.state_of(holder)}
        self._waiting: dict[str, list[Waiting]] = {self._kept: []}
        self._new: list[New] = []

    def convert(self) -> None:
        history = self._history
        number = 0
        columns = "number, id, time, tool, label, undoes, git, lost"
        for old, name, made, tool, label, undoes, git, lost in history.run(
            f"SELECT {columns} FROM old_changes WHERE summary IS NOT NULL ORDER BY number"
        ):
            stage = self._stage if self._stage and self._stage.change == name else None
            if stage and stage.steps is None:
                continue
            self._new = []
            entries = list(self._entries(old, tool, {step.path for step, _ in _pending(stage)} if stage else set()))
            items = summary(in_order(entries))
            # Of a dependency folder that was given up, only its name was left.
            for path in set(unpack(lost or b"[]", list[str])).difference(entry.path for entry in entries):
                entries.append(Entry(path, State("file", 0o644), None, old=os.urandom(32)))
            number = max(number + 1, int(made * 10**9))
            record = Record(Approval(change=name, tool=tool, label=label), entries, items, undoes, git or b"")
            history.insert(number, made, self._roots, record, self._new)
        for holder, waiting in self._waiting.items():
            history.contents.expect(holder, self._roots, waiting)

    def _entries(self, change: int, tool: str, not_landed: set[str]) -> Iterator[Entry]:
        columns = "path, before, after, worth, kept, moved_to, appended, old, new"
        for path, before, after, worth, kept, moved_to, appended, old, new in self._history.run(
            f"SELECT {columns} FROM old_entries WHERE change = ? ORDER BY rowid", change
        ):
            states = (msgpack.Decoder(State | None).decode(each) for each in (before, after))
            entry = Entry(os.fsdecode(path), next(states), next(states), os.fsdecode(moved_to or b""), bool(appended))
            if is_covered(entry.moved_to or entry.path, not_landed):
                continue
            if worth != _PERSONS and not tool.startswith(("git_", "undo")):
                entry.maker = AGENT
            if new is not None and entry.after:
                entry.new = self._small(new)
                entry.after = replace(entry.after, digest=b"" if appended else entry.new)
            if entry.before and entry.before.kind == "file" and not appended and not moved_to:
                entry.old = os.urandom(32)  # unless it is found, it is no longer kept
                if old is not None:
                    entry.old = self._small(old)
                    entry.before = replace(entry.before, digest=entry.old)
                elif kept:
                    self._large(entry, renamed(join(self._kept, os.fsdecode(kept)), self._holders))
            yield entry

    def _small(self, data: bytes) -> bytes:
        self._new.append(New(digests.of_bytes(data), ROW_BYTES + len(data), data))
        return self._new[-1].key

    def _large(self, entry: Entry, path: str) -> None:
        assert entry.before
        state = with_attributes(path)
        if not state or state.kind != "file":
            return
        digest = digests.of_file(path)
        # A file that an undo had restored stayed a name of the kept one.
        is_linked = state.links > 1 and bool(digest)
        entry.before = replace(state if state.inode == entry.before.inode else entry.before, digest=digest, links=1)
        if digest and (is_linked or not attributes.needs_its_inode(state)):
            entry.old = digest
        self._new.append(New(entry.old, ROW_BYTES + state.used, None))
        if is_linked:
            self._history.contents.copy_in(entry.old, path)
            return
        holder = next((each for each in self._holders.values() if within(path, each)), self._kept)
        self._waiting.setdefault(holder, []).append(Waiting(entry.old, os.fsencode(below(path, holder)), state.inode))
