"""One version of a work tree's index. Git lists it at most once, and only if someone asks what it holds."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property

from stockade.git.worker.formats import empty_object, narrowed_to
from stockade.git.worker.runner import GitRunner

INTENDED = "I"  # our mark for an entry of `git add -N`, which `ls-files` shows as an empty file

_VERSION_2 = b"DIRC\0\0\0\2"  # the header of an index whose format has no room for the flag of `git add -N`
_STAGES = 4  # the most entries that one path can have
_PATH = re.compile(rb"\t([^\0]*\0)")
_EMPTY_BLOB = "|".join(empty_object("blob", algorithm) for algorithm in ("sha1", "sha256"))
_EMPTY_FILE = re.compile(rf"\0H( \d+ (?:{_EMPTY_BLOB}) \d\t([^\0]*))".encode())


def _path_of(entry: bytes) -> bytes:
    return entry.partition(b"\t")[2]


def _by_path(entries: Iterable[bytes]) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in entries:
        about, _, path = os.fsdecode(entry).partition("\t")
        values[path] = values.get(path, "") + f"{about}\n"
    return values


class Index:
    """An entry reads `MARK MODE ID STAGE`, then a tab and the path. The mark is that of `ls-files -v`, or `INTENDED`.

    Most questions are answered by searching the listing, so that Python handles only the entries that matter.
    """

    def __init__(self, git: GitRunner, content: bytes | None) -> None:
        self._git = git
        self.content = content  # of the index file, if there is one

    @cached_property
    def _listing(self) -> bytes:
        """The entries, sorted by path, with a NUL before each and after the last."""
        if self.content is None:
            return b"\0"
        is_split = any(name.startswith("sharedindex.") for name in os.listdir(self._git.layout.git_dir))
        with self._git.other_index(self.content):
            listing = b"\0" + self._git.run("ls-files", "-z", "--stage", "-v")
            if is_split or not self.content.startswith(_VERSION_2):
                return self._with_intended_marked(listing)
            return listing

    def _with_intended_marked(self, listing: bytes) -> bytes:
        if not (empty := [os.fsdecode(path) for _, path in _EMPTY_FILE.findall(listing)]):
            return listing
        options = ("--cached", "--ita-invisible-in-index", "--name-only", "-z", self._git.empty_tree())
        staged = set(self._git.run("diff-index", *options, "--", *narrowed_to(empty)).split(b"\0"))
        mark = f"\0{INTENDED}".encode()
        return _EMPTY_FILE.sub(lambda found: found[0] if found[2] in staged else mark + found[1], listing)

    @cached_property
    def _entries(self) -> list[bytes]:
        return self._listing.split(b"\0")[1:-1]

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
        return os.fsdecode(b"".join(_PATH.findall(self._listing))).split("\0")[:-1]

    def paths_marked(self, marks: str) -> set[str]:
        entries = (entry for mark in marks for entry in self._entries_with(f"\0{mark} ", self._listing))
        return {os.fsdecode(_path_of(entry)) for entry in entries}

    def unmerged_paths(self) -> set[str]:
        entries = (entry for stage in "123" for entry in self._entries_with(f" {stage}\t", self._listing))
        rows = (os.fsdecode(entry).partition("\t") for entry in entries)
        return {path for about, _, path in rows if not about.endswith(" 0")}

    def paths_containing(self, words: Iterable[str]) -> set[str]:
        """Return the paths that contain one of these ASCII words, in upper or lower case."""
        in_lower_case = self._listing.lower()
        entries = (entry for word in words for entry in self._entries_with(word.lower(), in_lower_case))
        return {os.fsdecode(_path_of(entry)) for entry in entries}

    def _entries_with(self, text: str, searched: bytes) -> Iterator[bytes]:
        """Yield each entry in which `text` ends. `searched` is the listing, perhaps in lower case."""
        end = 0
        while (found := searched.find(text.encode(), end)) >= 0:
            start = searched.rfind(b"\0", 0, found + len(text)) + 1
            end = searched.index(b"\0", start)
            yield self._listing[start:end]

    def paths_differing_from(self, other: "Index") -> set[str]:
        if self.content == other.content or self._listing == other._listing:
            return set()
        return {os.fsdecode(_path_of(entry)) for entry in set(self._entries).symmetric_difference(other._entries)}
