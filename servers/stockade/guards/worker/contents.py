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
        """Bring a folder's files up to date from a new listing of it."""
        if leads_into_dependencies(self._files, folder) and not within_any(folder, self.linked):
            self.forget(folder)
            return
        names = {each.name for each in entries if is_checked(each.name) and each.is_file(follow_symlinks=False)}
        for gone in self._stamps.setdefault(folder, {}).keys() - names:
            self._drop(folder, gone)
        for name in names:
            self._examine_if_changed(folder, name)

    def forget(self, folder: str) -> None:
        for name in self._stamps.pop(folder, ()):
            self._set_secret(join(folder, name), None)

    def changed(self, folder: str, name: str) -> None:
        """Examine a file again, after the kernel has reported an event for it."""
        if folder in self._stamps and is_checked(name):
            self._stamps[folder][name] = None
            self._examine_if_changed(folder, name)

    def poll(self, folder: str) -> None:
        """Check each known file of an unwatched folder. Writing to a file does not change its folder's time."""
        for name in list(self._stamps.get(folder, ())):
            self._examine_if_changed(folder, name)

    def _examine_if_changed(self, folder: str, name: str) -> None:
        path = join(folder, name)
        try:
            status = os.lstat(path)
        except OSError:
            self._drop(folder, name)
            return
        stamps = self._stamps[folder]
        current_stamp = status.st_ino, status.st_size, status.st_ctime_ns
        if stamps.get(name) != current_stamp and (check := check_for(path)):
            stamps[name] = current_stamp if time.time_ns() - status.st_ctime_ns > SETTLED_NS else None
            self._set_secret(path, examine(path, status, check))

    def _drop(self, folder: str, name: str) -> None:
        self._stamps[folder].pop(name, None)
        self._set_secret(join(folder, name), None)

    def _set_secret(self, path: str, secret: Secret | None) -> None:
        if secret != self.secrets.get(path):
            self.version += 1
            if secret:
                self.secrets[path] = secret
            else:
                del self.secrets[path]
