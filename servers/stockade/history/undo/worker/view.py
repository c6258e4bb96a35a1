"""The disk as it would be after an undo: a tree of what has been looked at, with what is planned laid over it."""

import os
from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from stockade.history.undo.worker.versions import Version, on_disk
from stockade.history.worker import disk
from stockade.history.worker.entries import State, is_folder
from stockade_policy.paths import join

PARKED = "/\0"  # a folder of the view alone, for what is on its way


class Node(Struct, eq=False):
    version: Version | None
    origin: str = ""  # the entry on the disk that this one is, or is an edit of. It goes along in a move.
    children: dict[str, "Node"] = {}
    is_listed: bool = False  # `children` has all that is in it

    @property
    def is_folder(self) -> bool:
        return bool(self.version and is_folder(self.version.state))


def made_folder() -> Version:
    """For one of which nothing is known. It may have been private."""
    return Version(State("folder", 0o700), lambda: None)


class View:
    """Looking at a path that cannot be seen raises PermissionError."""

    def __init__(self) -> None:
        self.on_disk = cache(on_disk)
        self._removed: set[str] = set()  # origins that no node has any more
        self.root = Node(made_folder(), "/", {PARKED[1:]: Node(made_folder())})

    def child(self, node: Node, name: str) -> Node:
        if name not in node.children:
            place = join(node.origin, name)
            found = self.on_disk(place) if node.origin and node.is_folder and not node.is_listed else None
            node.children[name] = Node(found, place if found else "")
        return node.children[name]

    def node(self, path: str) -> Node:
        node = self.root
        for name in path.split("/")[1:]:
            node = node.children.get(name) or self.child(node, name)
        return node

    def get(self, path: str) -> Version | None:
        return self.node(path).version if path != "/" else self.root.version

    def set(self, path: str, version: Version | None) -> None:
        node = self.node(path)
        if not (version and node.version and version.state.kind == node.version.state.kind):
            self._removed.add(node.origin)
            node.origin = ""
            node.children = {}
        node.version = version

    def reuse(self, origin: str, path: str) -> None:
        """If a file was planned to go, it is moved to the path instead, so that it keeps its inode."""
        if origin in self._removed:
            self._removed.remove(origin)
            self.node(path).origin = origin

    def move(self, source: str, target: str) -> None:
        """With all that is in it. What is in the way goes, and folders are made as they are needed."""
        if not (node := self.node(source)).version:
            return
        folder, name = os.path.split(source)
        self._folder(folder).children[name] = Node(None)
        folder, name = os.path.split(target)
        self._folder(folder).children[name] = node

    def _folder(self, path: str) -> Node:
        node = self.root
        for name in filter(None, path.split("/")):
            node = self.child(node, name)
            if not node.is_folder:
                node.version, node.origin, node.children = made_folder(), "", {}
        return node

    def listed(self, node: Node) -> dict[str, Node]:
        """All that is in it."""
        if node.is_folder and node.origin and not node.is_listed:
            for name in disk.names_in(node.origin):
                self.child(node, name)
            node.is_listed = True
        return {name: child for name, child in node.children.items() if child.version}

    def children(self, folder: str) -> list[str]:
        return [join(folder, name) for name in self.listed(self.node(folder))]

    def walk(self, top: str) -> Iterator[tuple[str, Version]]:
        """It and all that is below it, each folder before what it holds."""
        waiting = [(top, self.node(top))]
        while waiting:
            path, node = waiting.pop()
            if node.version:
                yield path, node.version
                waiting += [(f"{path}/{name}", child) for name, child in self.listed(node).items()]
