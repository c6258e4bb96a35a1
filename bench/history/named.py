"""What the output of an undo names as left."""

import os
import re

from promise.disk import within

_LEFT = re.compile(r"^    leave +(.*)$", re.MULTILINE)
_MORE = re.compile(r"^    leave .*\n    and (\d+) more$", re.MULTILINE)


def _spellings(name):
    """A byte that is not UTF-8 is shown as an escape or as the replacement character."""
    for text in (name, os.fsencode(name).decode(errors="replace")):
        yield "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


class Named:
    def __init__(self, output, project, events):
        outcome = output.rpartition("These were left as they are:")[2]
        self._lines = [line.removeprefix(f"{project}/") for line in _LEFT.findall(outcome)]
        self._events = events
        self.more = sum(map(int, _MORE.findall(outcome)))

    def __bool__(self):
        return bool(self._lines)

    def reasons(self):
        """Without the paths and ids in them."""
        return {re.sub(r"(^|\s)/.*|[0-9a-f]{8,}", "...", line.rpartition(": ")[2])[:70] for line in self._lines}

    def _has(self, name, *endings):
        starts = tuple(spelling + ending for spelling in _spellings(name) for ending in endings)
        return any(line.startswith(starts) for line in self._lines)

    def _has_path(self, name, *endings):
        while name:
            if self._has(name, *endings):
                return True
            name = os.path.dirname(name)
        return False

    def _later_names(self, name):
        """A file is named by where it was when its change was met, and may have been moved back after that."""
        yield name
        for event in self._events:
            if event.move and within(name, event.move[0]):
                name = event.move[1] + name.removeprefix(event.move[0])
                yield name

    def covers(self, key):
        kind, name = key
        names = list(self._later_names(name)) if kind == "path" else [name]
        for event in self._events:
            if self._has(event.tool, " in ") and any((kind, each) in event.keys for each in names):
                return True  # the whole call was left
        if kind == "path":
            return any(self._has_path(each, ": ", "/: ") for each in names)
        if self._has(".git", ": "):
            return True
        if kind == "index":
            return self._has_path(name, " in the index") or self._has("the index", " ", ":")
        if kind == "ref":
            return self._has(name, " in ", ": ")
        return self._has("stash", " ", ":")
