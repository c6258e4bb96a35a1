"""Opening a history of format 1, which kept each change's contents with that change, and had no hashes.

All the code that reads its tables and journals is here. The monitor renames its folder, in `history/location.py`.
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
from stockade.history.worker.arriving import state_with_attributes
from stockade.history.worker.contents import ROW_BYTES, AwaitedFile, NewContent
from stockade.history.worker.database import SCHEMA
from stockade.history.worker.entries import AGENT, Entry, State, in_order, is_folder, summary
from stockade.history.worker.journal import Journal
from stockade.history.worker.stage import is_at_or_below, try_to_take
from stockade.history.worker.step import Step, fingerprint, was_taken
from stockade.history.worker.store import History, Record
from stockade_policy.paths import below, join, within

_WORTH_OF_PERSONS_FILE = 2  # the value of an entry's `worth` for a file of the person's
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


def _interrupted_stage(history: History) -> _Stage | None:
    with closing(Journal(join(history.folder, LANDING_JOURNAL), _Stage)) as journal:
        stage = journal.read()
    return stage if stage and stage.version == 1 else None


def _pending_steps(stage: _Stage) -> Iterator[tuple[_Step, Step]]:
    for old in stage.steps or ():
        step = Step(old.path, old.slot, old.before, State("file", 0, inode=old.new_inode) if old.new_inode else None)
        if not was_taken(step):
            yield old, replace(step, after=disk.state_of(old.slot))


def finish_landing(history: History) -> list[str]:
    """Finish a landing of format 1 that was cut off, if there is one. Return sentences for the person."""
    if not (stage := _interrupted_stage(history)):
        return []
    for old, step in _pending_steps(stage):
        with suppress(OSError):
            tree = list(disk.walk(old.path)) if is_folder(old.before) else []
            rows = sorted((path[len(old.path) :], state.inode, state.size, state.mtime) for path, state in tree)
            if not old.contents or old.contents == hashlib.sha256(ascii(rows).encode()).hexdigest():
                old_tree = fingerprint(old.path, tree) if old.contents else ""
                try_to_take(replace(step, old_tree=old_tree))
    if stage.steps is not None:
        for path, mode in stage.modes:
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
    """Report a git call that was cut off under format 1. Such a call had its own journal, which nothing takes back."""
    path = join(history.folder, _GIT_JOURNAL)
    journal = disk.state_of(path)
    if not journal or not journal.size:
        return []
    fix = f"Look at `git status`, remove any lock that it names, and then remove {path}."
    return [f"An earlier version of Stockade was killed during a git call, which is half done. {fix}"]


def migrate(history: History) -> None:
    """Convert the tables in one transaction. Then take in the files of the folder `kept`, like those of a holder."""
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
        self._stage = _interrupted_stage(history)
        keep = self._stage.keep if self._stage else {}
        self._holders = {join(self._kept, place): holder for holder, place in keep.items() if disk.state_of(holder)}
        self._waiting: dict[str, list[AwaitedFile]] = {self._kept: []}
        self._new: list[NewContent] = []

    def convert(self) -> None:
        history = self._history
        number = 0
        columns = "number, id, time, tool, label, undoes, git, lost"
        for old_number, name, made, tool, label, undoes, git, lost in history.run(
            f"SELECT {columns} FROM old_changes WHERE summary IS NOT NULL ORDER BY number"
        ):
            stage = self._stage if self._stage and self._stage.change == name else None
            if stage and stage.steps is None:
                continue
            self._new = []
            not_landed = {step.path for step, _ in _pending_steps(stage)} if stage else set()
            entries = list(self._entries(old_number, tool, not_landed))
            items = summary(in_order(entries))
            # Format 1 recorded only the name of a dependency folder that it did not keep.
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
            if is_at_or_below(entry.moved_to or entry.path, not_landed):
                continue
            if worth != _WORTH_OF_PERSONS_FILE and not tool.startswith(("git_", "undo")):
                entry.maker = AGENT
            if new is not None and entry.after:
                entry.new = self._add_inline_content(new)
                entry.after = replace(entry.after, digest=b"" if appended else entry.new)
            if entry.before and entry.before.kind == "file" and not appended and not moved_to:
                entry.old = os.urandom(32)  # a key with no content, unless the content is found below
                if old is not None:
                    entry.old = self._add_inline_content(old)
                    entry.before = replace(entry.before, digest=entry.old)
                elif kept:
                    self._add_kept_file(entry, renamed(join(self._kept, os.fsdecode(kept)), self._holders))
            yield entry

    def _add_inline_content(self, data: bytes) -> bytes:
        self._new.append(NewContent(digests.of_bytes(data), ROW_BYTES + len(data), data))
        return self._new[-1].key

    def _add_kept_file(self, entry: Entry, path: str) -> None:
        assert entry.before
        state = state_with_attributes(path)
        if not state or state.kind != "file":
            return
        digest = digests.of_file(path)
        # In format 1, a file that an undo had restored stayed a hard link to the kept file.
        is_linked = state.links > 1 and bool(digest)
        entry.before = replace(state if state.inode == entry.before.inode else entry.before, digest=digest, links=1)
        if digest and (is_linked or not attributes.needs_its_inode(state)):
            entry.old = digest
        self._new.append(NewContent(entry.old, ROW_BYTES + state.used, None))
        if is_linked:
            self._history.contents.copy_in(entry.old, path)
            return
        holder = next((each for each in self._holders.values() if within(path, each)), self._kept)
        self._waiting.setdefault(holder, []).append(
            AwaitedFile(entry.old, os.fsencode(below(path, holder)), state.inode)
        )
