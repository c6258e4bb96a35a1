"""Examining the new entries of a change where they wait, and getting them onto the disk before they land."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from stockade.history.worker import attributes, digests, disk, progress
from stockade.history.worker.contents import ROW_BYTES, New
from stockade.history.worker.displaced import SMALL_BYTES, SMALL_COUNT
from stockade.history.worker.entries import Entry, State, state_from
from stockade.worker.syscalls import sync_file_system
from stockade_policy.model import MB

MAX_MERGED = MB  # of a file whose new content is kept too
MAX_SYNCED_SINGLY = 64

_syncing = ThreadPoolExecutor(1)


def with_attributes(path: str) -> State | None:
    """A path's state. One that cannot be read has no attributes."""
    state = disk.state_of(path)
    if state and state.kind in ("file", "folder"):
        with suppress(PermissionError), disk.Opened(path, disk.READ) as fd:
            return replace(state, attributes=attributes.read(fd))
    return state


class Arrivals:
    def __init__(self, entries: list[Entry], slot_of: Callable[[str], str], *, hashes: bool) -> None:
        self._hashes = hashes
        self._room = SMALL_BYTES
        self.states: dict[str, State | None] = {}  # by path; None if nothing waits for it
        self.contents: dict[bytes, New] = {}  # as much as a small change has, for merges and diffs
        # Files that were there before come first: those the person may edit too.
        for entry in progress.counted(sorted(entries, key=lambda entry: entry.before is None), "Checking what is new"):
            if entry.after:
                self.states[entry.path] = self._examine(entry, entry.after, slot_of(entry.path))

    def _examine(self, entry: Entry, planned: State, slot: str) -> State | None:
        if planned.kind != "file":
            return with_attributes(slot)
        try:
            with disk.Opened(slot, disk.READ) as fd:
                state = state_from(os.fstat(fd))
                digest = planned.digest or (self._digest(entry, state, fd) if self._hashes else b"")
                return replace(state, digest=digest, attributes=attributes.read(fd))
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno not in disk.NOT_THERE:
                raise
        return disk.state_of(slot)

    def _digest(self, entry: Entry, state: State, fd: int) -> bytes:
        if state.size > min(MAX_MERGED, self._room) or (len(self.contents) >= SMALL_COUNT and not entry.before):
            return digests.of_open_file(fd, state.size)
        data = os.pread(fd, state.size, 0)
        digest = digests.of_bytes(data)
        self.contents[digest] = New(digest, ROW_BYTES + len(data), data)
        self._room -= len(data)
        return digest


def start_sync(files: Collection[str], holders: Collection[str]) -> Future[None]:
    """The history can write its record meanwhile, so that a change waits for the disk only once."""
    return _syncing.submit(_sync, files, holders)


def _sync(files: Collection[str], holders: Collection[str]) -> None:
    if len(files) <= MAX_SYNCED_SINGLY:
        for path in files:
            with suppress(PermissionError):
                disk.sync(path)
    else:
        for folder in {os.lstat(each).st_dev: each for each in map(os.path.dirname, holders)}.values():
            with disk.Opened(folder, disk.LIST) as fd:
                sync_file_system(fd)
