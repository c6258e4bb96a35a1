"""Examining what a change would replace or delete: its hash, whose it is, and how the history can keep it."""

import errno
import hashlib
import os
import stat
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.guards.birth_time import birth_time_ns
from stockade.history.worker import attributes, digests, disk, progress
from stockade.history.worker.contents import ROW_BYTES
from stockade.history.worker.entries import AGENT, PERSON, Entry, State, is_folder, looks_the_same, state_from
from stockade.history.worker.in_use import kind_of_database
from stockade.history.worker.store import History
from stockade_policy.model import MB

# Up to here, copying is quicker than the sandbox that a rename between the history and a grant needs.
SMALL_BYTES = 4 * MB
SMALL_COUNT = 300

_HOLES = 64 * 1024  # a file with more is not read into the database, which would fill them


class Keepsake(Struct, gc=False):
    """One content that the change would displace, under one or more names."""

    key: bytes
    weight: int
    path: str
    inodes: dict[str, int] = {}  # by each of its paths; any one of them may fail to land
    is_persons: bool = True
    is_held: bool = False  # the history has it already
    data: bytes | None = None  # if it goes into the database
    must_be_copied: bool = False  # beforehand; otherwise it is renamed afterwards
    can_be_kept: bool = True
    maker: int = PERSON
    is_pack: bool = False  # of git's objects


def are_small(states: list[State]) -> bool:
    if len(states) > SMALL_COUNT or sum(state.size for state in states) > SMALL_BYTES:
        return False
    return not any(state.ctime and state.size - state.used > _HOLES for state in states)


def not_removable(entries: list[Entry]) -> dict[str, str]:
    """The folders that are to go and that only another user could empty, and why.

    They could be renamed. But then they could never be removed from the history.
    """
    found = {}
    for entry in entries:
        if entry.before and entry.before.is_foreign and is_folder(entry.before) and not is_folder(entry.after):
            with suppress(FileNotFoundError, NotADirectoryError):  # its step finds that
                if not entry.moved_to and (why := _why_not_removable(entry.path)):
                    found[entry.path] = f"{one_line(entry.path)} cannot be emptied, since {why}"
    return found


def _why_not_removable(path: str) -> str:
    with disk.Opened(path, disk.LIST) as folder:
        status = os.fstat(folder)
        if status.st_uid == os.geteuid() or not (names := os.listdir(folder)):
            return ""
        if not os.access(".", os.W_OK | os.X_OK, dir_fd=folder):
            return "it belongs to another user"
        if status.st_mode & stat.S_ISVTX and any(
            os.lstat(each, dir_fd=folder).st_uid != os.geteuid() for each in names
        ):
            return "it holds files of another user"
    return ""


