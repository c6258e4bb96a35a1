"""Recognises a git directory under any name, and finds the git directory that a work tree points to."""

import os
import re
import stat
from collections.abc import Callable, Collection
from contextlib import suppress

from stockade_policy.paths import join, upwards

MARKERS = ("HEAD", "objects", "refs", "commondir")
MAX_BYTES = 4 << 20

_HEAD = re.compile(rb"(ref:\s*)?refs/|[0-9a-fA-F]{40}")


def exists(path: str, folder: int | None = None) -> bool:
    """Like `lexists`, but quick for a name that is missing."""
    return os.access(path, os.F_OK, dir_fd=folder, effective_ids=True, follow_symlinks=False)


def has_markers(has: Callable[[str], bool]) -> bool:
    """Whether a folder has the entries of a git directory. `has` says whether it has an entry of a given name.

    Git also checks their content. Only names count here, so the model cannot make the names first and add the content
    later.
    """
    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def is_git_directory(path: str) -> bool:
    return has_markers(lambda name: exists(join(path, name)))


def read_small(path: str) -> bytes:
    """Return the start of a regular file, or no bytes for anything else.

    A FIFO in its place does not block the reader.
    """
    with suppress(OSError, ValueError):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode):
                return os.read(fd, min(status.st_size, MAX_BYTES))
        finally:
            os.close(fd)
    return b""


def pointer_in(data: bytes) -> str:
    """The path in a file such as `commondir`, as git reads it."""
    return os.fsdecode(data[: 1 << 16]).partition("\0")[0].rstrip("\r\n")


def git_dir_named(top: str, dot_git: bytes) -> str:
    """Where a work tree's `.git` leads, given its content if it is a file."""
    pointer = pointer_in(dot_git)
    return os.path.join(top, pointer.removeprefix("gitdir: ") if pointer.startswith("gitdir: ") else ".git")


def is_listing_of_git_directory(names: Collection[str]) -> bool:
    return has_markers(names.__contains__)


def would_complete(folder: str, arriving: Collection[str]) -> bool:
    """Whether these new names would make the folder a git directory. Some file systems ignore case."""
    new = {name.lower() for name in arriving}
    if new.isdisjoint(map(str.lower, MARKERS)):
        return False
    return has_markers(lambda name: name.lower() in new or exists(join(folder, name)))


def is_head(path: str, content: bytes) -> bool:
    """Whether git would take this file, or a link with this text, for the HEAD of a git directory.

    The model may not create such a file. The other parts of a git directory could wait in a commit or a stash, until
    the person's own git checks them out.
    """
    return names_head(path) and bool(_HEAD.match(content))


def names_head(path: str) -> bool:
    return path[-5:].lower() == "/head"


def top_of(folder: str) -> str | None:
    """Return the top of the work tree that holds the folder, if there is one."""
    return next((above for above in upwards(folder) if exists(join(above, ".git"))), None)
