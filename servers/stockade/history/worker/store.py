"""The history of one set of write grants: its changes in order, each with its entries."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from msgspec import msgpack

from stockade.calls.frames import pack, unpack
from stockade.calls.text import encodable
from stockade.calls.tool import Approval
from stockade.history.sequence import next_number
from stockade.history.steps import SEQUENCE, HistorySetup, renamed
from stockade.history.worker.contents import AwaitedFile, Contents, NewContent
from stockade.history.worker.database import Database
from stockade.history.worker.entries import (
    AGENT,
    MODEL_ALONE,
    PERSON,
    Entry,
    Item,
    State,
    in_order,
    is_derived,
    summary,
)
from stockade_policy.paths import join

ENTRY_ROW_BYTES = 400  # what an entry costs without its contents, roughly
MAX_SUMMARY_ITEMS = 200  # in a stored summary

# The tools whose output is the model's own work, as a program's is. What git, a copy or an undo writes can be the
# person's.
_AUTHORING_TOOLS = ("write_file", "edit_file")
_INODE_MASK = (1 << 63) - 1  # SQLite's integers are signed 64-bit values

_encode = msgpack.Encoder().encode
_decode_state = msgpack.Decoder(State | None).decode


class Record(NamedTuple):
    """A change that is about to land."""

    approval: Approval
    entries: list[Entry]
    items: list[Item]
    undoes: str = ""
    git: bytes = b""
    packs: Sequence[bytes] = ()  # the keys of the packs of git's objects
    is_by_program: bool = False
    # The history drops something of the person's, which may survive only in what this change writes.
    gives_up: bool = False


class Numbered(NamedTuple):
    """A record with its place in the history, and the contents that it brings."""

    number: int
    made: float
    record: Record
    contents: list[NewContent]


class StoredEntry(NamedTuple):
    change: int
    position: int
    entry: Entry


def row_bytes(entries: Sequence[Entry], git: bytes = b"") -> int:
    return ENTRY_ROW_BYTES * (1 + len(entries)) + len(git)


def _same_name(path: str) -> str:
    return path


class History:
    def __init__(self, setup: HistorySetup) -> None:
        self.folder = setup.folder
        self.roots = setup.roots
        self.settings = setup.settings
        self.identities = setup.identities
        self.first_identities = setup.first_identities
        self.database = Database(setup.folder, self._migrate)
        self.contents = Contents(setup.folder, self.database)
        self.run = self.database.run
        self.transaction = self.database.transaction
        self.renamer_for = lru_cache(self._renamer_for)

    def _migrate(self) -> None:
        from stockade.history.worker.format_1 import migrate  # imported late, since format_1 imports this module

        migrate(self)

    @cached_property
    def packed_roots(self) -> bytes:
        return pack(self.identities)

    def _renamer_for(self, packed_roots: bytes) -> Callable[[str], str]:
        """Return a function that gives the present name of a path that was recorded when the roots had these names."""
        then = unpack(packed_roots, dict[str, str])
        folders = {root: self.identities.get(identity, root) for identity, root in then.items()}
        if all(old == new for old, new in folders.items()):
            return _same_name
        return partial(renamed, folders=folders)

    def has_new_names(self, packed_roots: bytes) -> bool:
        return self.renamer_for(packed_roots) is not _same_name

    def newest(self) -> tuple[int, str]:
        """Return the number and the id of the newest change, or 0 and "" if there is none."""
        rows = self.run("SELECT number, id FROM changes ORDER BY number DESC LIMIT 1")
        return rows[0] if rows else (0, "")

    def numbered(self, record: Record, contents: list[NewContent]) -> Numbered:
        return Numbered(next_number(join(self.folder, SEQUENCE), self.newest()[0]), time.time(), record, contents)

    def store(self, change: Numbered, roots: bytes, awaited: Mapping[str, list[AwaitedFile]] = {}) -> None:
        """Record a change, and the files that each of its holders will have for the history."""
        with self.transaction():
            self.insert(change.number, change.made, roots, change.record, change.contents)
            for holder, files in awaited.items():
                self.contents.expect(holder, roots, files)

    def insert(self, number: int, made: float, roots: bytes, record: Record, contents: Iterable[NewContent]) -> None:
        """Record a change, within the caller's transaction."""
        approval = record.approval
        until = made + (self.settings.keep if self.settings else 0)
        weight = row_bytes(record.entries, record.git)
        self.run(
            "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(number, approval.change, made, until, approval.tool, encodable(approval.label), record.undoes),
            *(weight, len(record.items), roots, pack(record.items[:MAX_SUMMARY_ITEMS]), record.git),
        )
        maker_of_new = _makers(number, record)
        rows = (_row(number, position, entry, maker_of_new(entry)) for position, entry in enumerate(record.entries))
        self.database.run_for_each("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)", rows)
        for key in record.packs:
            self.run("INSERT OR IGNORE INTO packs VALUES (?, ?)", key, number)
        weight += self.contents.add(contents)
        self.run("UPDATE totals SET bytes = bytes + ?, next_expiry = min(next_expiry, ?)", weight, until)

    def maker_of(self, state: State) -> int:
        """Return who made this version: the person, unless the agent wrote this same inode with this same content."""
        assert self.settings
        sql = """SELECT source, after, (SELECT time FROM changes WHERE number = source) FROM entries
            WHERE new = ? AND made_inode = ? ORDER BY change DESC LIMIT 1"""
        for source, after, since in self.run(sql, state.digest, state.inode & _INODE_MASK):
            has_lapsed = is_derived(source) and (not since or since + self.settings.keep <= time.time())
            # The person may have saved the same content, and got the same inode. An append's time is not on record.
            made = _decode_state(after)
            is_saved_again = made and made.mtime not in (0, state.mtime)
            return AGENT if source != PERSON and (has_lapsed or is_saved_again) else int(source)
        return PERSON

    def may_have_made(self) -> Callable[[State], bool]:
        """Return a quick test by inode for whether the model may have made a file.

        It saves hashing large files in vain.
        """
        rows = self.run("SELECT made_inode FROM entries WHERE source NOT IN (?, ?)", PERSON, AGENT)
        inodes = {inode for (inode,) in rows}
        return lambda state: state.inode & _INODE_MASK in inodes

    def stored(self, number: int) -> list[StoredEntry]:
        columns = "roots, position, path, before, after, moved_to, appended, old, new, maker"
        found = []
        for roots, position, path, before, after, moved_to, appended, old, new, maker in self.run(
            f"SELECT {columns} FROM entries JOIN changes ON number = change WHERE change = ? ORDER BY position", number
        ):
            name = self.renamer_for(roots)
            target = name(os.fsdecode(moved_to)) if moved_to else ""
            states = _decode_state(before), _decode_state(after)
            entry = Entry(name(os.fsdecode(path)), *states, target, bool(appended), old or b"", new or b"", maker)
            found.append(StoredEntry(number, position, entry))
        return found

    def packs(self, oldest: int = 0) -> Iterator[bytes | str]:
        """Yield the packs of git's objects that changes from number `oldest` on made unreachable, as bytes or as a
        path.
        """
        sql = "SELECT key FROM packs WHERE change >= ? GROUP BY key ORDER BY max(change) DESC"
        for (key,) in self.run(sql, oldest):
            if content := self.contents.get(key):
                yield content

    def take_in_holders(self) -> dict[str, str]:
        return self.contents.take_in(self.renamer_for)

    def correct_after(self, number: int, path: str, found: State) -> None:
        """Record the real state of a folder that did not get its planned rights.

        Otherwise an undo would take the difference for the person's edit.
        """
        with self.transaction():
            sql = "UPDATE entries SET after = ? WHERE change = ? AND path = ? AND moved_to IS NULL"
            self.run(sql, _encode(found), number, os.fsencode(path))

    def leave_out(self, number: int, has_not_landed: Callable[[Entry], bool], *, keep_git: bool) -> bool:
        """Remove from a change the entries that did not land, and its git part unless `keep_git`.

        If nothing is left, forget the change and return False.
        """
        stored = self.stored(number)
        gone = [each for each in stored if has_not_landed(each.entry)]
        has_git = keep_git and bool(self.run("SELECT * FROM changes WHERE number = ? AND length(git)", number))
        if len(gone) == len(stored) and not has_git:
            self.forget([number], leaves_gap=False)
            return False
        positions = {each.position for each in gone}
        items = summary(in_order(each.entry for each in stored if each.position not in positions))
        with self.transaction():
            sql = "DELETE FROM entries WHERE change = ? AND position = ?"
            self.database.run_for_each(sql, ((number, position) for position in positions))
            sql = "UPDATE changes SET summary = ?, items = ?, git = iif(?, git, x'') WHERE number = ?"
            self.run(sql, pack(items[:MAX_SUMMARY_ITEMS]), len(items), has_git, number)
            self.contents.drop_unused({key for each in gone for key in (each.entry.old, each.entry.new) if key})
        return True

    def forget(self, numbers: Iterable[int], *, leaves_gap: bool = True) -> None:
        """Remove these changes, and the contents that no other change uses."""
        keys: set[bytes | None] = set()
        with self.transaction():
            for number in numbers:
                for row in self.run("DELETE FROM entries WHERE change = ? RETURNING old, new", number):
                    keys.update(row)
                keys.update(key for (key,) in self.run("DELETE FROM packs WHERE change = ? RETURNING key", number))
                for weight, made in self.run("DELETE FROM changes WHERE number = ? RETURNING weight, time", number):
                    self.run(
                        "UPDATE totals SET bytes = bytes - ?, gap = max(gap, ?)", weight, made if leaves_gap else 0
                    )
            self.contents.drop_unused(filter(None, keys))


