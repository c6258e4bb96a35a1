"""The folders of the grants, with the entries that a rule may be about. A folder is listed again when it changes."""

import os
import stat
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stockade.guards.facts import holds_revealed
from stockade.guards.git_directories import MARKERS, is_git_directory
from stockade.guards.stamp import SETTLED_NS
from stockade.guards.worker import inotify
from stockade.guards.worker.contents import Contents
from stockade.guards.worker.watches import Event, Watches
from stockade_policy.backups import COPIES, original_names
from stockade_policy.files import Files
from stockade_policy.paths import join, outermost, within_any
from stockade_policy.patterns import Patterns, composed, literal

# No program is shown a folder beyond these bounds: its path would no longer fit into a layer.
MAX_DEPTH = 100
MAX_FOLDER_BYTES = 3400

_MARKERS = {name.lower() for name in MARKERS}


class Entry(NamedTuple):
    path: str
    is_dir: bool
    is_link: bool


class Notable(NamedTuple):
    """What the survey needs to know of one folder."""

    suspects: frozenset[Entry] = frozenset()  # entries whose name, or whose original's name, a pattern could match
    links: frozenset[str] = frozenset()
    # The other backups, by the folded names of their originals. They are many, and matter only if a fact names one.
    backups: Mapping[str, set[Entry]] = {}
    is_git_directory: bool = False  # under another name than `.git`
    is_closed: bool = False  # whether programs are kept out of it
    is_unreadable: bool = False  # it is this user's own but cannot be listed, so the model may have closed it


_NOTHING_NOTABLE = Notable()


def _folded(name: str) -> str:
    return composed(name).lower()


@dataclass(slots=True)
class _Folder:
    inode: int
    depth: int
    subfolders: set[str] = field(default_factory=set)  # the paths of the folders in it that are entered


