"""Examining the new entries of a change while they wait in a holder, and syncing them before they land."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from stockade.history.worker import attributes, digests, disk, progress
from stockade.history.worker.contents import ROW_BYTES, NewContent
from stockade.history.worker.displaced import SMALL_BYTES, SMALL_COUNT
from stockade.history.worker.entries import Entry, State, state_from
from stockade.worker.syscalls import sync_file_system
from stockade_policy.model import MB

MAX_MERGE_BYTES = MB  # the largest file whose new content is kept too, for merges and diffs
MAX_SYNCED_SINGLY = 64  # with more files, the whole file system is synced instead

_sync_thread = ThreadPoolExecutor(1)


def state_with_attributes(path: str) -> State | None:
    """Return a path's state with its extended attributes, or without them if the path may not be read."""
    state = disk.state_of(path)
    if state and state.kind in ("file", "folder"):
        with suppress(PermissionError), disk.Opened(path, disk.READ) as fd:
            return replace(state, attributes=attributes.read(fd))
    return state


class Arrivals:
    def __init__(self, entries: list[Entry], slot_of: Callable[[str], str], *, hashes: bool) -> None:
        self._hashes = hashes
        self._bytes_left = SMALL_BYTES
        self.states: dict[str, State | None] = {}  # by path; None if nothing waits in the path's slot
        # New contents to keep for merges and diffs, up to the limits of a small change.
        self.contents: dict[bytes, NewContent] = {}
        # Files that existed before get the room first, since the person may edit those too.
        in_turn = sorted(entries, key=lambda entry: entry.before is None)
        with disk.Parents() as parents:
            for entry in progress.counted(in_turn, "Checking what is new"):
                if entry.after:
                    self.states[entry.path] = self._examine(entry, entry.after, slot_of(entry.path), parents)

    def _examine(self, entry: Entry, planned: State, slot: str, parents: disk.Parents) -> State | None:
        if planned.kind != "file":
            return state_with_attributes(slot)
        try:
            fd = parents.open(slot)
            try:
                state = state_from(os.fstat(fd))
                digest = planned.digest or (self._digest(entry, state, fd) if self._hashes else b"")
                return replace(state, digest=digest, attributes=attributes.read(fd))
            finally:
                os.close(fd)
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno not in disk.NOT_THERE:
                raise
        return disk.state_of(slot)

    def _digest(self, entry: Entry, state: State, fd: int) -> bytes:
        if state.size > min(MAX_MERGE_BYTES, self._bytes_left) or (
            len(self.contents) >= SMALL_COUNT and not entry.before
        ):
            return digests.of_open_file(fd, state.size)
        data = os.pread(fd, state.size, 0)
        digest = digests.of_bytes(data)
        self.contents[digest] = NewContent(digest, ROW_BYTES + len(data), data)
        self._bytes_left -= len(data)
        return digest


def start_sync(files: Collection[str], holders: Collection[str]) -> Future[None]:
    """Sync the files in a thread. The history writes its record meanwhile, so a change waits for the disk only once."""
    return _sync_thread.submit(_sync, files, holders)


def _sync(files: Collection[str], holders: Collection[str]) -> None:
    if len(files) <= MAX_SYNCED_SINGLY:
        for path in files:
            with suppress(PermissionError):
                disk.sync(path)
    else:
        folder_by_device = {os.lstat(folder).st_dev: folder for folder in map(os.path.dirname, holders)}
        for folder in folder_by_device.values():
            with disk.Opened(folder, disk.LIST) as fd:
                sync_file_system(fd)
