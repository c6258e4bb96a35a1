"""Examining what a change would replace or delete: its hash, whose it is, and how the history can keep it."""

import errno
import hashlib
import os
import stat
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.guards.birth_time import birth_time_ns
from stockade.history.worker import attributes, digests, disk, progress
from stockade.history.worker.contents import ROW_BYTES
from stockade.history.worker.entries import (
    AGENT,
    PERSON,
    Entry,
    State,
    is_derived,
    is_folder,
    looks_the_same,
    state_from,
)
from stockade.history.worker.in_use import DATABASE_HEADER_BYTES, kind_of_database
from stockade.history.worker.store import History
from stockade_policy.model import MB

# Up to here, copying is quicker than the sandbox that a rename between the history and a grant needs.
SMALL_BYTES = 4 * MB
SMALL_COUNT = 300

_MAX_HASHING_THREADS = 4
_MAX_HOLE_BYTES = 64 * 1024  # a file with more bytes of holes is not read into the database, which would fill them


class OldContent(Struct, gc=False):
    """One content that the change would replace or delete, under one or more names."""

    key: bytes
    weight: int
    path: str
    inodes: dict[str, int] = {}  # by path; all are listed, since any one of them may fail to land
    is_persons: bool = True
    is_held: bool = False  # the history has this content already
    data: bytes | None = None  # the bytes, if the content goes into the database
    must_be_copied: bool = False  # before the landing; otherwise the file is renamed into the history afterwards
    can_be_kept: bool = True
    maker: int = PERSON
    is_pack: bool = False  # the content is a pack of git's objects


def are_small(states: list[State]) -> bool:
    """Return whether these files are few and small enough to be copied rather than renamed."""
    if len(states) > SMALL_COUNT or sum(state.size for state in states) > SMALL_BYTES:
        return False
    return not any(state.ctime and state.size - state.used > _MAX_HOLE_BYTES for state in states)