def _makers(number: int, record: Record) -> Callable[[Entry], int]:
    """Return a function that gives the maker of an entry's new version."""
    # A change that deletes a file may have moved its content into any new file.
    deleted = [entry for entry in record.entries if entry.old and not entry.after]
    deletes_persons_file = any(entry.maker == PERSON for entry in deleted)
    deleted_agent_digests = {entry.before.digest for entry in deleted if entry.before and entry.maker == AGENT}

    def maker(entry: Entry) -> int:
        if entry.is_vouched_for or not entry.after or not entry.after.digest:
            return PERSON
        if record.gives_up or not (record.is_by_program or record.approval.tool in _AUTHORING_TOOLS):
            return AGENT
        if (
            deletes_persons_file
            or entry.after.digest in deleted_agent_digests
            or (entry.old and entry.maker in (PERSON, AGENT))
        ):
            return number
        return entry.maker if entry.old else MODEL_ALONE

    return maker


def _row(number: int, position: int, entry: Entry, source: int) -> tuple[object, ...]:
    moved_to = os.fsencode(entry.moved_to) if entry.moved_to else None
    made_inode = entry.after.inode & _INODE_MASK if entry.after else None
    return (
        *(number, position, os.fsencode(entry.path), _encode(entry.before), _encode(entry.after), moved_to),
        *(int(entry.appended), entry.old or None, entry.new or None, entry.maker, made_inode, source),
    )
