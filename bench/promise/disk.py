"""Snapshots of everything that the person owns."""

import os
import stat
from typing import NamedTuple


class Entry(NamedTuple):
    kind: str  # file, folder, link or other
    content: bytes = b""
    executable: bool = False


def read_entry(path):
    mode = os.lstat(path).st_mode
    if stat.S_ISDIR(mode):
        return Entry("folder")
    if stat.S_ISLNK(mode):
        return Entry("link", os.fsencode(os.readlink(path)))
    if not stat.S_ISREG(mode):
        return Entry("other")
    with open(path, "rb", buffering=0) as file:
        return Entry("file", file.read(), bool(mode & stat.S_IXUSR))


def snapshot(world):
    """Each entry by its path below the world's root. Links are not followed."""
    root = str(world.root)
    entries = {}
    waiting = ["project", "notes", "outside", "remote.git", "home/.gitconfig"]
    while waiting:
        name = waiting.pop()
        path = f"{root}/{name}"
        try:
            entries[name] = read_entry(path)
            if entries[name].kind == "folder":
                waiting += [f"{name}/{child}" for child in os.listdir(path)]
        except FileNotFoundError:
            continue
    return entries


def differences(before, after):
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))


def within(name, folder):
    return name == folder or name.startswith(folder + "/")
