"""Records the version of each path at which a live layer and the grants were last in sync.

Without it, a change that was copied from one side would look like a new change on the other, and be copied back.
"""

import os
import stat
import time
from contextlib import suppress
from itertools import takewhile

from stockade.history.steps import Layer
from stockade.history.worker import disk, layer
from stockade.history.worker.in_use import is_open_for_writing
from stockade.programs.worker import manifest
from stockade.programs.worker.fingerprints import (
    SETTLED_NS,
    Fingerprint,
    SyncedVersion,
    digest_of,
    fingerprint_of,
    status_of,
)
from stockade_policy.paths import below, join, upwards, within
from stockade_sandbox.layers import OPAQUE


class SyncState:
    def __init__(self, own: Layer) -> None:
        self.layer = own
        self.uppers = layer.uppers(own)
        self.hidden = set(own.hidden)
        # By path; any other path shows the host's version, or is the program's change.
        self.synced: dict[str, SyncedVersion] = {}
        self.contested: set[str] = set()  # changed on the host while the program had its own version open
        # The size and time of each of the program's files that the host's version has replaced since the last landing.
        self.displaced: set[tuple[int, int]] = set()
        self.sealed: set[str] = set()  # folders that show nothing of the host's, so each entry is either synced or new
        for copy in own.copies.values():
            self._mark_all_synced(manifest.load(copy))

    def _mark_all_synced(self, copied: manifest.Manifest) -> None:
        """Mark everything in a copy as synced, as if it had all been fed."""
        self.sealed.update(copied)
        for folder, entries in copied.items():
            for name, known in entries.items():
                path = join(folder, name)
                self.synced[path] = known
                # In a live layer, a database's fingerprint includes its logs.
                if f"{name}-wal" in entries or f"{name}-journal" in entries:
                    self.mark_synced(path, fingerprint_of(path, status_of(path)))

    def seal(self, path: str) -> None:
        """Keep a folder that began in the layer from merging with the host's, which would silence its watchers."""
        if self.root_of(path) not in self.layer.copies:
            with disk.Opened(self.place_of(path), disk.LIST) as folder, disk.with_owner_access(folder):
                os.setxattr(folder, OPAQUE, b"y")
        self.sealed.add(path)

    def root_of(self, path: str) -> str:
        """Return the grant that holds the path, or an empty string if the layer does not cover it."""
        return max((root for root in self.uppers if within(path, root)), key=len, default="")

    def place_of(self, path: str) -> str:
        root = self.root_of(path)
        return join(self.uppers[root], below(path, root))

    def is_cut_off(self, path: str) -> bool:
        """Whether the program has deleted or replaced a folder above the path."""
        root = self.root_of(path)
        above = list(takewhile(lambda folder: folder != root, upwards(os.path.dirname(path))))
        if not self.sealed.isdisjoint(above):  # below a sealed folder, the program has seen only what was synced
            return False
        for folder in above:
            place = self.place_of(folder)
            with suppress(OSError):
                if not stat.S_ISDIR(os.lstat(place).st_mode) or OPAQUE in os.listxattr(place, follow_symlinks=False):
                    return True
        return False

    def version(self, place: str, status: os.stat_result | None) -> SyncedVersion:
        """Return the current version of the layer's entry.

        A file that is open or has just changed is also hashed, since a write through a mapping changes no time.
        """
        fingerprint = fingerprint_of(place, status)
        if status and stat.S_ISREG(status.st_mode):
            is_recent = time.time_ns() - status.st_ctime_ns < SETTLED_NS
            if is_recent or is_open_for_writing(place):
                return SyncedVersion(fingerprint, None, digest_of(place))
        return SyncedVersion(fingerprint, None)

    def mark_synced(self, path: str, host: Fingerprint) -> None:
        place = self.place_of(path)
        self.synced[path] = self.version(place, status_of(place))._replace(host=host)

    def differs(self, path: str, place: str, fingerprint: Fingerprint) -> bool:
        """Return whether the layer's entry has changed since it was last synced."""
        known = self.synced.get(path)
        if not known or known.own != fingerprint:
            return True
        if not known.digest:
            return False
        now = self.version(place, status_of(place))
        if now.own != fingerprint or (now.digest or digest_of(place)) != known.digest:
            return True
        self.synced[path] = known._replace(digest=now.digest)
        return False
