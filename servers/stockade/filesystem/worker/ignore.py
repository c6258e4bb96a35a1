"""The `.gitignore` files that apply during a walk."""

import os
from contextlib import suppress

from stockade.calls.tool import Denied, Failure
from stockade.filesystem.worker.walk import Entry, is_dir
from stockade.filesystem.worker.workspace import STEP, Workspace, open_regular
from stockade_policy.paths import join, within
from stockade_policy.patterns import Pattern, Patterns, gitignore

MAX_BYTES = 1 << 20


class Ignores:
    def __init__(self, space: Workspace, start: str) -> None:
        self._stack: list[tuple[str, Patterns]] = []  # folders and their rules, outermost first
        for path in _folders_above(space, start):
            with suppress(OSError, Denied):
                self._enter(space.open_directory(space.locate(path, "read")), path)

    def _enter(self, fd: int, path: str) -> None:
        while self._stack and not within(path, self._stack[-1][0]):
            self._stack.pop()
        patterns: list[Pattern] = []
        for line in _lines(fd, ".git", "info", "exclude") + _lines(fd, ".gitignore"):
            if not line.startswith("#"):
                with suppress(ValueError):
                    patterns.append(gitignore(line, (path,)))
        if patterns:
            self._stack.append((path, Patterns(tuple(patterns), fold_case=False)))

    def select(self, fd: int, path: str, entries: list[Entry]) -> list[Entry]:
        self._enter(fd, path)
        if not self._stack:
            return entries
        return [entry for entry in entries if not self._ignored(path, entry)]

    def _ignored(self, path: str, entry: Entry) -> bool:
        for _, patterns in reversed(self._stack):
            if not patterns.may_match(entry.name):
                continue
            if found := patterns.entry(join(path, entry.name), is_dir(entry)):
                return not found.negated
        return False


def _folders_above(space: Workspace, path: str) -> list[str]:
    """The granted ones, outermost first. Rules from outside a repository do not reach into it."""
    folders: list[str] = []
    while path != "/" and not os.path.lexists(join(path, ".git")):
        path = os.path.dirname(path)
        if not space.files.grant_for(path):
            break
        folders.insert(0, path)
    return folders


def _lines(folder: int, name: str, *below: str) -> list[str]:
    """The lines of a file under `folder`, or none if it cannot be read. No link is followed."""
    with suppress(OSError, Failure):
        if below:
            fd = os.open(name, STEP, dir_fd=folder)
        else:
            fd, _ = open_regular(folder, name, "")
        try:
            if below:
                return _lines(fd, *below)
            return os.read(fd, MAX_BYTES).decode("utf-8-sig", "surrogateescape").splitlines()
        finally:
            os.close(fd)
    return []
