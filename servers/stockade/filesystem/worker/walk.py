"""Listing and walking by descriptor, without following links and without hidden entries."""

import os
from collections.abc import Callable, Iterator
from operator import attrgetter

from stockade.calls.text import one_line
from stockade.filesystem.worker.workspace import LIST_FLAGS
from stockade.guards.git_directories import is_listing_of_git_directory
from stockade_policy.files import Files
from stockade_policy.paths import join

MAX_DEPTH = 100

Entry = os.DirEntry[str]
_by_name = attrgetter("name")


def is_dir(entry: Entry) -> bool:
    return entry.is_dir(follow_symlinks=False)


def sorted_entries(fd: int) -> list[Entry]:
    """Return all entries, sorted by name. They are valid only while `fd` is open."""
    with os.scandir(fd) as found:
        return sorted(found, key=_by_name)


def visible(files: Files, fd: int, path: str) -> list[Entry]:
    """Return the folder's entries that the policy does not hide."""
    entries = sorted_entries(fd)
    suspects = [entry.name for entry in entries]
    if is_listing_of_git_directory(suspects):  # a git directory that was made during this call, after the survey
        return []
    # In a hidden folder that `files.except` has opened, every entry needs a decision. Elsewhere, only those whose names
    # could match a hiding rule do.
    if not (files.lifted.patterns and files.denial_for(path, "read", is_dir=True, lift=False)):
        suspects = files.hiding.suspects(suspects)
    if not (names := set(suspects)):
        return entries
    return [
        entry
        for entry in entries
        if entry.name not in names
        or not files.denial_for(join(path, entry.name), "read", not entry.is_file(follow_symlinks=False))
    ]


class Walk:
    """Walks depth first and in name order. It remembers what it could not open, for the reply's notice."""

    def __init__(self, files: Files, select: Callable[[int, str, list[Entry]], list[Entry]]) -> None:
        self._files = files
        self._select = select
        self.skipped: list[str] = []

    def entries(
        self, fd: int, path: str, levels: int | None = None, depth: int = 1
    ) -> Iterator[tuple[int, str, Entry]]:
        """Yield each selected entry, after the descriptor and the path of its folder."""
        for entry in self._select(fd, path, visible(self._files, fd, path)):
            yield fd, path, entry
            if depth != levels and entry.is_dir(follow_symlinks=False):
                inner_path = join(path, entry.name)
                try:
                    if depth == MAX_DEPTH:
                        raise OSError
                    inner = os.open(entry.name, LIST_FLAGS, dir_fd=fd)
                except OSError:
                    self.skipped.append(inner_path)
                    continue
                try:
                    yield from self.entries(inner, inner_path, levels, depth + 1)
                finally:
                    os.close(inner)

    @property
    def notice(self) -> str:
        if not self.skipped:
            return ""
        paths = list(dict.fromkeys(self.skipped))  # a search may walk twice
        names = ", ".join(map(one_line, paths[:3]))
        return f"Left out {len(paths)} that are unreadable or over {MAX_DEPTH} levels deep, such as {names}."
