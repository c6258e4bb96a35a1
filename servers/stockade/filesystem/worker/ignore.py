"""Which entries of a walk are not the project's own: what `.gitignore` files name, and dependency folders."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Failure
from stockade.filesystem.worker.walk import Entry, is_dir
from stockade.filesystem.worker.workspace import STEP_FLAGS, Workspace, open_regular
from stockade_policy.files import ANY_NAME
from stockade_policy.paths import join
from stockade_policy.patterns import Pattern, Patterns, gitignore

MAX_BYTES = 1 << 20
MAX_NAMED = 5  # in a notice

# These count as ignored even where no `.gitignore` says so.
CACHES = frozenset({"__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"})
DEPENDENCIES = frozenset({"node_modules", "bower_components", ".venv", "site-packages", ".tox", ".nox"})
_ALWAYS_IGNORED = CACHES | DEPENDENCIES

Rules = tuple[Patterns, ...]  # innermost first


class Ignores:
    """Tracks the ignore rules during a walk. Nothing inside an ignored folder is ignored: the walk was sent there."""

    def __init__(self, space: Workspace, start: str, is_named: Callable[[str], bool] = lambda name: False) -> None:
        """`is_named` tells whether the call's glob spells out a folder's name."""
        self._start = start
        self._is_named = is_named
        self._rules: dict[str, Rules | None] = {}  # for each folder so far; None in an ignored one
        for path in _folders_above(space, start):
            with suppress(OSError, Denied, Failure):
                self._enter(space.open_directory(space.locate(path, "read", exact=True)), path)

    def ignored_names(self, fd: int, path: str, entries: Iterable[Entry]) -> set[str]:
        """Return the names of the entries that are ignored. A walk calls this for each folder before its subfolders."""
        rules = self._enter(fd, path)
        if rules is None:
            return set()
        if not rules:
            entries = [entry for entry in entries if entry.name in _ALWAYS_IGNORED]
        ignored = [entry for entry in entries if _is_ignored(rules, path, entry.name, is_dir(entry))]
        return {entry.name for entry in ignored if not (is_dir(entry) and self._is_named(entry.name))}

    def _enter(self, fd: int, path: str) -> Rules | None:
        """Work out and remember the rules that hold in a folder. Return None if the folder itself is ignored."""
        parent, _, name = path.rpartition("/")
        parent = parent or "/"
        rules = self._rules.get(parent, ())
        is_above = len(path) < len(self._start)
        # A folder above the start is not judged if its parent's rules are unknown: its name alone says nothing about
        # the folder that the call asked for.
        can_be_judged = parent in self._rules or not is_above
        if rules is None or (can_be_judged and _is_ignored(rules, parent, name, is_folder=True)):
            self._rules[path] = None
            return None
        if lines := _lines(fd, ".git", "info", "exclude") + _lines(fd, ".gitignore"):
            rules = (_patterns(path, tuple(lines)), *rules)
        # A rule such as `logs/*`, or a `*` in the folder's own file, in effect ignores the folder itself.
        was_asked_for = bool(rules) and (path == self._start or self._is_named(name))
        emptied = was_asked_for and _is_ignored(rules, path, ANY_NAME, is_folder=False)
        self._rules[path] = None if emptied and not os.path.lexists(join(path, ".git")) else rules
        return self._rules[path]


def _is_ignored(rules: Rules, folder: str, name: str, is_folder: bool) -> bool:
    for patterns in rules:
        if patterns.may_match(name) and (found := patterns.entry(join(folder, name), is_folder)):
            return not found.negated
    return is_folder and name in _ALWAYS_IGNORED


@lru_cache(maxsize=16)
def _patterns(folder: str, lines: tuple[str, ...]) -> Patterns:
    patterns: list[Pattern] = []
    for line in lines:
        if not line.startswith("#"):
            with suppress(ValueError):
                patterns.append(gitignore(line, (folder,)))
    return Patterns(tuple(patterns), fold_case=False)


def some_paths(paths: Iterable[str]) -> str:
    """List the paths nearest the top, for a notice. Caches are named only if there is nothing else."""
    ranked = sorted(paths, key=lambda path: (path.count("/"), path))
    named = [path for path in ranked if os.path.basename(path) not in CACHES][:MAX_NAMED] or ranked[:1]
    more = f" and {len(ranked) - len(named)} more" if len(ranked) > len(named) else ""
    return ", ".join(map(one_line, named)) + more


def _folders_above(space: Workspace, path: str) -> list[str]:
    """Return the granted folders above `path`, outermost first. Stop at a repository's top, as git's rules do."""
    folders: list[str] = []
    while path != "/" and not os.path.lexists(join(path, ".git")):
        path = os.path.dirname(path)
        if not space.files.grant_for(path):
            break
        folders.insert(0, path)
    return folders


def _lines(folder: int, name: str, *below: str) -> list[str]:
    """Return the lines of a file under `folder`, or none if it cannot be read. No link is followed."""
    if not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):  # most folders: cheaper than an exception
        return []
    with suppress(OSError, Failure):
        if below:
            fd = os.open(name, STEP_FLAGS, dir_fd=folder)
        else:
            fd, _ = open_regular(folder, name, "")
        try:
            if below:
                return _lines(fd, *below)
            return os.read(fd, MAX_BYTES).decode("utf-8-sig", "surrogateescape").splitlines()
        finally:
            os.close(fd)
    return []
