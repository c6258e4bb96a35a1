"""What a live layer and the grants last agreed on, so that a change on either side can be told from its echo."""

import os
import stat
import time
from contextlib import suppress
from itertools import takewhile

from stockade.history.steps import Layer
from stockade.history.worker import disk, layer
from stockade.history.worker.in_use import is_open_for_writing
from stockade.programs.worker import manifest
from stockade.programs.worker.marks import SETTLED_NS, Agreed, Mark, digest_of, mark_of, status_of
from stockade_policy.paths import below, join, upwards, within
from stockade_sandbox.layers import OPAQUE


class Ledger:
    def __init__(self, own: Layer) -> None:
        self.layer = own
        self.uppers = layer.uppers(own)
        self.hidden = set(own.hidden)
        self.agreed: dict[str, Agreed] = {}  # by path; one that is not here shows the host's, or is the program's
        self.contested: set[str] = set()  # changed on the host while the program had its own version open
        self.displaced: set[tuple[int, int]] = set()  # the size and time of each file that gave way since a landing
        self.sealed: set[str] = set()  # folders that show nothing of the host's, so all in them is agreed on or new
        for copy in own.copies.values():
            self._agree_on_all(manifest.load(copy))

    def _agree_on_all(self, copied: manifest.Manifest) -> None:
        """A copy starts out as if all in it had been fed."""
        self.sealed.update(copied)
        for folder, entries in copied.items():
            for name, known in entries.items():
                path = join(folder, name)
                self.agreed[path] = known
                if f"{name}-wal" in entries or f"{name}-journal" in entries:  # here, a database's mark covers those
                    self.agree(path, mark_of(path, status_of(path)))

    def seal(self, path: str) -> None:
        """Keep a folder that began in the layer from merging with the host's, which would leave its watchers deaf."""
        if self.root_of(path) not in self.layer.copies:
            with disk.Opened(self.place_of(path), disk.LIST) as folder, disk.with_rights(folder):
                os.setxattr(folder, OPAQUE, b"y")
        self.sealed.add(path)

    def root_of(self, path: str) -> str:
        """Empty if the layer does not cover the path."""
        return max((root for root in self.uppers if within(path, root)), key=len, default="")

    def place_of(self, path: str) -> str:
        root = self.root_of(path)
        return join(self.uppers[root], below(path, root))

    def is_cut_off(self, path: str) -> bool:
        """Whether the program has deleted or replaced a folder above the path."""
        root = self.root_of(path)
        above = list(takewhile(lambda folder: folder != root, upwards(os.path.dirname(path))))
        if not self.sealed.isdisjoint(above):  # the program has met nothing there that is not agreed on
            return False
        for folder in above:
            place = self.place_of(folder)
            with suppress(OSError):
                if not stat.S_ISDIR(os.lstat(place).st_mode) or OPAQUE in os.listxattr(place, follow_symlinks=False):
                    return True
        return False

    def version(self, place: str, status: os.stat_result | None) -> Agreed:
        """Of the layer's entry. A write through a mapping changes no time, so an open file is hashed."""
        mark = mark_of(place, status)
        if status and stat.S_ISREG(status.st_mode):
            is_recent = time.time_ns() - status.st_ctime_ns < SETTLED_NS
            if is_recent or is_open_for_writing(place):
                return Agreed(mark, None, digest_of(place))
        return Agreed(mark, None)

    def agree(self, path: str, host: Mark) -> None:
        place = self.place_of(path)
        self.agreed[path] = self.version(place, status_of(place))._replace(host=host)

    def differs(self, path: str, place: str, mark: Mark) -> bool:
        """Whether the layer's entry is another than the one that was agreed on."""
        known = self.agreed.get(path)
        if not known or known.own != mark:
            return True
        if not known.digest:
            return False
        now = self.version(place, status_of(place))
        if now.own != mark or (now.digest or digest_of(place)) != known.digest:
            return True
        self.agreed[path] = known._replace(digest=now.digest)
        return False
