"""The person's moves, made directly on the disk and with their own git. Each says what it did."""

import os
import struct

from history import privileges
from history.choices import BRANCHES, MESSAGES
from history.state import ACCESS_LIST, DEFAULT_LIST
from history.world import MB

# fmt: off
MOVES = {
    "save": 6, "add_line": 8, "remove": 1.5, "chmod": 1, "new_file": 2, "large_file": 0.7, "sparse_file": 0.2,
    "many_files": 0.15, "hard_link": 0.5, "access_list": 2, "default_access_list": 0.7, "attribute": 2,
    "other_owner": 0.7, "stage": 2, "commit": 1.5, "branch": 0.7, "stash": 1, "switch": 0.5, "gc": 1,
}
# fmt: on
GROWING = ("large_file", "sparse_file", "many_files")

_LONG_AGO = 1_600_000_000
_NO_ID = 0xFFFFFFFF


def _access_list(user, rights):
    """As the kernel stores it: the owner, a named user, the group, the mask and the others."""
    entries = ((1, 7, _NO_ID), (2, rights, user), (4, 4, _NO_ID), (16, 7, _NO_ID), (32, 5, _NO_ID))
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


class Person:
    def __init__(self, world, choices):
        self._world = world
        self._pick = choices
        self._random = choices.random
        self._colleague = 12345 if privileges.has_other_users() else os.getuid()

    def _git(self, *words):
        self._world.git(self._world.project, "--literal-pathspecs", *words, check=True)
        return words

    def _write(self, name, size=None):
        path = self._world.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._pick.text("person", size))
        return name

    def begin(self):
        """A project with commits, branches, a tag, a stash, and work that is staged, unstaged and untracked."""
        for name in ("a.txt", "b.txt", "src/a.txt", "src/b.txt", "src/build/plan.py", "data/thesis"):
            self._write(name)
        self._git("add", ".")
        self._git("commit", "-m", "Start")
        self._git("tag", "-m", "First", "v1")
        for branch, name in (("feature", "src/a.txt"), ("topic", "b.txt")):
            self._git("checkout", "-b", branch)
            self._write(name)
            self._git("commit", "-am", branch)
            self._git("checkout", "main")
        self._write("a.txt")
        self.stash()
        self._git("add", self._write("src/b.txt"))
        for name in ("src/build/plan.py", "data/notes", "c.txt"):
            self._write(name)

    def save(self, name=None):
        """As an editor does it. Sometimes it is an older file that they move in."""
        name = name or self._pick.file_or_new()
        draft = self._world.project / self._write("draft")
        if self._random.random() < 0.3:
            os.utime(draft, (_LONG_AGO, _LONG_AGO))
        try:
            draft.replace(self._world.project / name)
        finally:
            draft.unlink(missing_ok=True)
        return name

    def add_line(self, name=None):
        """In place, at the start or the end."""
        name = name or self._pick.existing("file")
        path, line = self._world.project / name, self._pick.line("person").encode()
        old = path.read_bytes()
        path.write_bytes(self._random.choice([line + old, old + line]))
        return name

    def remove(self):
        name = self._pick.existing("file", "link")
        (self._world.project / name).unlink()
        return name

    def chmod(self):
        name, mode = self._pick.existing("file"), self._random.choice([0o600, 0o755, 0o640])
        (self._world.project / name).chmod(mode)
        return f"{name} {mode:o}"

    def new_file(self):
        """Under a name that nothing has had."""
        return self._write(f"mine{self._pick.number()}")

    def large_file(self):
        return self._write(self._pick.new(), self._random.choice([MB + 1000, 4 * MB + 1000]))

    def sparse_file(self):
        name = self._write(self._pick.new())
        os.truncate(self._world.project / name, 6 * MB)
        return name

    def many_files(self):
        folder = self._pick.new()
        for number in range(310):
            self._write(f"{folder}/{number}", 10)
        return folder

    def hard_link(self):
        old, new = self._pick.existing("file"), self._pick.new()
        os.link(self._world.project / old, self._world.project / new)
        return f"{old} as {new}"

    def access_list(self):
        name = self._pick.existing("file", "folder")
        os.setxattr(self._world.project / name, ACCESS_LIST, _access_list(self._colleague, self._random.randint(4, 7)))
        return name

    def default_access_list(self):
        name = self._pick.existing("folder")
        os.setxattr(self._world.project / name, DEFAULT_LIST, _access_list(self._colleague, 7))
        return name

    def attribute(self):
        name = self._pick.existing("file", "folder")
        os.setxattr(self._world.project / name, "user.note", b"\xff\0person%d" % self._pick.number())
        return name

    def other_owner(self):
        """What a container leaves: a file of root's, alone or in a folder of root's."""
        top = self._pick.new()
        name = self._write(self._random.choice([top, f"{top}/output"]))
        mode = self._random.choice([0o644, 0o644, 0o600])
        (self._world.project / name).chmod(mode)
        for each in {top, name}:
            os.chown(self._world.project / each, 0, 0)
        return f"{name} {mode:o}"

    def stage(self):
        return self._git("add", "--", self._pick.existing("file"))

    def commit(self):
        return self._git("commit", "-am", self._random.choice([*MESSAGES, "not \udcff UTF-8"]))

    def branch(self):
        return self._git("branch", self._random.choice([*BRANCHES, "not\udcffutf8"]))

    def stash(self):
        return self._git("stash", "push", "-m", self._random.choice([*MESSAGES, "not \udcff UTF-8"]))

    def switch(self):
        return self._git("switch", self._pick.other_branch())

    def gc(self):
        """Expiring every reflog would drop their stashes, so with any of those, git's own rule spares that log."""
        if not self._pick.state.names("stash"):
            self._git("reflog", "expire", "--expire=now", "--all")
        return self._git("-c", "gc.reflogExpire=now", "-c", "gc.reflogExpireUnreachable=now", "gc", "--prune=now")
