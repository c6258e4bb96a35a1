"""Turning what an undo has planned into the entries that bring the disk to that state."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stockade.history.undo.worker.versions import Comparer, Version
from stockade.history.undo.worker.view import PARKED, Node, View
from stockade.history.worker import digests
from stockade.history.worker.entries import Entry, State, is_folder
from stockade.history.worker.store import History
from stockade_policy.paths import join, upwards

NOT_KEPT = "the history no longer keeps it"


class Planned(NamedTuple):
    entry: Entry
    version: Version | None  # the new version, or None for a removal or a move


class Difference:
    """The entries for two landings.

    `first` edits things that are to be moved, where they are now. `second` does the rest.
    """

    def __init__(self, view: View, history: History, compare: Comparer) -> None:
        self._view = view
        self._history = history
        self._compare = compare
        self.first: list[Planned] = []
        self.second: list[Planned] = []
        self.left: dict[str, str] = {}
        moved = self._find_moved()
        self._moved = {node.origin for _, node in moved}  # the present paths of the things to be moved
        self._compare_trees()
        if self._first_is_in_the_way():
            # Start again: create anew each folder that something is moved into or out of, and move its entries one by
            # one.
            self.first, self.second, self._moved = [], [], set()
            ends = (end for path, node in moved for end in (path, node.origin))
            holding_others = {above for end in ends for above in _above(end)}
            for path, node in moved:
                self._take_apart(node, holding_others, path)
            self._compare_trees()

    def _first_is_in_the_way(self) -> bool:
        """Return whether the first landing needs the name of something still to be moved, or removes a folder that
        holds such a thing.
        """
        holding = {above for origin in self._moved for above in _above(origin)}
        return any(
            (not entry.before and entry.path in self._moved) or (entry.path in holding and not is_folder(entry.after))
            for entry, _ in self.first
        )

    def _find_moved(self) -> list[tuple[str, Node]]:
        found = []
        waiting = [("/", self._view.root)]
        while waiting:
            path, node = waiting.pop()
            for name, child in node.children.items():
                unmoved_origin = join(node.origin, name) if node.origin else ""
                if child.version and child.origin and child.origin != unmoved_origin:
                    found.append((join(path, name), child))
                if child.children:
                    waiting.append((join(path, name), child))
        return found

    def _take_apart(self, top: Node, holding_others: set[str], top_path: str) -> None:
        """Plan a moved tree as new folders, down to the entries that can be moved whole."""
        waiting = [(top_path, top)]
        while waiting:
            path, node = waiting.pop()
            if not node.origin or not node.version:
                continue
            if not node.is_folder or (path not in holding_others and node.origin not in holding_others):
                self._moved.add(node.origin)
                continue
            waiting += [(join(path, name), child) for name, child in self._view.listed(node).items()]
            node.version = Version(replace(node.version.state, attributes=node.version.attributes()), lambda: None)
            node.origin = ""

    def _present(self, path: str) -> Version | None:
        """Return what is at the path on the disk once the moved things have left."""
        return None if path in self._moved else self._view.on_disk(path)

    def _compare_trees(self) -> None:
        """Walk the view and the disk together, and add an entry to one of the landings wherever they differ."""
        tops = {f"/{name}": node for name, node in self._view.root.children.items()}
        waiting = [
            (path, path, node, self._present(path), self.second) for path, node in tops.items() if path != PARKED
        ]
        while waiting:
            # Inside something that is moved, `path` is the present path and `final` the path after the move. `into` is
            # the landing that gets the entries.
            final, path, node, present, into = waiting.pop()
            if node.version and node.origin in self._moved:
                if not (source := self._view.on_disk(node.origin)):
                    continue
                self.second.append(Planned(Entry(node.origin, source.state, None, moved_to=final), None))
                into += self._removal_entries(path, present)
                path, present, into = node.origin, source, self.first
            version = self._version_to_create(path, node.version, present)
            if version is present:
                if version is not node.version and not (node.is_folder and present and is_folder(present.state)):
                    continue
            elif version and present and is_folder(version.state) and is_folder(present.state):
                into.append(Planned(Entry(path, present.state, version.state), version))
            else:
                into.append(Planned(Entry(path, _state(present), _state(version)), version))
                into += list(self._removal_entries(path, present))[1:]  # what a replaced folder holds
                present = None
            if not node.is_folder:
                continue
            names = set(node.children)
            if present and node.origin != path:  # the folder there stays, but not what is in it
                names.update(self._view.listed(Node(present, path)))
            for name in names:
                inner = join(path, name)
                child = node.children.get(name) or Node(None)
                inner_present = self._present(inner) if present else None
                waiting.append((join(final, name), inner, child, inner_present, into))

    def _removal_entries(self, top: str, present: Version | None) -> Iterator[Planned]:
        """Yield the entries that remove `top` and all that is in it, its own entry first."""
        waiting = [(top, present)]
        while waiting:
            path, version = waiting.pop()
            if version:
                yield Planned(Entry(path, version.state, None), None)
                inside = (join(path, name) for name in self._view.listed(Node(version, path)))
                waiting += [(inner, self._present(inner)) for inner in inside]

    def _version_to_create(self, path: str, version: Version | None, present: Version | None) -> Version | None:
        """Return the version to create at the path.

        Return `present` itself if nothing needs to be done, or if nothing can be.
        """
        if version is present or not version:
            return version
        is_alike = self._compare.same(present, version)
        if present and is_alike and have_same_rights(present, version):
            return present
        if version.state.kind != "file":
            return version
        content = version.content()
        if content is None and present and is_alike:
            return replace(version, content=present.content, key=b"", pieces=None)
        if content is None or not _is_intact(version, content):
            self.left[path] = NOT_KEPT
            return present
        if version.pieces or not (present or isinstance(content, bytes)):
            return version
        return replace(version, state=replace(version.state, mtime=time.time_ns()))  # so that a build tool notices


def _state(version: Version | None) -> State | None:
    return version.state if version else None


def _above(path: str) -> list[str]:
    return list(upwards(path))[1:]


def have_same_rights(present: Version, version: Version) -> bool:
    wanted = version.state.attributes
    return present.state.mode == version.state.mode and (wanted is None or wanted == present.attributes())


def _is_intact(version: Version, content: bytes | str) -> bool:
    """Return whether the kept content still has its recorded hash.

    A file that is kept as its inode and has other names is not checked: writes through those names change it, as they
    would have if it had stayed in place.
    """
    digest = version.state.digest
    if not digest or version.pieces or (version.key != digest and version.state.links > 1):
        return True
    return digest == (digests.of_bytes(content) if isinstance(content, bytes) else digests.of_file(content))
