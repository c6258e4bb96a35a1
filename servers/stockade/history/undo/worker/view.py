"""The disk as it would be after an undo: a tree of what has been looked at, with what is planned laid over it."""

import os
from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from stockade.history.undo.worker.versions import Version, on_disk
from stockade.history.worker import disk
from stockade.history.worker.entries import State, is_folder
from stockade_policy.paths import join

PARKED = "/\0"  # a folder that exists only in the view, for things that are in the middle of a move


class Node(Struct, eq=False):
    version: Version | None
    origin: str = ""  # the path on the disk that this node is, or is an edit of; it stays the same in a move
    children: dict[str, "Node"] = {}
    is_listed: bool = False  # `children` has every entry of the folder

    @property
    def is_folder(self) -> bool:
        return bool(self.version and is_folder(self.version.state))


def unknown_folder() -> Version:
    """Return a version for a folder of which nothing is known. It is private, since the original may have been."""
    return Version(State("folder", 0o700), lambda: None)


class View:
    """Looking at a path that may not be read raises `PermissionError`."""

    def __init__(self) -> None:
        self.on_disk = cache(on_disk)
        self._removed: set[str] = set()  # origins that no node has any more
        self.root = Node(unknown_folder(), "/", {PARKED[1:]: Node(unknown_folder())})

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
        """If the file at `origin` was planned to be removed, move it to `path` instead, so that it keeps its inode."""
        if origin in self._removed:
            self._removed.remove(origin)
            self.node(path).origin = origin

    def move(self, source: str, target: str) -> None:
        """Move a node with all that is in it. Replace whatever is in the way, and create folders as they are needed."""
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
                node.version, node.origin, node.children = unknown_folder(), "", {}
        return node

    def listed(self, node: Node) -> dict[str, Node]:
        """Return every entry in a folder's node, by name."""
        if node.is_folder and node.origin and not node.is_listed:
            for name in disk.names_in(node.origin):
                self.child(node, name)
            node.is_listed = True
        return {name: child for name, child in node.children.items() if child.version}

    def children(self, folder: str) -> list[str]:
        return [join(folder, name) for name in self.listed(self.node(folder))]

    def walk(self, top: str) -> Iterator[tuple[str, Version]]:
        """Yield `top` and all that is below it, each folder before its contents."""
        waiting = [(top, self.node(top))]
        while waiting:
            path, node = waiting.pop()
            if node.version:
                yield path, node.version
                waiting += [(f"{path}/{name}", child) for name, child in self.listed(node).items()]