class Examiner:
    """Completes each entry's `before`, `old` and `maker`."""

    def __init__(self, history: History, keeps_its_inode: Callable[[Entry], bool], budget: float) -> None:
        """Past `budget` bytes of the person's, a file is hashed only if that could spare it from being given up."""
        self._history = history
        self._keeps_its_inode = keeps_its_inode
        self._device = os.lstat(history.folder).st_dev
        self._budget = budget
        self._sizes: set[int] = set()  # of the files that were within the budget
        self._is_small = True
        self._new_sizes: set[int] = set()  # a program may have moved a file to one of those
        self._names: Counter[int] = Counter()  # how many names of each inode go
        self._examined: dict[tuple[int, int], Entry] = {}  # files with several names, by device and inode
        self.keepsakes: dict[bytes, Keepsake] = {}
        self.changed: list[str] = []  # since their entries were made

    @cached_property
    def _may_have_made(self) -> Callable[[State], bool]:
        return self._history.may_have_made()

    @cached_property
    def _held_weights(self) -> set[int]:
        return {weight for (weight,) in self._history.run("SELECT weight FROM contents WHERE data IS NULL")}

    def examine(self, entries: list[Entry]) -> None:
        going = [(entry, entry.before) for entry in entries if entry.before and not entry.moved_to]
        going = [(entry, state) for entry, state in going if state.kind in ("file", "folder")]
        files = [state for _, state in going if state.kind == "file"]
        self._is_small = are_small(files)
        self._new_sizes = {entry.after.size for entry in entries if entry.after}
        self._names.update(state.inode for state in files if state.links > 1)
        going.sort(key=lambda pair: pair[1].used)  # so that the budget ends among the largest
        for entry, state in progress.counted(going, "Reading what is replaced"):
            try:
                with disk.Opened(entry.path, disk.READ) as fd:
                    self._readable(entry, state, fd)
            except PermissionError:
                self._unreadable(entry, state)
            except OSError as error:
                if error.errno not in (*disk.NOT_THERE, errno.ENXIO):
                    raise
                self.changed.append(entry.path)

    def _readable(self, entry: Entry, state: State, fd: int) -> None:
        status = os.fstat(fd)
        now = state_from(status)
        if not looks_the_same(now, state) or now.ctime != state.ctime:
            self.changed.append(entry.path)
            return
        if first := self._examined.get((status.st_dev, status.st_ino)):
            entry.before, entry.old, entry.maker = first.before, first.old, first.maker
            self.keepsakes[entry.old].inodes[entry.path] = state.inode
            return
        if state.links > 1:
            self._examined[status.st_dev, status.st_ino] = entry
        entry.before = replace(state, attributes=attributes.read(fd))
        can_be_renamed = status.st_dev == self._device
        if state.kind == "file":
            self._file(entry, entry.before, fd, can_be_renamed)
        elif can_be_renamed and attributes.needs_its_inode(entry.before) and not is_folder(entry.after):
            entry.old = _key_of_inode(entry.path, state)
            self.keepsakes[entry.old] = Keepsake(entry.old, ROW_BYTES, entry.path, {entry.path: state.inode})

    def _file(self, entry: Entry, state: State, fd: int, can_be_renamed: bool) -> None:
        if state.used > self._budget and not self._is_worth_hashing(state):
            self._without_hash(entry, state, can_be_kept=can_be_renamed)
            return
        data = os.pread(fd, state.size, 0) if self._is_small else None
        digest = digests.of_open_file(fd, state.size) if data is None else digests.of_bytes(data)
        entry.before = state = replace(state, digest=digest)
        entry.maker = self._history.maker_of(state)
        if entry.maker > 0 and not entry.after:  # it is what has become of the person's file
            entry.maker = AGENT
        is_persons = entry.maker in (PERSON, AGENT)
        entry.old = digest
        stays = self._keeps_its_inode(entry)
        start = os.pread(fd, 20, 0) if data is None else data
        if can_be_renamed and not stays and self._is_irreplaceable(state, start):
            entry.old = _key_of_inode(entry.path, state)
            data = None
        if keepsake := self.keepsakes.get(entry.old):
            keepsake.is_persons |= is_persons
            keepsake.maker = max(keepsake.maker, entry.maker)
            keepsake.inodes[entry.path] = state.inode
            keepsake.must_be_copied |= keepsake.data is None and (stays or not can_be_renamed)
            return
        weight = ROW_BYTES + (state.used if data is None else len(data))
        is_held = self._history.contents.holds(entry.old)
        must_be_copied = data is None and (stays or not can_be_renamed)
        self.keepsakes[entry.old] = Keepsake(
            entry.old, weight, entry.path, {entry.path: state.inode}, is_persons, is_held, data, must_be_copied
        )
        self.keepsakes[entry.old].maker = entry.maker
        if is_persons:
            self._budget -= weight
            if self._budget >= 0:
                self._sizes.add(state.size)

    def _is_worth_hashing(self, state: State) -> bool:
        is_twin = state.size in self._new_sizes or (state.size in self._sizes and self._budget >= 0)
        return self._is_small or is_twin or state.used + ROW_BYTES in self._held_weights or self._may_have_made(state)

    def _is_irreplaceable(self, state: State, start: bytes) -> bool:
        """Whether the very inode must be kept, and stand for no other file with that content."""
        if attributes.needs_its_inode(state):
            return True
        if not self._is_small and state.links > max(1, self._names[state.inode]):
            return True  # it can still be changed under another name
        # A job can have a database open through its layer, which goes wrong if the original is deleted.
        return kind_of_database(start) == "journal"

    def _unreadable(self, entry: Entry, state: State) -> None:
        if state.kind == "file":
            with disk.parent_of(entry.path) as folder:
                self._without_hash(entry, state, can_be_kept=os.fstat(folder).st_dev == self._device)

    def _without_hash(self, entry: Entry, state: State, *, can_be_kept: bool) -> None:
        entry.old = _key_of_inode(entry.path, state)
        weight = ROW_BYTES + state.used
        keepsake = self.keepsakes.setdefault(
            entry.old, Keepsake(entry.old, weight, entry.path, can_be_kept=can_be_kept)
        )
        keepsake.inodes[entry.path] = state.inode


def _key_of_inode(path: str, state: State) -> bytes:
    with disk.parent_of(path) as folder:
        born = birth_time_ns(disk.name_of(path), folder)
    content = state.digest or (state.size, state.mtime)
    return hashlib.sha256(ascii(("inode", state.inode, born, content)).encode()).digest()
