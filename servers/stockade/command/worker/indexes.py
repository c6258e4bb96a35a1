"""Copies of git's index in which hidden files are marked skip-worktree, so that they do not look deleted."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress

from stockade.command.tools import Indexes
from stockade.guards.git_directories import git_dir_named, read_small
from stockade.history.worker import disk
from stockade_policy.paths import below, within


def _mark_skip_worktree(git: str, index: str, names: list[str]) -> bool:
    """Mark those of `names` that the index tracks as skip-worktree, and return whether there were any.

    Git runs in an empty repository, since the real one's configuration can name programs to run.
    """
    with tempfile.TemporaryDirectory() as scratch:
        env = {"GIT_INDEX_FILE": index, "GIT_CONFIG_NOSYSTEM": "1", "GIT_LITERAL_PATHSPECS": "1"}

        def run(*words: str, stdin: bytes = b"") -> bytes:
            return subprocess.run(
                [git, *words], input=stdin, capture_output=True, cwd=scratch, env=env, check=True
            ).stdout

        os.makedirs(f"{scratch}/.git/objects")
        os.mkdir(f"{scratch}/.git/refs")
        with open(f"{scratch}/.git/HEAD", "w") as head:
            head.write("ref: refs/heads/main\n")
        if tracked := run("ls-files", "-z", "--", *names):
            run("update-index", "--skip-worktree", "-z", "--stdin", stdin=tracked)
        return bool(tracked)


def copy(git: str, request: Indexes) -> list[str]:
    copied: list[str] = []
    for top in request.work_trees:
        names = [below(path, top) for path in request.hidden if within(path, top) and path != top]
        if not names or not git:
            continue
        index = os.path.realpath(os.path.join(git_dir_named(top, read_small(f"{top}/.git")), "index"))
        target = request.copy(len(copied))
        with suppress(OSError, ValueError, subprocess.CalledProcessError):  # git then just shows them as deleted
            with disk.Opened(index, os.O_RDONLY | os.O_NONBLOCK) as fd, open(target, "wb") as file:
                disk.copy_content(fd, file.fileno())
            shutil.copystat(index, target)  # git trusts no entry that is as new as the index
            if _mark_skip_worktree(git, target, names):
                copied.append(index)
    return copied
