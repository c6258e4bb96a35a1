"""Snapshots of everything that the person owns.

They are taken by another process, for two reasons. In a user namespace it can look into closed folders without
changing their modes. And a process that closes a file loses its locks on it, which would harm the person's database.
"""

import os
import pickle
import stat
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

WATCHED = ("project", "notes", "outside", "remote.git", "home/.gitconfig", "home/bin", "home/private")


class Entry(NamedTuple):
    kind: str  # file, folder, link or other
    content: bytes = b""
    mode: int = 0o644


class Observer:
    def __init__(self, root):
        argv = ["unshare", "--user", "--map-root-user", sys.executable, "-I", "-S", __file__, root]
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def snapshot(self):
        """Each entry by its path below the root. Links are not followed."""
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return {name: Entry(*fields) for name, fields in pickle.load(self._process.stdout).items()}  # noqa: S301

    def close(self):
        self._process.communicate()


def differences(before, after):
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))


def within(name, folder):
    return name == folder or name.startswith(folder + "/")


def _read(entries, parent, leaf, name):
    """It works from descriptors, since a path may be too long for the kernel."""
    with suppress(FileNotFoundError):
        status = os.lstat(leaf, dir_fd=parent)
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            entries[name] = "link", os.fsencode(os.readlink(leaf, dir_fd=parent)), mode
        elif stat.S_ISREG(status.st_mode):
            with open(os.open(leaf, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent), "rb", buffering=0) as file:
                entries[name] = "file", file.read(), mode
        elif stat.S_ISDIR(status.st_mode):
            entries[name] = "folder", b"", mode
            folder = os.open(leaf, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            for child in os.listdir(folder):
                _read(entries, folder, child, f"{name}/{child}")
            os.close(folder)
        else:
            entries[name] = "other", b"", mode


def _serve(root):
    top = os.open(root, os.O_DIRECTORY)
    for _ in sys.stdin.buffer:
        entries = {}
        for name in WATCHED:
            _read(entries, top, name, name)
        pickle.dump(entries, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
