"""What the promises are about: every path, index entry, ref and stash of the project, as keys and values.

A key is a kind and a name, such as ("path", "src/a.txt") or ("ref", "refs/heads/main").
"""

import hashlib
import os
import stat
import time
from functools import lru_cache
from typing import NamedTuple

TRANSIT = ".stockade-transit-"
ACCESS_LIST = "system.posix_acl_access"
DEFAULT_LIST = "system.posix_acl_default"
STASH_ORDER = ("order", "stash")

# A file that was changed this recently could change again without getting another change time.
_CLOCK_TICK_NS = 20_000_000


class Entry(NamedTuple):
    kind: str  # file, folder, link or other
    content: bytes
    permissions: tuple  # the mode, and the access control list that goes with it
    attributes: tuple  # user.* and a default access control list

    def __repr__(self):
        content = self.content if len(self.content) < 100 else self.content[:50] + b"..." + self.content[-40:]
        mode, access_list = self.permissions
        return f"<{self.kind} {mode:o} {access_list.hex()} {self.attributes} {len(self.content)} {content!r}>"


class State(NamedTuple):
    values: dict
    objects: frozenset  # those that the index, HEAD, a ref or a stash leads to
    leftovers: tuple  # transit folders and git's locks

    def names(self, kind):
        return sorted(name for each, name in self.values if each == kind)

    def entries(self):
        return {name: value for (kind, name), value in self.values.items() if kind == "path"}

    def files(self):
        return {name: entry.content for name, entry in self.entries().items() if entry.kind == "file"}


@lru_cache(maxsize=2000)
def blob_id(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()


class Reader:
    def __init__(self, world):
        self._world = world
        self._seen = {}  # entries by their status
        self._git_files = None
        self._git_state = None

    def read(self):
        entries, leftovers = {}, []
        self._read_folder(os.open(self._world.project, os.O_DIRECTORY), "", entries, leftovers)
        git_files = {name: entries.pop(name) for name in list(entries) if name.partition("/")[0] == ".git"}
        if git_files != self._git_files:
            self._git_files, self._git_state = git_files, self._read_git(git_files)
        values, objects = self._git_state
        leftovers += [name for name in git_files if name.endswith(".lock")]
        return State({("path", name): entry for name, entry in entries.items()} | values, objects, tuple(leftovers))

    def _read_folder(self, folder, prefix, entries, leftovers):
        """It works from descriptors, since a path may be too long for the kernel."""
        try:
            for leaf in os.listdir(folder):
                name = prefix + leaf
                if leaf.startswith(TRANSIT):
                    leftovers.append(name)
                elif name != ".git/objects":
                    entries[name] = self._entry(folder, leaf)
                    if entries[name].kind == "folder":
                        self._read_folder(os.open(leaf, os.O_DIRECTORY, dir_fd=folder), f"{name}/", entries, leftovers)
        finally:
            os.close(folder)

    def _entry(self, folder, leaf):
        status = os.lstat(leaf, dir_fd=folder)
        identity = status.st_ino, status.st_ctime_ns
        if identity in self._seen:
            return self._seen[identity]
        is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
        entry = _read_entry(folder, leaf, status.st_mode)
        if is_settled:
            self._seen[identity] = entry
        return entry

    def _read_git(self, git_files):
        def lines(*words, end="\n"):
            return os.fsdecode(self._world.git(self._world.project, *words).stdout).split(end)[:-1]

        def text(name):
            return os.fsdecode(git_files[f".git/{name}"].content) if f".git/{name}" in git_files else ""

        values = {("ref", name): text(name).strip() for name in ("HEAD", "MERGE_HEAD") if text(name)}
        for line in lines("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/tags"):
            target, _, name = line.partition(" ")
            values["ref", name] = target
        staged = []
        for line in lines("ls-files", "--stage", "-z", end="\0"):
            version, _, name = line.partition("\t")
            values["index", name] = (*values.get(("index", name), ()), version)
            staged.append(version.split()[1])
        stashes = [(line.split(" ")[1], line.partition("\t")[2]) for line in text("logs/refs/stash").split("\n")[:-1]]
        values |= {("stash", commit): message for commit, message in stashes}
        commits = tuple(commit for commit, _ in stashes)
        if commits:
            values[STASH_ORDER] = commits
        starts = ["--branches", "--tags", "HEAD", *commits]
        objects = lines("rev-list", "--objects", "--no-object-names", "--ignore-missing", *starts, "--")
        return values, frozenset(objects + staged)


def _read_entry(folder, leaf, mode):
    if stat.S_ISLNK(mode):
        return Entry("link", os.fsencode(os.readlink(leaf, dir_fd=folder)), (0o777, b""), ())
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        return Entry("other", b"", (stat.S_IMODE(mode), b""), ())
    fd = os.open(leaf, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
    try:
        names = [name for name in sorted(os.listxattr(fd)) if name.startswith(("user.", "system.posix_acl_"))]
        attributes = {name: os.getxattr(fd, name) for name in names}
        permissions = stat.S_IMODE(mode), attributes.pop(ACCESS_LIST, b"")
        if stat.S_ISDIR(mode):
            return Entry("folder", b"", permissions, tuple(attributes.items()))
        with open(fd, "rb", buffering=0, closefd=False) as file:
            return Entry("file", file.read(), permissions, tuple(attributes.items()))
    finally:
        os.close(fd)
