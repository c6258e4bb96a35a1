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
        self._stack: list[tuple[str, Patterns]] = []
        above: list[str] = []
        # Rules from outside a repository do not reach into it.
        while not os.path.lexists(join(start, ".git")) and start != "/":
            if not space.files.grant_for(start := os.path.dirname(start)):
                break
            above.insert(0, start)
        for path in above:
            with suppress(OSError, Denied):
                self._enter(space.open_directory(space.locate(path, "read")), path)

    def _enter(self, fd: int, path: str) -> None:
        while self._stack and not within(path, self._stack[-1][0]):
            self._stack.pop()
        patterns: list[Pattern] = []
        for names in ((".git", "info", "exclude"), (".gitignore",)):
            for line in _lines(fd, names):
                with suppress(ValueError):
                    patterns += [] if line.startswith("#") else [gitignore(line, (path,))]
        if patterns:
            self._stack.append((path, Patterns(tuple(patterns), fold_case=False)))

    def select(self, fd: int, path: str, entries: list[Entry]) -> list[Entry]:
        self._enter(fd, path)
        return [entry for entry in entries if not self._ignored(path, entry)] if self._stack else entries

    def _ignored(self, path: str, entry: Entry) -> bool:
        for _, patterns in reversed(self._stack):
            if patterns.may_match(entry.name) and (found := patterns.entry(join(path, entry.name), is_dir(entry))):
                return not found.negated
        return False


def _lines(folder: int, names: tuple[str, ...]) -> list[str]:
    with suppress(OSError, Failure):
        fd = os.open(names[0], STEP, dir_fd=folder) if names[1:] else open_regular(folder, names[0], "")[0]
        try:
            if names[1:]:
                return _lines(fd, names[1:])
            return os.read(fd, MAX_BYTES).decode("utf-8-sig", "surrogateescape").splitlines()
        finally:
            os.close(fd)
    return []
