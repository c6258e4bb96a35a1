"""Noticing that something was mounted or unmounted in the grants. No file watcher hears of that."""

import os
import select
from collections.abc import Sequence
from functools import cache

from stockade_policy.paths import overlaps
from stockade_sandbox import mount_table


class _Changes:
    """The kernel tells a descriptor of the mount table once that it has changed, so one counter serves the process."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._poll.register(os.open(mount_table.PATH, os.O_RDONLY), select.POLLPRI)
        self._count = 0

    def count(self) -> int:
        self._count += len(self._poll.poll(0))
        return self._count


_changes = cache(_Changes)


class GrantMounts:
    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._looked_at = _changes().count()
        self._mounts = self._look()
        self._version = 0

    def _look(self) -> list[mount_table.Mount]:
        return [mount for mount in mount_table.read() if overlaps(mount.path, self._roots)]

    def version(self) -> int:
        """It grows whenever the mounts in and above the grants have changed."""
        if (count := _changes().count()) != self._looked_at:
            self._looked_at = count
            earlier, self._mounts = self._mounts, self._look()
            self._version += self._mounts != earlier
        return self._version
