"""Walking the grants for names that a rule may be about. A folder is listed again only when it has changed."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from stockade.guards.git_directories import is_git_directory
from stockade_policy.files import Files
from stockade_policy.paths import join, outermost, within
from stockade_policy.patterns import Patterns, literal

MAX_DEPTH = 100
SETTLED_NS = 2 * 10**9  # a file system's clock may be this coarse, so a newer change could hide behind the same time


class Entry(NamedTuple):
    path: str
    is_dir: bool
    is_link: bool


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    folders: tuple[str, ...]  # paths
    suspects: tuple[Entry, ...]
    is_git_directory: bool


@dataclass
class Walked:
    suspects: list[Entry] = field(default_factory=list)
    git_directories: list[str] = field(default_factory=list)  # under other names than `.git`
    closed: set[str] = field(default_factory=set)


class Folders:
    def __init__(self, files: Files) -> None:
        self._every = Patterns((*files.every_pattern.patterns, literal("/HEAD", "")))
        self._listings: dict[str, _Listing] = {}

    def walk(
        self, files: Files, roots: Iterable[str], levels: int | None = None, enough: Callable[[int], bool] | None = None
    ) -> Walked:
        """Breadth first, and not into what `files` hides. `enough` is given the number of folders so far."""
        walked = Walked()
        seen: dict[str, _Listing] = {}
        waiting = deque((root, 1) for root in outermost(roots))
        walked.suspects += [Entry(root, True, False) for root, _ in waiting]
        while waiting and not (enough and enough(len(seen))):
            path, depth = waiting.popleft()
            try:
                if depth > MAX_DEPTH:
                    raise PermissionError
                listing = seen[path] = self._listing(path)
                if files.revealed.patterns and holds_revealed(files, path):
                    listing = self._list(path, None, everything=True)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                walked.closed.add(path)
                continue
            if listing.is_git_directory:
                walked.git_directories.append(path)
                continue
            folders: Iterable[str] = listing.folders
            if listing.suspects:
                walked.suspects += listing.suspects
                left_out = {entry.path for entry in listing.suspects if entry.is_dir and _opaque(files, entry.path)}
                folders = [folder for folder in folders if folder not in left_out]
            if depth != levels:
                waiting += [(folder, depth + 1) for folder in folders]
        if levels is None:
            self._listings = seen
        return walked

    def _listing(self, path: str) -> _Listing:
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError
        stamp = status.st_ino, status.st_ctime_ns
        known = self._listings.get(path)
        if known and known.stamp == stamp:
            return known
        settled = time.time_ns() - status.st_ctime_ns > SETTLED_NS
        return self._list(path, stamp if settled else None)

    def _list(self, path: str, stamp: tuple[int, int] | None, *, everything: bool = False) -> _Listing:
        with os.scandir(path) as listing:
            entries = list(listing)
        if entries and not os.access(path, os.X_OK):
            raise PermissionError
        folders = tuple([entry.path for entry in entries if entry.is_dir(follow_symlinks=False)])
        names = [entry.name for entry in entries]
        wanted = set(names if everything else self._every.suspects(names))
        if not wanted:
            return _Listing(stamp, folders, (), False)
        suspects = tuple(
            Entry(join(path, entry.name), entry.is_dir(follow_symlinks=False), entry.is_symlink())
            for entry in entries
            if entry.name in wanted
        )
        return _Listing(stamp, folders, suspects, is_git_directory(path))


def _opaque(files: Files, folder: str) -> bool:
    if folder.endswith("/.git"):
        return True
    return bool(files.denial_for(folder, "read", True)) and not holds_revealed(files, folder)


def holds_revealed(files: Files, folder: str) -> bool:
    """Such a hidden folder stays open to the program, and each other thing in it is covered."""
    revealed = (base.rstrip("/") + pattern.text for pattern in files.revealed.patterns for base in pattern.bases)
    return any(within(path, folder) for path in revealed) and bool(files.denial_for(folder, "read", True))
