"""Searching git's listing of an index as bytes, so that Python handles only the entries that matter."""

import operator
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import compress, count

_STAGES = 4  # the most entries that one path can have
_PATH = re.compile(rb"\t([^\0]*\0)")


def _path_of(entry: bytes) -> bytes:
    return entry.partition(b"\t")[2]


def _by_path(entries: Iterable[bytes]) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in entries:
        about, _, path = os.fsdecode(entry).partition("\t")
        values[path] = values.get(path, "") + f"{about}\n"
    return values


def _equal_at_start(first: Iterable[bytes], second: Iterable[bytes]) -> int:
    """Return the position of the first pair that differs, or 0 if none does."""
    return next(compress(count(), map(operator.ne, first, second)), 0)


class Listing:
    """An entry reads `MARK MODE ID STAGE`, then a tab and the path, as `ls-files --stage -v` prints it."""

    def __init__(self, text: bytes) -> None:
        self.text = text  # the entries, sorted by path, with a NUL before each and after the last

    @cached_property
    def _entries(self) -> list[bytes]:
        return self.text.split(b"\0")[1:-1]

    def values(self) -> dict[str, str]:
        """Return the `value` of every path."""
        return _by_path(self._entries)

    def value(self, path: str) -> str:
        """Return a line `MARK MODE ID STAGE` for each of the path's stages, or "" if it is not tracked."""
        name = os.fsencode(path)
        first = bisect_left(self._entries, name, key=_path_of)
        own = (entry for entry in self._entries[first : first + _STAGES] if _path_of(entry) == name)
        return _by_path(own).get(path, "")

    def version(self, path: str) -> str:
        """Return the path's mode and id, or "". For a conflict, each side is included."""
        return self.value(path)[2:].removesuffix(" 0\n")

    def paths(self) -> list[str]:
        """Return each entry's path. One with a conflict comes more than once."""
        return os.fsdecode(b"".join(_PATH.findall(self.text))).split("\0")[:-1]

    def paths_marked(self, marks: str) -> set[str]:
        entries = (entry for mark in marks for entry in self._entries_with(f"\0{mark} ", self.text))
        return {os.fsdecode(_path_of(entry)) for entry in entries}

    def unmerged_paths(self) -> set[str]:
        entries = (entry for stage in "123" for entry in self._entries_with(f" {stage}\t", self.text))
        rows = (os.fsdecode(entry).partition("\t") for entry in entries)
        return {path for about, _, path in rows if not about.endswith(" 0")}

    def paths_containing(self, words: Iterable[str]) -> set[str]:
        """Return the paths that contain one of these ASCII words, in upper or lower case."""
        in_lower_case = self.text.lower()
        entries = (entry for word in words for entry in self._entries_with(word.lower(), in_lower_case))
        return {os.fsdecode(_path_of(entry)) for entry in entries}

    def _entries_with(self, text: str, searched: bytes) -> Iterator[bytes]:
        """Yield each entry in which `text` ends. `searched` is the listing, perhaps in lower case."""
        end = 0
        while (found := searched.find(text.encode(), end)) >= 0:
            start = searched.rfind(b"\0", 0, found + len(text)) + 1
            end = searched.index(b"\0", start)
            yield self.text[start:end]

    def paths_differing_from(self, other: "Listing") -> set[str]:
        if self.text == other.text:
            return set()
        ours, theirs = self._entries, other._entries
        start = _equal_at_start(ours, theirs)
        ours, theirs = ours[start:][::-1], theirs[start:][::-1]
        end = _equal_at_start(ours, theirs)
        return {os.fsdecode(_path_of(entry)) for entry in set(ours[end:]).symmetric_difference(theirs[end:])}
