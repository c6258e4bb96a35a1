"""Where a holder must lie. Nothing can be renamed from one mount to another, or from one Btrfs subvolume to another."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from stockade.history.worker.entries import Entry, is_folder
from stockade.history.worker.stage import is_at_or_below
from stockade_policy.paths import upwards


class Tops:
    """Finds the folders at which a mount or subvolume starts, called tops.

    A change needs a holder in each that it touches.
    """

    def __init__(self, entries: Iterable[Entry], known: set[str]) -> None:
        """`known` has the mount points, and any other folders that count as tops."""
        self._known = known
        self._swapped = {entry.path for entry in entries if is_folder(entry.before) != is_folder(entry.after)}
        self._is_top = cache(self._check_is_top)

    def of_folder(self, folder: str) -> str:
        """Return the highest folder to which the contents of this folder can be renamed."""
        return next(filter(self._is_top, upwards(folder)))

    def _check_is_top(self, folder: str) -> bool:
        """Return whether the folder is a top.

        A subvolume that is added or deleted whole is not, since it moves like any folder.
        """
        return folder in self._known or (not is_at_or_below(folder, self._swapped) and _is_set_apart(folder))


def _is_set_apart(folder: str) -> bool:
    """Return whether the folder starts a device, or is writable inside another user's folder in which no holder can be
    made.
    """
    above = os.path.dirname(folder)
    with suppress(OSError):
        outer = os.lstat(above)
        is_closed = outer.st_uid != os.geteuid() and not os.access(above, os.W_OK)
        return os.lstat(folder).st_dev != outer.st_dev or (is_closed and os.access(folder, os.W_OK))
    return False
