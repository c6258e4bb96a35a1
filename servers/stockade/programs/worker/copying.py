"""A copy that stands in for an overlay. The program works in the copy, and its changes then move to an ordinary layer.

The copy is kept for the next program, so only what has changed on either side is copied again. A program cannot set a
file's change time, so nothing that it leaves in the copy goes unnoticed.
"""

import errno
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stockade.calls.text import size
from stockade.calls.tool import Failure
from stockade.history.steps import Copy
from stockade.history.worker import attributes, disk, layer
from stockade.history.worker.entries import State, state_from
from stockade.programs.worker import manifest
from stockade.programs.worker.fingerprints import SETTLED_NS, SyncedVersion, digest_of, fingerprint_of, is_folder
from stockade.worker.syscalls import file_system_type
from stockade_policy.paths import below, join
from stockade_sandbox.layers import MERGED, UPPER

_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
_REPLACED = (*disk.NOT_THERE, errno.EINVAL, errno.EISDIR)  # someone else has just removed or replaced the original
_TMPFS = 0x01021994  # where a write through a mapping can leave a file's times as they were


class TooLarge(Failure):
    pass


class Original(NamedTuple):
    sources: list[str]  # several for a merged folder; none for an entry that is to be empty
    status: os.stat_result


def _listing(folder: str) -> dict[str, os.stat_result]:
    found = {}
    with disk.Opened(folder, disk.LIST) as fd:
        for name in os.listdir(fd):
            try:
                found[name] = os.lstat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
    return found


def _grant_owner_access(place: str, status: os.stat_result) -> None:
    if status.st_mode & 0o700 != 0o700:
        os.chmod(place, stat.S_IMODE(status.st_mode) | 0o700)


def _is_as_copied(place: str, status: os.stat_result, known: SyncedVersion) -> bool:
    is_same = fingerprint_of(place, status, has_logs=False) == known.own
    return is_same and (not known.digest or digest_of(place) == known.digest)


class Filler:
    """Brings a copy up to date with its sources."""

    def __init__(self, root: str, copy: Copy, absent: set[str]) -> None:
        self._root = root
        self._copy = copy
        self._top = join(copy.folder, UPPER)
        self._absent = absent
        self._earlier = manifest.load(copy)
        self._listed: manifest.Manifest = {}
        self._folders: list[tuple[str, os.stat_result]] = []  # each folder comes before its subfolders
        self._missing: list[tuple[str, Original]] = []
        self._hashes = file_system_type(copy.folder) == _TMPFS
        self._size = 0
        self.unreadable: set[str] = set()  # paths that are left out of the copy

    def fill(self, max_bytes: int) -> int:
        """Update the copy, and return its size. If that is over `max_bytes`, copy nothing and raise `TooLarge`."""
        settled = time.time_ns() - SETTLED_NS
        for name in (UPPER, MERGED):
            os.makedirs(join(self._copy.folder, name), 0o700, exist_ok=True)
        sources = list(self._copy.sources)
        waiting = [(self._root, Original(sources, os.lstat(sources[0])))]
        while waiting:
            waiting += self._compare(*waiting.pop())
            if self._size > max_bytes:
                raise TooLarge(f"a copy of {self._root} would be over {size(max_bytes)} (limits.layer_bytes)")
        for path, original in self._missing:
            self._copy_entry(path, original, settled)
        for place, status in reversed(self._folders):
            _finish_folder(place, status)
        if self._listed != self._earlier:
            manifest.save(self._copy, self._listed)
        self._wait_for_the_clock()
        return self._size

    def _place_of(self, path: str) -> str:
        return join(self._top, below(path, self._root))

    def _originals(self, folder: str, sources: list[str]) -> dict[str, Original]:
        """Return the entries that the folder should have. A later source overrides an earlier one."""
        found: dict[str, Original] = {}
        for source in sources:
            listing = {}
            with suppress(FileNotFoundError, NotADirectoryError):
                listing = _listing(source)
            for name, status in listing.items():
                path = f"{folder}/{name}"
                lower = found.get(name)
                if path in self._copy.emptied:
                    found[name] = Original([], status)
                elif path in self._absent or stat.S_IFMT(status.st_mode) not in _KINDS:
                    found.pop(name, None)
                elif stat.S_ISDIR(status.st_mode) and not os.access(f"{source}/{name}", os.R_OK | os.X_OK):
                    self.unreadable.add(path)
                elif lower and stat.S_ISDIR(lower.status.st_mode) and stat.S_ISDIR(status.st_mode):
                    found[name] = Original([*lower.sources, f"{source}/{name}"], status)
                else:
                    found[name] = Original([f"{source}/{name}"], status)
        return found

    def _compare(self, folder: str, original: Original) -> list[tuple[str, Original]]:
        """Remove the outdated entries of one folder of the copy, and note the missing ones. Return its subfolders."""
        place = self._place_of(folder)
        _grant_owner_access(place, os.lstat(place))
        self._folders.append((place, original.status))
        present = _listing(place)
        wanted = self._originals(folder, original.sources)
        earlier = self._earlier.get(folder, {})
        listed = self._listed[folder] = {}
        for name in present.keys() - wanted.keys():
            disk.remove(f"{place}/{name}")
        folders = []
        for name, entry in wanted.items():
            path = f"{folder}/{name}"
            inner = f"{place}/{name}"
            own = present.get(name)
            known = earlier.get(name)
            host = fingerprint_of(path, entry.status, has_logs=False)
            self._size += layer.weight(entry.status)
            if stat.S_ISDIR(entry.status.st_mode) or (not entry.sources and path.endswith("/.git")):
                if not own or not stat.S_ISDIR(own.st_mode):
                    disk.remove(inner)
                    os.mkdir(inner, 0o700)
                status = entry.status if stat.S_ISDIR(entry.status.st_mode) else original.status
                listed[name] = SyncedVersion(fingerprint_of(path, status), host)
                folders.append((path, Original(entry.sources, status)))
            elif own and known and known.host == host and entry.sources and _is_as_copied(inner, own, known):
                listed[name] = known
            else:
                if own:
                    disk.remove(inner)
                self._missing.append((path, entry))
        return folders

    def _copy_entry(self, path: str, original: Original, settled: int) -> None:
        place = self._place_of(path)
        status = original.status
        try:
            _make(place, original)
        except OSError as error:
            if isinstance(error, PermissionError):
                self.unreadable.add(path)
            elif error.errno not in _REPLACED:
                raise
            disk.remove(place)
            return
        own = os.lstat(place)
        is_known = bool(original.sources) and status.st_ctime_ns < settled
        host = fingerprint_of(path, status, has_logs=False) if is_known else None
        digest = digest_of(place) if self._hashes and stat.S_ISREG(own.st_mode) else b""
        folder, _, name = path.rpartition("/")
        self._listed[folder][name] = SyncedVersion(fingerprint_of(place, own, has_logs=False), host, digest)

    def _wait_for_the_clock(self) -> None:
        """Wait for the file system's clock to tick.

        A write during the tick in which a file was copied would leave its change time the same, and go unnoticed.
        """

        def now() -> int:
            Path(self._copy.folder).touch()
            return os.lstat(self._copy.folder).st_ctime_ns

        copied = now()
        while self._missing and now() == copied:
            time.sleep(0.001)


