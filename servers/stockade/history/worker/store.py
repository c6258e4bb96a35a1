"""The history of one set of write grants: its changes in order, each with its entries."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from msgspec import msgpack

from stockade.calls.frames import pack, unpack
from stockade.calls.text import encodable
from stockade.calls.tool import Approval
from stockade.history.sequence import next_number
from stockade.history.steps import SEQUENCE, HistorySetup, renamed
from stockade.history.worker.contents import Contents, New
from stockade.history.worker.database import Database
from stockade.history.worker.entries import AGENT, MODEL_ALONE, PERSON, Entry, Item, State, in_order, summary
from stockade_policy.paths import join

ROW_BYTES = 400  # what an entry costs without its contents, roughly
MAX_ITEMS = 200  # in a stored summary

# Besides programs. What git, a copy or an undo writes can be the person's.
_MAKERS = ("write_file", "edit_file")
_INODE_BITS = (1 << 63) - 1  # as many as SQLite has

_encode = msgpack.Encoder().encode
_decode_state = msgpack.Decoder(State | None).decode


class Record(NamedTuple):
    """A change that is about to land."""

    approval: Approval
    entries: list[Entry]
    items: list[Item]
    undoes: str = ""
    git: bytes = b""
    packs: Sequence[bytes] = ()  # their keys
    is_by_program: bool = False
    gives_up: bool = False  # something of the person's, which may live on only in what it writes


class Stored(NamedTuple):
    change: int
    position: int
    entry: Entry


def row_bytes(entries: Sequence[Entry], git: bytes = b"") -> int:
    return ROW_BYTES * (1 + len(entries)) + len(git)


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
        self.current_name = lru_cache(self._current_name)

    def _migrate(self) -> None:
        from stockade.history.worker.format_1 import migrate  # it needs this module

        migrate(self)

    @cached_property
    def packed_roots(self) -> bytes:
        return pack(self.identities)

    def _current_name(self, packed_roots: bytes) -> Callable[[str], str]:
        """For paths that were recorded when the roots had those names."""
        then = unpack(packed_roots, dict[str, str])
        folders = {root: self.identities.get(identity, root) for identity, root in then.items()}
        return str if all(old == new for old, new in folders.items()) else partial(renamed, folders=folders)

    def has_new_names(self, packed_roots: bytes) -> bool:
        return self.current_name(packed_roots) is not str

    def newest(self) -> tuple[int, str]:
        """Its number and its id."""
        rows = self.run("SELECT number, id FROM changes ORDER BY number DESC LIMIT 1")
        return rows[0] if rows else (0, "")

    def add(self, record: Record, contents: Iterable[New]) -> int:
        """In a transaction. Gives its number."""
        number = next_number(join(self.folder, SEQUENCE), self.newest()[0])
        self.insert(number, time.time(), self.packed_roots, record, contents)
        return number

    def insert(self, number: int, made: float, roots: bytes, record: Record, contents: Iterable[New]) -> None:
        approval = record.approval
        until = made + (self.settings.keep if self.settings else 0)
        weight = row_bytes(record.entries, record.git)
        self.run(
            "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(number, approval.change, made, until, approval.tool, encodable(approval.label), record.undoes),
            *(weight, len(record.items), roots, pack(record.items[:MAX_ITEMS]), record.git),
        )
        maker_of_new = _makers(number, record)
        rows = (_row(number, position, entry, maker_of_new(entry)) for position, entry in enumerate(record.entries))
        self.database.run_for_each("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)", rows)
        for key in record.packs:
            self.run("INSERT OR IGNORE INTO packs VALUES (?, ?)", key, number)
        weight += self.contents.add(contents)
        self.run("UPDATE totals SET bytes = bytes + ?, next_expiry = min(next_expiry, ?)", weight, until)

    def maker_of(self, state: State) -> int:
        """It is the person, unless the agent wrote that very file with that very content."""
        assert self.settings
        sql = """SELECT source, after, (SELECT time FROM changes WHERE number = source) FROM entries
            WHERE new = ? AND made_inode = ? ORDER BY change DESC LIMIT 1"""
        for source, after, since in self.run(sql, state.digest, state.inode & _INODE_BITS):
            has_lapsed = source > 0 and (not since or since + self.settings.keep <= time.time())
            # The person may have saved the same content, and got the same inode. An append's time is not on record.
            made = _decode_state(after)
            is_saved_again = made and made.mtime not in (0, state.mtime)
            return AGENT if source != PERSON and (has_lapsed or is_saved_again) else int(source)
        return PERSON

    def may_have_made(self) -> Callable[[State], bool]:
        """A first test, for files that are too large to hash for nothing."""
        rows = self.run("SELECT made_inode FROM entries WHERE source NOT IN (?, ?)", PERSON, AGENT)
        inodes = {inode for (inode,) in rows}
        return lambda state: state.inode & _INODE_BITS in inodes

    def stored(self, number: int) -> list[Stored]:
        columns = "roots, position, path, before, after, moved_to, appended, old, new, maker"
        found = []
        for roots, position, path, before, after, moved_to, appended, old, new, maker in self.run(
            f"SELECT {columns} FROM entries JOIN changes ON number = change WHERE change = ? ORDER BY position", number
        ):
            name = self.current_name(roots)
            target = name(os.fsdecode(moved_to)) if moved_to else ""
            states = _decode_state(before), _decode_state(after)
            entry = Entry(name(os.fsdecode(path)), *states, target, bool(appended), old or b"", new or b"", maker)
            found.append(Stored(number, position, entry))
        return found

    def packs(self, oldest: int = 0) -> Iterator[bytes | str]:
        """Git's objects that the changes from that number on made unreachable: each pack's bytes, or its path."""
        sql = "SELECT key FROM packs WHERE change >= ? GROUP BY key ORDER BY max(change) DESC"
        for (key,) in self.run(sql, oldest):
            if content := self.contents.get(key):
                yield content

    def take_in_holders(self) -> dict[str, str]:
        return self.contents.take_in(self.current_name)

    def correct_after(self, number: int, path: str, found: State) -> None:
        """For a folder that did not get the rights on record. An undo would take the difference for the person's."""
        with self.transaction():
            sql = "UPDATE entries SET after = ? WHERE change = ? AND path = ? AND moved_to IS NULL"
            self.run(sql, _encode(found), number, os.fsencode(path))

    def leave_out(self, number: int, has_not_landed: Callable[[Entry], bool], *, keep_git: bool) -> bool:
        """Strike those entries from a change, and its git part unless `keep_git`. False if nothing is left."""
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
            self.run(sql, pack(items[:MAX_ITEMS]), len(items), has_git, number)
            self.contents.drop_unused({key for each in gone for key in (each.entry.old, each.entry.new) if key})
        return True

    def forget(self, numbers: Iterable[int], *, leaves_gap: bool = True) -> None:
        """With the contents that no other change uses."""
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
    """Gives the maker of an entry's new version."""
    deleted = [entry for entry in record.entries if entry.old and not entry.after]
    may_move_anything = any(entry.maker == PERSON for entry in deleted)
    may_move = {entry.before.digest for entry in deleted if entry.before and entry.maker == AGENT}

    def maker(entry: Entry) -> int:
        if entry.is_vouched_for or not entry.after or not entry.after.digest:
            return PERSON
        if record.gives_up or not (record.is_by_program or record.approval.tool in _MAKERS):
            return AGENT
        if may_move_anything or entry.after.digest in may_move or (entry.old and entry.maker in (PERSON, AGENT)):
            return number
        return entry.maker if entry.old else MODEL_ALONE

    return maker


def _row(number: int, position: int, entry: Entry, source: int) -> tuple[object, ...]:
    moved_to = os.fsencode(entry.moved_to) if entry.moved_to else None
    made_inode = entry.after.inode & _INODE_BITS if entry.after else None
    return (
        *(number, position, os.fsencode(entry.path), _encode(entry.before), _encode(entry.after), moved_to),
        *(int(entry.appended), entry.old or None, entry.new or None, entry.maker, made_inode, source),
    )
