"""A change is a flat list of entries: for each path, what was there and what is there now."""

import os
import stat
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from stockade.calls.text import encodable, one_line
from stockade.calls.tool import Changed
from stockade_policy.paths import below, within

MAX_LOGGED = 20

Kind = Literal["file", "folder", "link", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class State(Struct, frozen=True, array_like=True, gc=False):
    kind: Kind
    mode: int
    size: int = 0
    mtime: int = 0  # nanoseconds since 1970
    inode: int = 0
    target: bytes = b""  # of a link


def state_from(status: os.stat_result, target: bytes = b"") -> State:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    if kind == "folder":  # its size and time follow from its entries
        return State(kind, stat.S_IMODE(status.st_mode), inode=status.st_ino)
    return State(kind, stat.S_IMODE(status.st_mode), status.st_size, status.st_mtime_ns, status.st_ino, target)


def is_folder(state: State | None) -> bool:
    return state is not None and state.kind == "folder"


def file_size(state: State | None) -> int | None:
    """None for all but a file."""
    return state.size if state and state.kind == "file" else None


class Entry(Struct, gc=False):
    path: str
    before: State | None
    after: State | None
    old: bytes | None = None  # a file's content before, unless it is `kept`
    new: bytes | None = None  # and after, where that is small; it serves for merges and diffs
    kept: str = ""  # where the old content lies, below the history's `kept` folder
    moved_to: str = ""  # the path was renamed, with all that is below it
    appended: bool = False  # `new` is only what was added to the end


class Item(Struct, frozen=True, array_like=True):
    """One line of a summary."""

    verb: str
    path: str
    files: int | None = None  # for a folder that came or went whole
    to: str = ""


def verb_for(entry: Entry) -> str:
    if entry.moved_to:
        return "moved"
    if not entry.before:
        return "added"
    return "changed" if entry.after else "deleted"


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Each folder right before all that is in it."""
    return sorted(entries, key=lambda entry: entry.path.replace("/", "\0"))


def grouped(entries: list[Entry]) -> list[tuple[Entry, list[Entry]]]:
    """From entries in order: each that stands alone, with those that come or go as a part of it."""
    groups: list[tuple[Entry, list[Entry]]] = []
    prefix = None
    for entry in entries:
        if prefix and entry.path.startswith(prefix):
            groups[-1][1].append(entry)
        else:
            groups.append((entry, []))
            prefix = f"{entry.path}/" if is_folder(entry.before) != is_folder(entry.after) else None
    return groups


def summary(entries: list[Entry]) -> list[Item]:
    items = []
    for entry, inner in grouped(entries):
        files = None
        if is_folder(entry.before) != is_folder(entry.after) and not entry.moved_to:
            files = sum(not is_folder(each.before or each.after) for each in inner)
        items.append(Item(verb_for(entry), entry.path, files, entry.moved_to))
    return items


def short(path: str, start: str) -> str:
    return one_line(encodable(below(path, start) or "." if within(path, start) else path))


def describe(item: Item, start: str) -> str:
    """With paths as seen from `start`."""
    text = f"{item.verb} {short(item.path, start)}"
    if item.to:
        return f"{text} to {short(item.to, start)}"
    if item.files is None:
        return text
    return f"{text}/ ({item.files} {'file' if item.files == 1 else 'files'})"


def for_log(change: str, items: list[Item], commits: Iterable[str] = ()) -> Changed:
    paths = [path for item in items for path in (item.path, item.to) if path]
    return Changed(change, tuple(map(encodable, paths[:MAX_LOGGED])), len(paths), tuple(commits))