def _make(place: str, original: Original) -> None:
    state = state_from(original.status)
    if not original.sources:
        disk.make(place, State("file", 0))
    elif state.kind == "link":
        with disk.parent_of(source := original.sources[0]) as folder:
            os.symlink(os.readlink(disk.name_of(source), dir_fd=folder), place)
    else:
        disk.make(place, state, original.sources[0])


def _finish_folder(place: str, status: os.stat_result) -> None:
    layer.remove_overlay_marks(place)
    with disk.Opened(place, disk.LIST) as fd:
        attributes.apply(fd, (), stat.S_IMODE(status.st_mode))
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))


def move_changes(root: str, copy: Copy, upper: str) -> list[str]:
    """Move the program's changes into `upper`, as an overlay would hold them.

    Return the host's files that it edited.
    """
    listed = manifest.load(copy)
    top = join(copy.folder, UPPER)
    modes: dict[str, int] = {}  # of the folders, each before its subfolders
    edited = []

    def target_of(path: str) -> str:
        target = join(upper, below(path, root))
        os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        return target

    waiting = [(root, os.lstat(top))]
    while waiting:
        folder, status = waiting.pop()
        place = join(top, below(folder, root))
        modes[folder] = stat.S_IMODE(status.st_mode)
        _grant_owner_access(place, status)
        present = _listing(place)
        for name in listed[folder].keys() - present.keys():
            layer.make_whiteout(target_of(f"{folder}/{name}"))
        for name, own in present.items():
            path = f"{folder}/{name}"
            inner = f"{place}/{name}"
            known = listed[folder].get(name)
            if known and is_folder(known.own) and stat.S_ISDIR(own.st_mode):
                waiting.append((path, own))
                if fingerprint_of(inner, own) != known.own:
                    os.mkdir(target_of(path), 0o700)
            elif not known or not _is_as_copied(inner, own, known):
                if stat.S_ISDIR(own.st_mode):  # moving it changes its `..`
                    _grant_owner_access(inner, own)
                    modes[path] = stat.S_IMODE(own.st_mode)
                os.rename(inner, target_of(path))
                if known:
                    edited.append(path)
    for folder, mode in reversed(modes.items()):
        with suppress(FileNotFoundError):  # nothing in it has changed
            os.chmod(join(upper, below(folder, root)), mode)
    return edited
