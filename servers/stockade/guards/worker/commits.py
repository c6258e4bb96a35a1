"""Whether a repository's current commit holds a file's very content, such as a key that is there for its tests."""

import os
import subprocess
from collections.abc import Collection
from functools import lru_cache

from stockade.guards.finder import Finder
from stockade.guards.git_directories import git_dir_named, pointer_in
from stockade_policy.files import decide_path
from stockade_policy.paths import join


def committed(finder: Finder, top: str, blobs: Collection[str]) -> set[str]:
    """Those that HEAD has under a path that may be read. None of them, if git cannot tell."""
    dot_git = finder.route(join(top, ".git"))
    git_dir = finder.route(git_dir_named(top, finder.read(dot_git) if os.path.isfile(dot_git.end) else b"")).end
    state = _state_of_head(finder, git_dir, finder.facts.work_trees[top])
    entries = _entries(finder.git, git_dir, frozenset(blobs), state) if finder.git else []
    return {blob for blob, name in entries if not decide_path(finder.files, join(top, name), "read").denied}


def _state_of_head(finder: Finder, git_dir: str, common_dir: str) -> tuple[object, ...]:
    """It differs once HEAD names another commit. The finder learns which files to watch for that."""
    head = finder.read(finder.route(join(git_dir, "HEAD")))
    names = [join(folder, "reftable/tables.list") for folder in (git_dir, common_dir)]
    if head.startswith(b"ref: refs/"):
        names.append(join(common_dir, pointer_in(head).removeprefix("ref: ")))
    packed = finder.consult(join(common_dir, "packed-refs"))
    return head, packed, *(finder.read(finder.route(name)) for name in names)


@lru_cache(maxsize=256)
def _entries(git: str, git_dir: str, blobs: frozenset[str], state: object) -> list[tuple[str, str]]:
    """Each of those blobs in HEAD, with its path. `state` only keeps the cache current."""
    argv = [git, f"--git-dir={git_dir}", "ls-tree", "-r", "-z", "--full-tree", "HEAD"]
    env = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_ALLOW_PROTOCOL": ""}
    listing = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=env, cwd="/").stdout
    rows = (row.partition("\t") for row in os.fsdecode(listing).split("\0"))
    return [(blob, name) for about, _, name in rows if (blob := about.rpartition(" ")[2]) in blobs]
