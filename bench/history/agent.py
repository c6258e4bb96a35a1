"""The agent's moves. Each gives one or more calls."""

import os
import re

from history.choices import BRANCHES, LONG_PATH, MESSAGES, TAGS
from history.world import MB
from promise.model import Call

# fmt: off
MOVES = {
    "write": 30, "edit": 14, "append": 10, "append_to_largest": 4, "make_folder": 5, "move": 12, "copy": 6,
    "delete": 14, "write_large": 1, "make_long_paths": 0.4,
    "script": 4, "chmod": 3, "close_folder": 0.5, "look_alike": 1, "copy_look_alike": 1,
    "swap_with_look_alike": 0.7, "sparse_file": 0.4,
    "hard_link": 1, "symlink": 1.5, "access_list": 1, "attribute": 1, "many_files": 0.3, "touch_everything": 0.7,
    "add": 4, "commit": 3, "create_branch": 2, "delete_branch": 2, "nest_branch": 0.5, "tag": 1.5, "stash": 2,
    "unstash": 2, "checkout": 3, "merge": 1.5, "rebase": 0.5, "reset": 1.5, "restore": 1.5,
}
# fmt: on
GROWING = ("copy", "write_large", "sparse_file", "many_files")


def _spelt(name):
    """As the tools take a name that is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _quoted(name):
    return "$'./" + re.sub(r"[^\w./-]", lambda found: f"\\x{ord(found[0]):02x}", _latin(name), flags=re.ASCII) + "'"


def _latin(name):
    return os.fsencode(name).decode("latin-1")


def _file(tool, path, **arguments):
    return Call(tool, {"path": _spelt(path), **arguments})


def _transfer(tool, source, destination):
    return Call(tool, {"source": _spelt(source), "destination": _spelt(destination)})


def _git(tool, **arguments):
    return Call(f"git_{tool}", {"repo_path": ".", **arguments})


def _bash(script, *names):
    return Call("run_command", {"command": ["bash", "-c", script.format(*map(_quoted, names))]})


class Agent:
    def __init__(self, choices):
        self._pick = choices
        self._random = choices.random

    def write(self):
        yield _file("write_file", self._pick.file_or_new(), content=self._pick.text("agent"))

    def write_large(self):
        size = self._random.choice([MB + 1000, 4 * MB + 1000])
        yield _file("write_file", self._pick.file_or_new(), content=self._pick.text("agent", size))

    def edit(self):
        name = self._pick.existing("file")
        lines = self._pick.content(name)[-200:].decode(errors="ignore").splitlines(keepends=True) or ["missing"]
        edit = {"oldText": self._random.choice(lines), "newText": self._pick.line("agent")}
        yield _file("edit_file", name, edits=[edit])

    def append(self):
        yield _file("write_file", self._pick.file_or_new(), content=self._pick.line("agent"), append=True)

    def append_to_largest(self):
        yield _file("write_file", self._pick.largest_file(), content=self._pick.line("agent"), append=True)

    def make_folder(self):
        yield _file("create_directory", self._pick.new())

    def move(self):
        yield _transfer("move_file", self._pick.existing(), self._pick.new())

    def copy(self):
        yield _transfer("copy_file", self._pick.existing(), self._pick.new())

    def delete(self):
        yield _file("delete_file", self._pick.existing(), recursive=True)

    def make_long_paths(self):
        inner, outer = f"inner{self._pick.number()}", f"outer{self._pick.number()}"
        yield _file("create_directory", f"{inner}/{LONG_PATH}")
        yield _transfer("move_file", self._pick.existing("file"), f"{inner}/{LONG_PATH}/file")
        yield _file("create_directory", f"{outer}/{LONG_PATH}")
        yield _transfer("move_file", inner, f"{outer}/{LONG_PATH}/inner")
        if self._random.random() < 0.5:
            yield _file("delete_file", outer, recursive=True)

    def script(self):
        line = self._pick.line("agent").strip()
        scripts = (
            f"echo {line} >> {{0}}; echo {line} > {{2}}; rm -rf {{1}}",
            f"rm -rf {{1}}; echo {line} > {{1}}",
            f"rm {{0}}; mkdir {{0}}; echo {line} > {{0}}/a.txt",
            f"rm -rf {{1}}; mkdir {{1}}; echo {line} > {{1}}/a.txt",
            "mv {1} {2}",
            "mv {0} {2}; mv {1} {0}; mv {2} {1}",
            "sed -i s/agent/AGENT/ {0}",
            ": > {0}",
        )
        yield _bash(self._random.choice(scripts), self._pick.existing("file"), self._pick.existing(), self._pick.new())

    def touch_everything(self):
        """A long landing."""
        line = self._pick.line("agent").strip()
        yield _bash(f'for name in ./* ./*/*; do [ -f "$name" ] && echo {line} >> "$name"; done; true')

    def chmod(self):
        kind = self._random.choice(["file", "file", "folder"])
        modes = ["755", "600", "444", "664", "000"] if kind == "file" else ["700", "775", "555", "1777"]
        yield _bash(f"chmod {self._random.choice(modes)} {{0}}", self._pick.existing(kind))

    def close_folder(self):
        yield _bash("chmod 000 {0}", self._pick.existing("folder"))

    def look_alike(self):
        """Other bytes, with the same size and time."""
        script = "tr a-z b-za < {0} > /tmp/other && touch -r {0} /tmp/other && rm {0} && cp -p /tmp/other {0}"
        for _ in range(self._random.randint(1, 2)):
            yield _bash(script, self._pick.existing("file"))

    def copy_look_alike(self):
        """The copy may also get the inode that was just freed."""
        original, copy = self._pick.existing("file"), f"alike{self._pick.number()}"
        yield _bash("tr a-z b-za < {0} > {1} && touch -r {0} {1}", original, copy)
        yield _file("delete_file", original)
        yield _transfer("copy_file", copy, original)

    def swap_with_look_alike(self):
        """A file takes the name of one that the agent has made with the same size and time, and is then deleted."""
        original, copy = self._pick.existing("file"), f"alike{self._pick.number()}"
        yield _bash("tr a-z b-za < {0} > {1} && touch -r {0} {1}", original, copy)
        yield _transfer("move_file", copy, f"{copy}.old")
        yield _transfer("move_file", original, copy)
        yield _file("delete_file", copy)

    def sparse_file(self):
        yield _bash(f"truncate -s {self._random.choice([2, 6])}M {{0}}", self._pick.file_or_new())

    def hard_link(self):
        yield _bash("ln {0} {1}", self._pick.existing("file"), self._pick.new())

    def symlink(self):
        """One that leads nowhere, so that the path of a later move is the one that changes."""
        yield _bash("ln -sfT {0} {1}", f"nowhere/{self._pick.new()}", self._pick.file_or_new())

    def access_list(self):
        options = self._random.choice([f"-m u:{os.getuid()}:r", f"-d -m u:{os.getuid()}:rwx", "-b"])
        yield _bash(f"setfacl {options} {{0}}", self._pick.existing("folder" if "-d" in options else "file"))

    def attribute(self):
        options = self._random.choice([f"-n user.note -v agent{self._pick.number()}", "-x user.note"])
        yield _bash(f"setfattr {options} {{0}}", self._pick.existing("file", "folder"))

    def many_files(self):
        line = self._pick.line("agent").strip()
        yield _bash(f"mkdir {{0}} && for n in $(seq 310); do echo {line} $n > {{0}}/$n; done", self._pick.new())

    def add(self):
        yield _git("add", files=[self._random.choice([".", _spelt(self._pick.existing("file"))])])

    def commit(self):
        if self._random.random() < 0.6:
            yield _git("add", files=["."])
        yield _git("commit", message=self._random.choice(MESSAGES), amend=self._random.random() < 0.2)

    def create_branch(self):
        yield _git("create_branch", branch_name=self._random.choice(BRANCHES))

    def delete_branch(self):
        yield _git("delete_branch", branch_name=_spelt(self._pick.other_branch()))

    def nest_branch(self):
        old, new = self._random.sample(["feature", "feature/x"], 2)
        yield _git("delete_branch", branch_name=old)
        yield _git("create_branch", branch_name=new)

    def tag(self):
        if self._random.random() < 0.4:
            yield _git("tag", action="delete", name=_spelt(self._pick.ref("refs/tags/")))
        else:
            message = self._random.choice(["", *MESSAGES])
            yield _git("tag", action="create", name=self._random.choice(TAGS), message=message)

    def stash(self):
        yield _git("stash", action="push", message=self._random.choice(MESSAGES))

    def unstash(self):
        index = self._random.randrange(len(self._pick.state.names("stash")) or 1)
        yield _git("stash", action=self._random.choice(["pop", "apply", "drop", "drop"]), index=index)

    def _tidy_up(self):
        """Git refuses most of what follows while there is uncommitted work."""
        if self._random.random() < 0.6:
            yield _git("add", files=["."])
            yield _git("commit", message=self._random.choice(MESSAGES))

    def checkout(self):
        yield from self._tidy_up()
        yield _git("checkout", branch_name=_spelt(self._pick.other_branch()))

    def merge(self):
        if ("ref", "MERGE_HEAD") in self._pick.state.values:
            yield _git("sequence", action="abort")
        else:
            yield from self._tidy_up()
            yield _git("merge", branch=_spelt(self._pick.other_branch()), message=self._random.choice(MESSAGES))

    def rebase(self):
        yield from self._tidy_up()
        yield _git("rebase", onto=_spelt(self._pick.other_branch()))
        if not self._pick.state.values["ref", "HEAD"].startswith("ref:"):
            yield _git("sequence", action=self._random.choice(["abort", "skip"]))

    def reset(self):
        target = self._random.choice(["", "HEAD~1", _spelt(self._pick.ref())])
        yield _git("reset", target=target, mode=self._random.choice(["soft", "mixed"]) if target else "mixed")

    def restore(self):
        path = _spelt(self._random.choice([self._pick.edited(), self._pick.edited().partition("/")[0]]))
        yield _git("restore", paths=[path], staged=self._random.random() < 0.3)
