"""Noticing that something was mounted or unmounted in the grants. No file watcher hears of that."""

import os
import select
from collections.abc import Sequence
from functools import cache, lru_cache

from stockade_policy.paths import overlaps
from stockade_sandbox import mount_table


class _ChangeCounter:
    """Counts changes of the mount table. The kernel reports each only once, so the process shares one counter."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._poll.register(os.open(mount_table.PATH, os.O_RDONLY), select.POLLPRI)
        self._count = 0

    def count(self) -> int:
        self._count += len(self._poll.poll(0))
        return self._count


_change_counter = cache(_ChangeCounter)


def current_table() -> list[mount_table.Mount]:
    """Return the mount table. It is read again only after the kernel has reported a change."""
    return _table_at(_change_counter().count())


@lru_cache(maxsize=1)
def _table_at(count: int) -> list[mount_table.Mount]:
    return mount_table.read()


class GrantMounts:
    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._count_when_read = _change_counter().count()
        self._mounts = self._read_mounts()
        self._version = 0

    def _read_mounts(self) -> list[mount_table.Mount]:
        return [mount for mount in current_table() if overlaps(mount.path, self._roots)]

    def version(self) -> int:
        """Return a number that grows whenever the mounts in or above the grants have changed."""
        if (count := _change_counter().count()) != self._count_when_read:
            self._count_when_read = count
            mounts = self._read_mounts()
            if mounts != self._mounts:
                self._version += 1
            self._mounts = mounts
        return self._version
