"""`directory_tree`. When the tree does not fit, the top-level folders share the room evenly.

Ignored folders get a little of what the project's own files have left.
"""

import heapq
import os
from collections import deque
from collections.abc import Container, Iterator

import msgspec

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import encodable, lines_of, one_line
from stockade.calls.tool import Reply
from stockade.filesystem.arguments import Tree
from stockade.filesystem.worker import globs
from stockade.filesystem.worker.ignore import Ignores, some_paths
from stockade.filesystem.worker.walk import MAX_DEPTH, visible
from stockade.filesystem.worker.workspace import LIST_FLAGS, Workspace
from stockade_policy.paths import join

IGNORED_CHARS = 1000  # for all ignored folders together


class Node(msgspec.Struct, omit_defaults=True):
    name: str
    type: str
    children: list["Node"] | None = None
    truncated: bool = False  # true until the folder's entries are filled in


Folder = tuple[Node, tuple[str, ...]]  # a folder's node, and the names that lead to it from the top


class Listing(msgspec.Struct):
    nodes: list[Node]
    folders: list[Folder]
    ignored: list[Folder]
    chars: int


_TRUNCATED_MARK = ',"truncated":true'


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def directory_tree(space: Workspace, args: Tree) -> Reply:
    place = space.locate(args.path, "read")
    top = space.open_directory(place)
    # As in the reference, a pattern with no star matches at any depth.
    excluded = globs.matcher(
        [glob if "*" in glob else f"**/{glob.removeprefix('./')}" for glob in args.exclude_patterns]
    )

    ignores = Ignores(space, place.path)
    levels = min(args.depth or MAX_DEPTH, MAX_DEPTH)
    ignored: list[Folder] = []

    def read(names: tuple[str, ...]) -> Listing:
        fd = os.dup(top)
        try:
            for name in names:
                outer = fd
                fd = os.open(name, LIST_FLAGS, dir_fd=outer)
                os.close(outer)
            prefix = "".join(f"{name}/" for name in names)
            listing = Listing([], [], [], 0)
            path = join(place.path, prefix[:-1])
            folders = []
            for entry in visible(space.files, fd, path):
                name = entry.name
                if args.exclude_patterns and excluded(prefix + name):
                    continue
                shown = name if name.isascii() or name == encodable(name) else one_line(name)
                if entry.is_dir(follow_symlinks=False):
                    node = Node(shown, "directory", children=[], truncated=True)
                    listing.nodes.append(node)
                    listing.folders.append((node, (*names, name)))
                    folders.append(entry)
                else:
                    listing.nodes.append(Node(shown, "file"))
            if folders and len(names) + 1 < levels:
                ignored_names = ignores.ignored_names(fd, path, folders)
                if ignored_names:
                    listing.ignored = [(node, way) for node, way in listing.folders if way[-1] in ignored_names]
                    listing.folders = [(node, way) for node, way in listing.folders if way[-1] not in ignored_names]
        finally:
            os.close(fd)
        listing.chars = len(_json(listing.nodes)) - len("[]")
        return listing

    def breadth_first(first: Folder) -> Iterator[tuple[Node, Listing]]:
        queue = deque([first])
        while queue:
            node, names = queue.popleft()
            if len(names) < levels:
                try:
                    listing = read(names)
                except OSError:
                    continue
                yield node, listing
                queue += listing.folders
                ignored.extend(listing.ignored)

    root = read(())
    room = MAX_REPLY_CHARS.get() - root.chars - len("[]")
    if room < 0:
        return _too_wide(root.nodes, MAX_REPLY_CHARS.get())
    ignored += root.ignored
    room, is_cut = _fill([breadth_first(folder) for folder in root.folders], room)
    _fill([breadth_first(folder) for folder in ignored], min(room, IGNORED_CHARS))
    text = _json(root.nodes)
    if _TRUNCATED_MARK not in text:
        return Reply(text)
    notice = _truncation_notice(_truncated_paths(root.nodes, skip={id(node) for node, _ in ignored}))
    if cut := [join(place.path, "/".join(names)) for node, names in ignored if _truncated_paths([node])]:
        advice = "Call directory_tree on one of them."
        notice = lines_of(notice, f"Left out entries of ignored or dependency folders: {some_paths(cut)}. {advice}")
    return Reply(text, notice, cut="part" if is_cut else "")


def _fill(branches: list[Iterator[tuple[Node, Listing]]], room: int) -> tuple[int, bool]:
    """Fill in folders, always in the branch that would then have used the least room.

    Return the room that is left, and whether any folder did not fit.
    """
    waiting: list[tuple[int, int, Node, Listing]] = []
    ran_out = False

    def offer(index: int, used: int) -> None:
        if step := next(branches[index], None):
            node, listing = step
            heapq.heappush(waiting, (used + listing.chars, index, node, listing))

    for index in range(len(branches)):
        offer(index, 0)
    while waiting:
        used, index, node, listing = heapq.heappop(waiting)
        if listing.chars - len(_TRUNCATED_MARK) <= room:
            room -= listing.chars - len(_TRUNCATED_MARK)
            node.children, node.truncated = listing.nodes, False
            offer(index, used)
        else:
            ran_out = True
    return room, ran_out


def _too_wide(nodes: list[Node], chars: int) -> Reply:
    """Return as many top-level entries as fit, when not all of them do."""
    count = 0
    used = len("[")
    for node in nodes:
        used += len(_json(node)) + len(",")  # the last one is followed by the closing bracket instead
        if used > chars:
            break
        count += 1
    notice = f"Cut: {count} of {len(nodes)} top-level entries are shown. Use list_directory or search_files."
    return Reply(_json(nodes[:count]), notice, cut="part")


def _truncated_paths(nodes: list[Node], skip: Container[int] = ()) -> list[str]:
    paths: list[str] = []
    queue = deque([("", nodes)])
    while queue:
        prefix, children = queue.popleft()
        for node in children:
            if node.children is None or id(node) in skip:
                continue
            if node.truncated:
                paths.append(prefix + node.name)
            elif node.children:
                queue.append((f"{prefix}{node.name}/", node.children))
    return paths


def _truncation_notice(paths: list[str]) -> str:
    if not paths:
        return ""
    return (
        f'Left out the entries of {len(paths)} directories marked "truncated" (too many, too deep or unreadable): '
        f"{one_line(', '.join(paths[:10]))}{', ...' * (len(paths) > 10)}. Call directory_tree on one of them."
    )
