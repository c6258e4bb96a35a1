"""The files of a tree that hold a secret. A file is read again only when it has changed."""

import os
import time
from collections.abc import Iterable

from stockade.guards.secret_files import check_for, is_checked
from stockade.guards.stamp import SETTLED_NS, Stamp
from stockade.guards.worker.examining import Secret, examine
from stockade.guards.worker.links import leads_into_dependencies
from stockade_policy.files import Files
from stockade_policy.paths import join, within_any


class Contents:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._stamps: dict[str, dict[str, Stamp]] = {}  # by folder and name; None if a change might not show in it
        self.linked: set[str] = set()  # dependency folders to which a link leads from outside, so they are read too
        self.secrets: dict[str, Secret] = {}
        self.version = 0  # of `secrets`

    def listed(self, folder: str, entries: Iterable[os.DirEntry[str]]) -> None:
        if leads_into_dependencies(self._files, folder) and not within_any(folder, self.linked):
            self.forget(folder)
            return
        names = {each.name for each in entries if is_checked(each.name) and each.is_file(follow_symlinks=False)}
        for gone in self._stamps.setdefault(folder, {}).keys() - names:
            self._drop(folder, gone)
        for name in names:
            self._look_at(folder, name)

    def forget(self, folder: str) -> None:
        for name in self._stamps.pop(folder, ()):
            self._note(join(folder, name), None)

    def changed(self, folder: str, name: str) -> None:
        """The kernel has reported something about that name."""
        if folder in self._stamps and is_checked(name):
            self._stamps[folder][name] = None
            self._look_at(folder, name)

    def poll(self, folder: str) -> None:
        """A write to a file leaves its folder's time as it was."""
        for name in list(self._stamps.get(folder, ())):
            self._look_at(folder, name)

    def _look_at(self, folder: str, name: str) -> None:
        path = join(folder, name)
        try:
            status = os.lstat(path)
        except OSError:
            self._drop(folder, name)
            return
        stamps = self._stamps[folder]
        now = status.st_ino, status.st_size, status.st_ctime_ns
        if stamps.get(name) != now and (check := check_for(path)):
            stamps[name] = now if time.time_ns() - status.st_ctime_ns > SETTLED_NS else None
            self._note(path, examine(path, status, check))

    def _drop(self, folder: str, name: str) -> None:
        self._stamps[folder].pop(name, None)
        self._note(join(folder, name), None)

    def _note(self, path: str, secret: Secret | None) -> None:
        if secret != self.secrets.get(path):
            self.version += 1
            if secret:
                self.secrets[path] = secret
            else:
                del self.secrets[path]
