"""Finding the folders that hold only tracked files, so that `git status` need not list them again for each call.

Git is told to ignore these folders. That hides nothing, since an ignore rule never applies to a tracked file.
"""

import os
import re
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from stockade.git.job import Layout
from stockade.git.worker.runner import GitRunner
from stockade.guards import git_config
from stockade.guards.stamp import SETTLED_NS, Stamp, stamp
from stockade.guards.worker.watches import LOCAL_FILE_SYSTEMS
from stockade.worker.syscalls import file_system_type
from stockade_policy.paths import join

# About 1,000 and 200,000 files. With fewer there is no time to gain, and the names of more take too much memory.
MIN_INDEX_BYTES = 80_000
MAX_INDEX_BYTES = 20_000_000
MAX_PATTERNS = 256  # git compares each folder that it enters with each pattern

_WITHOUT_CHANGE_TIME = ("FAT", "exFAT")
_SPECIAL_IN_PATTERN = re.compile(rb"[\\*?\[]")


def _parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def _with_parents(folders: Collection[bytes]) -> set[bytes]:
    """Return the folders and all above them, but not the top."""
    found: set[bytes] = set()
    for folder in folders:
        while folder and folder not in found:
            found.add(folder)
            folder = _parent(folder)
    return found


class TrackedFolders:
    """What is known of one work tree. Its paths are relative to the top."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._index: Stamp = None  # None if it was too recent to trust
        self._names = b""  # as git lists the index
        self._files: set[bytes] = set()
        self._folders: set[bytes] = set()
        # For each folder that has been listed: its inode and change time, and whether all of its entries were tracked.
        self._listed: dict[bytes, tuple[tuple[int, int], bool]] = {}

    def follow_index(self, repo: GitRunner, index: tuple[int, int, int]) -> None:
        if index == self._index:
            return
        is_settled = time.time_ns() - index[2] > SETTLED_NS
        if (names := repo.run("ls-files", "-z")) != self._names:
            files = set(names.split(b"\0")[:-1])
            for folder in _with_parents(set(map(_parent, files ^ self._files))):
                self._listed.pop(folder, None)
            self._names, self._files = names, files
            self._folders = _with_parents(set(map(_parent, files)))
        self._index = index if is_settled else None

    def patterns(self) -> bytes:
        """Return ignore patterns for the outermost folders in and below which every entry is tracked now."""
        top = os.open(self._top, os.O_PATH | os.O_DIRECTORY)
        try:
            device, settled_before = os.fstat(top).st_dev, time.time_ns() - SETTLED_NS
            others = [each for each in self._folders if not self._is_all_tracked(each, top, device, settled_before)]
        finally:
            os.close(top)
        skipped = self._folders - _with_parents(others)
        outermost = sorted((each for each in skipped if _parent(each) not in skipped and b"\n" not in each), key=len)
        return b"".join(b"/%b/\n" % _SPECIAL_IN_PATTERN.sub(rb"\\\g<0>", each) for each in outermost[:MAX_PATTERNS])

    def _is_all_tracked(self, folder: bytes, top: int, device: int, settled_before: int) -> bool:
        """Whether each entry of the folder is tracked. No entry comes or goes without moving its change time."""
        try:
            status = os.lstat(folder, dir_fd=top)
        except OSError:
            return False
        if status.st_ctime_ns > settled_before or status.st_dev != device or not stat.S_ISDIR(status.st_mode):
            return False
        state = status.st_ino, status.st_ctime_ns
        known = self._listed.get(folder)
        if not known or known[0] != state:
            known = self._listed[folder] = state, self._lists_only_tracked(folder)
        return known[1]

    def _lists_only_tracked(self, folder: bytes) -> bool:
        with suppress(OSError), os.scandir(os.fsencode(self._top) + b"/" + folder) as entries:
            return all(
                folder + b"/" + entry.name in (self._folders if entry.is_dir(follow_symlinks=False) else self._files)
                for entry in entries
            )
        return False


@lru_cache(maxsize=2)
def _known_of(layout: Layout) -> TrackedFolders:
    return TrackedFolders(layout.top)


def tracked_folders(repo: GitRunner) -> TrackedFolders | None:
    """Return the work tree's, as the index is now. None if git should list every folder itself."""
    index = stamp(join(repo.layout.git_dir, "index"))
    if not index or not MIN_INDEX_BYTES <= index[1] <= MAX_INDEX_BYTES:
        return None
    if any(git_config.boolean(repo.config.settings, key) for key in ("core.sparsecheckout", "core.ignorecase")):
        return None
    if not git_config.boolean(repo.config.settings, "status.showuntrackedfiles", default=True):
        return None
    file_system = LOCAL_FILE_SYSTEMS.get(file_system_type(repo.top) or 0)
    if not file_system or file_system in _WITHOUT_CHANGE_TIME:
        return None
    known = _known_of(repo.layout)
    known.follow_index(repo, index)
    return known
