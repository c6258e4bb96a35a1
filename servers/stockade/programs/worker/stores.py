"""What programs add to a package manager's store. It is kept apart, and shown on top of the person's own."""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stockade.calls.frames import pack, unpack
from stockade.history.steps import Store
from stockade.history.worker import disk
from stockade.history.worker.layer import is_whiteout
from stockade_sandbox.layers import OPAQUE, UPPER

_SAVED_EDITS = re.compile(r"patch\d+(-\d+)?")


@contextmanager
def _shadowing_files(store: Store) -> Iterator[set[str]]:
    """Lock the store, and yield the names of the kept files that shadow one of the person's.

    Changes to it are saved.
    """
    os.makedirs(store.kept, 0o700, exist_ok=True)
    with disk.Opened(store.kept, disk.LIST) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        listing = Path(f"{store.kept}.v1.json")
        before: set[str] = set()
        with suppress(FileNotFoundError, ValueError):
            before = unpack(listing.read_bytes(), set[str])
        names = set(before)
        yield names
        if names != before:
            listing.write_bytes(pack(names))


def _mode(path: str) -> int:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.lstat(path).st_mode
    return 0


def refresh(store: Store) -> None:
    """Drop each kept file whose original, such as an index, the person has since changed, so theirs shows again."""
    with _shadowing_files(store) as names:
        for name in list(names):
            with suppress(OSError):
                if os.lstat(store.path + name).st_mtime_ns > os.lstat(store.kept + name).st_ctime_ns:
                    names.remove(name)
                    disk.remove(store.kept + name)


def saved_edits(store: Store) -> list[str]:
    """Return the names of pre-commit's patch files in the store, which must be hidden.

    They hold the person's unstaged edits to any file of any repository.
    """
    if not os.path.exists(f"{store.path}/db.db"):
        return []
    return list(filter(_SAVED_EDITS.fullmatch, os.listdir(store.path)))


def hide_saved_edits(store: Store) -> None:
    for name in saved_edits(store):
        os.mknod(f"{store.layer}/{UPPER}/{name}", stat.S_IFCHR, 0)


def keep(store: Store) -> None:
    """Move the layer's files to the kept ones. Deletions of the person's files are not kept."""
    upper = f"{store.layer}/{UPPER}"
    with _shadowing_files(store) as shadowing:
        os.chmod(upper, 0o700)
        waiting = [""]
        while waiting:
            folder = waiting.pop()
            for entry in list(os.scandir(upper + folder)):
                name = f"{folder}/{entry.name}"
                kept = store.kept + name
                theirs = _mode(store.path + name)
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder:
                    os.chmod(entry.path, 0o755)  # Go makes its folders read-only, and those cannot be moved
                if not is_folder or not stat.S_ISDIR(_mode(kept)) or OPAQUE in os.listxattr(entry.path):
                    disk.remove(kept)
                if is_folder and (stat.S_ISDIR(theirs) or os.path.lexists(kept)):
                    os.makedirs(kept, exist_ok=True)
                    os.chmod(kept, 0o755)
                    waiting.append(name)
                elif not is_whiteout(entry.stat(follow_symlinks=False)):
                    os.rename(entry.path, kept)
                    if theirs:
                        shadowing.add(name)