class Tree:
    def __init__(
        self,
        files: Files,
        roots: Iterable[str],
        watches: Watches | None = None,
        levels: int = 0,
        contents: Contents | None = None,
    ) -> None:
        """Walk the roots. Folders that `files` hides are not entered, nor those deeper than `levels` if that is given.

        If `contents` is given, the tree keeps it current.
        """
        self._contents = contents
        self._files = files
        self._all_patterns = Patterns((*files.every_pattern.patterns, literal("/HEAD", "")))
        self._patterns_without_backups = Patterns(
            tuple(pattern for pattern in self._all_patterns.patterns if pattern != COPIES)
        )
        self._watches = watches or Watches()
        self._levels = levels
        self._folders: dict[str, _Folder] = {}
        # Each with its change time when listed, or None if that was too recent to trust.
        self._unwatched: dict[str, int | None] = {}
        self.roots = outermost(roots)
        self.notable: dict[str, Notable] = {}
        self.version = 0  # of `notable`
        self._walk(self.roots)

    def __contains__(self, folder: object) -> bool:
        return folder in self._folders

    @property
    def is_all_watched(self) -> bool:
        return not self._unwatched

    @property
    def folders(self) -> Collection[str]:
        return self._folders.keys()

    def backups_of(self, paths: Iterable[str]) -> set[Entry]:
        """Return the backups, other than suspects, whose names could belong to one of these paths."""
        names = {_folded(os.path.basename(path)) for path in paths}
        by_folder = (notable.backups for notable in self.notable.values() if notable.backups)
        return {entry for backups in by_folder for name in backups.keys() & names for entry in backups[name]}

    def list_again(self, tops: Collection[str]) -> None:
        self._walk([folder for folder in self._folders if within_any(folder, tops)])

    def update(self, events: Collection[Event] = ()) -> None:
        outdated: set[str] = set()
        for folder, name, mask, _ in events:
            if mask & inotify.OVERFLOW:
                for root in self.roots:
                    self._forget(root)
            elif folder not in self._folders:
                continue
            elif not name:
                if mask & inotify.FOLDER_GONE:
                    self._forget(folder)
                    outdated.add(os.path.dirname(folder))
                else:  # its mode may have changed
                    outdated.add(folder)
            elif mask & (inotify.ARRIVED | inotify.LEFT):
                if mask & inotify.IS_FOLDER:
                    self._forget(join(folder, name))
                if folder not in outdated and self._changes_listing(folder, name, mask):
                    outdated.add(folder)
            elif mask & inotify.IS_FOLDER and self.notable.get(join(folder, name), _NOTHING_NOTABLE).is_closed:
                outdated.add(join(folder, name))
        outdated.update(folder for folder, changed in self._unwatched.items() if self._has_changed(folder, changed))
        missing_roots = [root for root in self.roots if root not in self._folders]
        self._walk([*missing_roots, *sorted(folder for folder in outdated if folder in self._folders)])
        if self._contents:
            for folder, name in {(event.folder, event.name) for event in events if event.name}:
                self._contents.changed(folder, name)
            for folder in self._unwatched:
                self._contents.poll(folder)

    def _changes_listing(self, folder: str, name: str, mask: int) -> bool:
        """Whether the event requires the folder to be listed again.

        Not for an ordinary file, or one that has come and gone.
        """
        path = join(folder, name)
        known = self.notable.get(folder, _NOTHING_NOTABLE)
        plain_file = Entry(path, is_dir=False, is_link=False)
        if mask & inotify.IS_FOLDER or name.lower() in _MARKERS or holds_revealed(self._files, folder):
            return True
        if path in known.links or plain_file in known.suspects:
            return True
        if any(plain_file in known.backups.get(_folded(each), ()) for each in original_names(name)):
            return True
        return os.path.lexists(path) if self._all_patterns.may_match(name) else os.path.islink(path)

    def _has_changed(self, folder: str, changed: int | None) -> bool:
        try:
            status = os.lstat(folder)
        except OSError:
            return True
        return status.st_ctime_ns != changed or status.st_ino != self._folders[folder].inode

    def _forget(self, top: str) -> None:
        waiting = [top]
        for path in waiting:
            if folder := self._folders.pop(path, None):
                waiting += folder.subfolders
                self._unwatched.pop(path, None)
                self._watches.remove(path)
                self._set_notable(path, _NOTHING_NOTABLE)
                if self._contents:
                    self._contents.forget(path)

    def _set_notable(self, folder: str, notable: Notable) -> None:
        if notable != self.notable.get(folder, _NOTHING_NOTABLE):
            self.version += 1
            self.notable[folder] = notable
            if notable == _NOTHING_NOTABLE:
                del self.notable[folder]

    def _walk(self, folders: Iterable[str]) -> None:
        """List these, and the folders below them that are new. Breadth first, so that the top gets the watches."""
        waiting = deque(folders)
        while waiting:
            path = waiting.popleft()
            parent = self._folders.get(path.rpartition("/")[0] or "/")
            if path in self.roots:
                waiting += self._visit(path, 1)
            elif parent and path in parent.subfolders:
                waiting += self._visit(path, parent.depth + 1)

    def _visit(self, path: str, depth: int) -> list[str]:
        """Watch and list one folder. Return its subfolders that are not in the tree yet."""
        try:
            status = os.lstat(path)
        except OSError:  # it has gone, or its path is longer than any that can be opened
            self._forget(path)
            return []
        if not stat.S_ISDIR(status.st_mode) or (path in self._folders and self._folders[path].inode != status.st_ino):
            self._forget(path)
        if not stat.S_ISDIR(status.st_mode):
            return []
        folder = self._folders.setdefault(path, _Folder(status.st_ino, depth))
        if self._watches.add(path, status.st_dev):  # before the listing, so that no change falls between the two
            self._unwatched.pop(path, None)
        else:
            is_settled = time.time_ns() - status.st_ctime_ns > SETTLED_NS
            self._unwatched[path] = status.st_ctime_ns if is_settled else None
        notable, subfolders = self._list(path, status, depth)
        self._set_notable(path, notable)
        for gone in folder.subfolders - subfolders:
            self._forget(gone)
        folder.subfolders = subfolders
        return [each for each in subfolders if each not in self._folders]

    def _list(self, path: str, status: os.stat_result, depth: int) -> tuple[Notable, set[str]]:
        """Return what is notable in a folder, and the subfolders to enter."""
        read_and_enter = stat.S_IRUSR | stat.S_IXUSR
        owner_lacks_access = status.st_mode & read_and_enter != read_and_enter
        try:
            with os.scandir(path) as listing:
                entries = list(listing)
            if entries and not os.access(path, os.X_OK, effective_ids=True):
                raise PermissionError
        except (FileNotFoundError, NotADirectoryError):
            return _NOTHING_NOTABLE, set()
        except PermissionError:
            if path not in self.roots and os.path.dirname(path) not in self._unwatched:
                self._unwatched.pop(path, None)  # the parent's watch reports it if this folder's mode changes
            return Notable(is_closed=True, is_unreadable=owner_lacks_access and status.st_uid == os.getuid()), set()
        except OSError:
            return Notable(is_closed=True), set()
        is_closed = owner_lacks_access or depth > MAX_DEPTH or len(os.fsencode(path)) > MAX_FOLDER_BYTES
        non_files = [entry for entry in entries if not entry.is_file(follow_symlinks=False)]
        subfolders = {entry.path for entry in non_files if entry.is_dir(follow_symlinks=False)}
        links = frozenset(entry.path for entry in non_files if entry.path not in subfolders and entry.is_symlink())
        names = [entry.name for entry in entries]
        wants_all = holds_revealed(self._files, path)
        wanted = names if wants_all else self._all_patterns.suspects(names)
        if wanted and is_git_directory(path):
            if self._contents:
                self._contents.forget(path)
            return Notable(is_git_directory=True, is_closed=is_closed), set()
        if self._contents:
            self._contents.listed(path, entries)
        suspects = set()
        backups: dict[str, set[Entry]] = {}
        for name in wanted:
            entry_path = join(path, name)
            entry = Entry(entry_path, is_dir=entry_path in subfolders, is_link=entry_path in links)
            if wants_all or any(map(self._patterns_without_backups.may_match, (name, *original_names(name)))):
                suspects.add(entry)
            else:
                for original in original_names(name):
                    backups.setdefault(_folded(original), set()).add(entry)
        subfolders -= {entry.path for entry in suspects if entry.is_dir and self._is_skipped(entry.path)}
        notable = Notable(frozenset(suspects), links, backups, is_closed=is_closed)
        return notable, set() if depth == self._levels else subfolders

    def _is_skipped(self, folder: str) -> bool:
        if folder.endswith("/.git"):
            return True
        return bool(self._files.denial_for(folder, "read", is_dir=True)) and not holds_revealed(self._files, folder)