def unremovable_folders(entries: list[Entry]) -> dict[str, str]:
    """Return the folders that the change removes but that only another user could empty, each with the reason.

    They could be renamed into the history, but could then never be removed from it.
    """
    found = {}
    for entry in entries:
        if entry.before and entry.before.is_foreign and is_folder(entry.before) and not is_folder(entry.after):
            with suppress(FileNotFoundError, NotADirectoryError):  # the landing's step reports a folder that has gone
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
    """Reads what a change displaces, and fills in each entry's `before`, `old` and `maker`."""

    def __init__(self, history: History, keeps_its_inode: Callable[[Entry], bool], budget: float) -> None:
        """After `budget` bytes of the person's files, a file is hashed only if its hash could save it from being given
        up.
        """
        self._history = history
        self._keeps_its_inode = keeps_its_inode
        self._device = os.lstat(history.folder).st_dev
        self._budget = budget
        self._kept_sizes: set[int] = set()  # the sizes of the files that were within the budget
        self._is_small = True
        self._new_sizes: set[int] = set()  # the sizes of the new files, to which a program may have moved an old one
        self._displaced_names: Counter[int] = Counter()  # how many names of each inode the change displaces
        self._examined: dict[tuple[int, int], Entry] = {}  # files with several names, by device and inode
        self._hashes: dict[str, Future[bytes]] = {}  # by path
        self.old_contents: dict[bytes, OldContent] = {}
        self.changed: list[str] = []  # paths that someone else has changed since their entries were made

    @cached_property
    def _may_have_made(self) -> Callable[[State], bool]:
        return self._history.may_have_made()

    @cached_property
    def _held_weights(self) -> set[int]:
        return {weight for (weight,) in self._history.run("SELECT weight FROM contents WHERE data IS NULL")}

    def examine(self, entries: list[Entry]) -> None:
        displaced = [(entry, entry.before) for entry in entries if entry.before and not entry.moved_to]
        displaced = [(entry, state) for entry, state in displaced if state.kind in ("file", "folder")]
        files = [state for _, state in displaced if state.kind == "file"]
        if not displaced:
            return
        self._is_small = are_small(files)
        self._new_sizes = {entry.after.size for entry in entries if entry.after}
        self._displaced_names.update(state.inode for state in files if state.links > 1)
        displaced.sort(key=lambda pair: pair[1].used)  # so that the budget ends among the largest
        with disk.Parents() as parents, ExitStack() as stack:
            if not self._is_small:
                stack.enter_context(self._history.database.reading())
                threads = ThreadPoolExecutor(min(_MAX_HASHING_THREADS, len(os.sched_getaffinity(0))))
                stack.callback(threads.shutdown, cancel_futures=True)
                self._hash_ahead(displaced, threads)
            for entry, state in progress.counted(displaced, "Reading what is replaced"):
                self._examine(entry, state, parents)

    def _hash_ahead(self, displaced: list[tuple[Entry, State]], threads: ThreadPoolExecutor) -> None:
        """Start hashing the large files that are within the budget, several at a time."""
        total = 0
        for entry, state in displaced:
            total += state.used
            if state.used > MB and state.links == 1 and total <= self._budget:
                self._hashes[entry.path] = threads.submit(_digest_if_unchanged, entry.path, state)

    def _examine(self, entry: Entry, state: State, parents: disk.Parents) -> None:
        try:
            fd = parents.open(entry.path)
            try:
                self._examine_readable(entry, state, fd)
            finally:
                os.close(fd)
        except PermissionError:
            self._examine_unreadable(entry, state)
        except OSError as error:
            if error.errno not in (*disk.NOT_THERE, errno.ENXIO):
                raise
            self.changed.append(entry.path)

    def _examine_readable(self, entry: Entry, state: State, fd: int) -> None:
        status = os.fstat(fd)
        if _has_changed(status, state):
            self.changed.append(entry.path)
            return
        if first := self._examined.get((status.st_dev, status.st_ino)):
            entry.before, entry.old, entry.maker = first.before, first.old, first.maker
            self.old_contents[entry.old].inodes[entry.path] = state.inode
            return
        if state.links > 1:
            self._examined[status.st_dev, status.st_ino] = entry
        entry.before = replace(state, attributes=attributes.read(fd))
        can_be_renamed = status.st_dev == self._device
        if state.kind == "file":
            self._examine_file(entry, entry.before, fd, can_be_renamed)
        elif can_be_renamed and attributes.needs_its_inode(entry.before) and not is_folder(entry.after):
            entry.old = _key_of_inode(entry.path, state)
            self.old_contents[entry.old] = OldContent(entry.old, ROW_BYTES, entry.path, {entry.path: state.inode})

    def _examine_file(self, entry: Entry, state: State, fd: int, can_be_renamed: bool) -> None:
        if state.used > self._budget and not self._is_worth_hashing(state):
            self._keep_without_hash(entry, state, can_be_kept=can_be_renamed)
            return
        data = os.pread(fd, state.size, 0) if self._is_small else None
        digest = self._digest(entry.path, state, fd) if data is None else digests.of_bytes(data)
        entry.before = state = replace(state, digest=digest)
        entry.maker = self._history.maker_of(state)
        if (
            is_derived(entry.maker) and not entry.after
        ):  # the version being deleted is what has become of the person's file
            entry.maker = AGENT
        is_persons = entry.maker in (PERSON, AGENT)
        entry.old = digest
        keeps_inode = self._keeps_its_inode(entry)
        header = os.pread(fd, DATABASE_HEADER_BYTES, 0) if data is None else data
        if can_be_renamed and not keeps_inode and self._is_irreplaceable(state, header):
            entry.old = _key_of_inode(entry.path, state)
            data = None
        if content := self.old_contents.get(entry.old):
            content.is_persons |= is_persons
            content.maker = max(content.maker, entry.maker)
            content.inodes[entry.path] = state.inode
            content.must_be_copied |= content.data is None and (keeps_inode or not can_be_renamed)
            return
        weight = ROW_BYTES + (state.used if data is None else len(data))
        is_held = self._history.contents.holds(entry.old)
        must_be_copied = data is None and (keeps_inode or not can_be_renamed)
        self.old_contents[entry.old] = OldContent(
            key=entry.old,
            weight=weight,
            path=entry.path,
            inodes={entry.path: state.inode},
            is_persons=is_persons,
            is_held=is_held,
            data=data,
            must_be_copied=must_be_copied,
            maker=entry.maker,
        )
        if is_persons:
            self._budget -= weight
            if self._budget >= 0:
                self._kept_sizes.add(state.size)

    def _digest(self, path: str, state: State, fd: int) -> bytes:
        ahead = self._hashes.get(path)
        return (ahead and ahead.result()) or digests.of_open_file(fd, state.size)

    def _is_worth_hashing(self, state: State) -> bool:
        may_be_duplicate = state.size in self._new_sizes or (state.size in self._kept_sizes and self._budget >= 0)
        return (
            self._is_small
            or may_be_duplicate
            or state.used + ROW_BYTES in self._held_weights
            or self._may_have_made(state)
        )

    def _is_irreplaceable(self, state: State, header: bytes) -> bool:
        """Return whether the original inode must be kept, and must not stand for other files with the same content."""
        if attributes.needs_its_inode(state):
            return True
        if not self._is_small and state.links > max(1, self._displaced_names[state.inode]):
            return True  # the file can still be changed under another name
        # A job can have a database open through its layer, which goes wrong if the original is deleted.
        return kind_of_database(header) == "journal"

    def _examine_unreadable(self, entry: Entry, state: State) -> None:
        if state.kind == "file":
            with disk.parent_of(entry.path) as folder:
                self._keep_without_hash(entry, state, can_be_kept=os.fstat(folder).st_dev == self._device)

    def _keep_without_hash(self, entry: Entry, state: State, *, can_be_kept: bool) -> None:
        entry.old = _key_of_inode(entry.path, state)
        weight = ROW_BYTES + state.used
        content = self.old_contents.setdefault(
            entry.old, OldContent(entry.old, weight, entry.path, can_be_kept=can_be_kept)
        )
        content.inodes[entry.path] = state.inode


def _has_changed(status: os.stat_result, state: State) -> bool:
    now = state_from(status)
    return not looks_the_same(now, state) or now.ctime != state.ctime


def _digest_if_unchanged(path: str, state: State) -> bytes:
    with suppress(OSError), disk.Opened(path, disk.READ) as fd:
        if not _has_changed(os.fstat(fd), state):
            return digests.of_open_file(fd, state.size)
    return b""


def _key_of_inode(path: str, state: State) -> bytes:
    with disk.parent_of(path) as folder:
        born = birth_time_ns(disk.name_of(path), folder)
    content = state.digest or (state.size, state.mtime)
    return hashlib.sha256(ascii(("inode", state.inode, born, content)).encode()).digest()
