"""The changes that are cut off, and what the person does before they are recovered."""

import os
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from support import git, plant

MINE = "the person's own line\n"


class Scenario(NamedTuple):
    calls: list
    prepare: Callable = lambda project: None
    undo: bool = False  # the calls are made first, and their undo is cut off
    first_use: bool = False  # there is no history yet
    other_file_system: bool = False
    syncs_work: bool = True
    path: str = "a.txt"  # one that it changes

    @property
    def servers(self):
        """Only those that it needs, since each takes time to start."""
        tool = self.calls[0][0]
        if tool == "run_command":
            return {"filesystem": {}, "command": {"programs": {"sh": {"options": {"-c": "text"}, "write": "staged"}}}}
        return {"filesystem": {}, "git": {}} if tool.startswith("git_") else {"filesystem": {}}


def add_large_file(project):
    plant(project, {"large.bin": b"large\n" * 800_000})


def share_with_another_user(project):
    subprocess.run(["setfacl", "-m", "u:12345:rw", project / "a.txt"], check=True)
    os.setxattr(project / "a.txt", "user.note", b"kept")


def add_branch(project):
    git(project, "switch", "-qc", "other")
    plant(project, {"a.txt": "on the other branch\n", "fresh/file": "fresh\n"})
    git(project, "add", "a.txt", "fresh")
    git(project, "commit", "-qm", "Other")
    git(project, "switch", "-q", "main")


def stage_an_edit(project):
    plant(project, {"a.txt": "staged\n"})
    git(project, "add", "a.txt")


def write(content, **more):
    return "write_file", {"path": "a.txt", "content": content, **more}


SCRIPT = "rm -r src; echo new > a.txt; mkdir -p made/in; echo made > made/in/file"

CHANGES = {
    "overwrite": Scenario([write("the agent's\n")]),
    "append": Scenario([write("added\n", append=True)]),
    "acl": Scenario([write("the agent's, and longer\n")], share_with_another_user),
    "move": Scenario([("move_file", {"source": "a.txt", "destination": "src/moved.txt"})]),
    "large-deletion": Scenario([("delete_file", {"path": "large.bin"})], add_large_file, path="large.bin"),
    "command": Scenario([("run_command", {"command": ["sh", "-c", SCRIPT]})]),
    "checkout": Scenario([("git_checkout", {"repo_path": ".", "branch_name": "other"})], add_branch),
    "commit": Scenario([("git_commit", {"repo_path": ".", "message": "The agent's"})], stage_an_edit),
}
CHANGES |= {
    f"{name}-elsewhere": CHANGES[name]._replace(other_file_system=True) for name in ("overwrite", "large-deletion")
}
SCENARIOS = {
    **CHANGES,
    **{f"undo-{name}": scenario._replace(undo=True) for name, scenario in CHANGES.items()},
    "new-file": Scenario([("write_file", {"path": "src/new.txt", "content": "the agent's\n"})]),
    "deletion": Scenario([("delete_file", {"path": "a.txt"})]),
    "new-folder": Scenario([("create_directory", {"path": "made"})]),
    "large-copy": Scenario([("copy_file", {"source": "large.bin", "destination": "copy.bin"})], add_large_file),
    "first-use": CHANGES["overwrite"]._replace(first_use=True),
    "two-overwrites": Scenario([write("the first\n"), write("the second\n")]),
}


# Each of these does something, and gives a function that says whether it is still there.


def edit(project, path):
    with open(project / path, "a") as file:
        file.write(MINE)
    content = (project / path).read_bytes()
    return lambda: _has_file(project, path, content)


def move_an_older_file_in(project, path):
    older = plant(project.parent, {"older": MINE}) / "older"
    os.utime(older, (1_000_000_000, 1_000_000_000))
    older.rename(project / path)
    return lambda: _has_file(project, path, MINE.encode())


def stage(project, path):
    (project / ".git/index.lock").unlink(missing_ok=True)  # as git advises after a crash
    plant(project, {"mine.txt": MINE})
    git(project, "add", "mine.txt")
    return lambda: git(project, "show", ":mine.txt", check=False) + "\n" == MINE


def _has_file(project, path, content):
    """A move that is finished may take the file along."""
    return any(each.is_file() and each.read_bytes() == content for each in (project / path, project / "src/moved.txt"))
