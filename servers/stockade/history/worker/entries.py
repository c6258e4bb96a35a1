"""A change is a flat list of entries: for each path, what was there and what is there now."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from typing import Literal

from msgspec import Struct

from stockade.calls.text import encodable, one_line
from stockade.calls.tool import Changed
from stockade_policy.paths import below, within

MAX_LOGGED_PATHS = 20

# Who made a version. Any other maker is positive, and is the number of a change: the model derived the version from
# something of the person's, and the history keeps the person's original with that change.
PERSON = 0
AGENT = -1  # one of the agent's tools wrote the version, but it may be the person's only copy
MODEL_ALONE = -2  # the model wrote the version, from nothing of the person's

Kind = Literal["file", "folder", "link", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
Attributes = tuple[tuple[bytes, bytes], ...]  # extended attributes and access control lists, sorted by name


class State(Struct, frozen=True, array_like=True, gc=False):
    kind: Kind
    mode: int
    size: int = 0
    mtime: int = 0  # nanoseconds since 1970
    inode: int = 0
    target: bytes = b""  # of a link; for a pipe, a socket or a device, its letter as `ls -l` shows it
    ctime: int = 0  # 0 if it is not known
    used: int = 0  # the bytes that it takes up on the disk
    links: int = 1
    is_foreign: bool = False  # its owner or group is one that a sandbox cannot give to a new file
    # The history adds these two when it examines a path.
    digest: bytes = b""
    attributes: Attributes | None = None


@cache
def _our_ids() -> tuple[int, int]:
    """Looked up on first use, since a sandbox can give a worker other ids than it had at its imports."""
    return os.geteuid(), os.getegid()


def state_from(status: os.stat_result, target: bytes = b"") -> State:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    mode = stat.S_IMODE(status.st_mode)
    is_foreign = (status.st_uid, status.st_gid) != _our_ids()
    if kind == "folder":  # a folder's size and times are left out, since they follow from its entries
        return State(kind, mode, inode=status.st_ino, is_foreign=is_foreign)
    if kind == "other":
        target = stat.filemode(status.st_mode)[0].encode()
    return State(
        kind,
        mode,
        size=status.st_size,
        mtime=status.st_mtime_ns,
        inode=status.st_ino,
        target=target,
        ctime=status.st_ctime_ns,
        used=status.st_blocks * 512,
        links=status.st_nlink,
        is_foreign=is_foreign,
    )


def is_derived(maker: int) -> bool:
    """Return whether the maker is a change's number: the model made the version from something of the person's."""
    return maker > 0


def looks_the_same(one: State | None, other: State | None) -> bool:
    """Compare two states by the metadata that a rename preserves.

    A match does not prove that the contents are equal.
    """
    if not one or not other:
        return one is other
    if (one.kind, one.inode, one.size, one.mtime) != (other.kind, other.inode, other.size, other.mtime):
        return False
    return one.kind == "folder" or one.mode == other.mode


def is_folder(state: State | None) -> bool:
    return state is not None and state.kind == "folder"


class Entry(Struct, gc=False):
    path: str
    before: State | None
    after: State | None
    moved_to: str = ""  # the path was renamed, with all that is below it
    appended: bool = False  # `new` is only what was added to the end
    old: bytes = b""  # the key under which the history keeps what was there
    new: bytes = b""  # the key of what is there now, which the history keeps for merges and diffs if it is small
    maker: int = PERSON  # who made what was there
    is_vouched_for: bool = False  # the new version counts as the person's, so it may lie at a guarded path


class Item(Struct, frozen=True, array_like=True):
    """One line of a summary."""

    verb: str
    path: str
    files: int | None = None  # the number of files, for a folder that was added or deleted whole
    to: str = ""


def verb_for(entry: Entry) -> str:
    if entry.moved_to:
        return "moved"
    if not entry.before:
        return "added"
    return "changed" if entry.after else "deleted"


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Sort entries so that each folder comes right before all that is in it."""
    return sorted(entries, key=lambda entry: entry.path.replace("/", "\0"))


def grouped(entries: list[Entry]) -> list[tuple[Entry, list[Entry]]]:
    """Pair each entry that lands by itself with the entries that are added or deleted as a part of it.

    The entries must be sorted by `in_order`, and must not include moves.
    """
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
    items = [Item("moved", entry.path, to=entry.moved_to) for entry in entries if entry.moved_to]
    for entry, inner in grouped([entry for entry in entries if not entry.moved_to]):
        files = None
        if is_folder(entry.before) != is_folder(entry.after):
            files = sum(not is_folder(each.before or each.after) for each in inner)
        items.append(Item(verb_for(entry), entry.path, files))
    return items


def display_path(path: str, start: str) -> str:
    """Return the path for display, relative to `start` if it lies within that folder."""
    if within(path, start):
        path = below(path, start) or "."
    return one_line(encodable(path))


def describe(item: Item, start: str) -> str:
    """Return the item as a line of text, with paths relative to `start`."""
    text = f"{item.verb} {display_path(item.path, start)}"
    if item.to:
        return f"{text} to {display_path(item.to, start)}"
    if item.files is None:
        return text
    return f"{text}/ ({item.files} {'file' if item.files == 1 else 'files'})"


def for_log(change: str, items: list[Item], commits: Iterable[str] = ()) -> Changed:
    paths = [path for item in items for path in (item.path, item.to) if path]
    return Changed(change, tuple(map(encodable, paths[:MAX_LOGGED_PATHS])), len(paths), tuple(commits))
