"""Finds out whether a file's exact content has been committed on a branch, as a key for tests would be."""

import os
import subprocess
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial

from stockade.guards.finder import Finder
from stockade.guards.git_directories import git_dir_named, pointer_in
from stockade_policy.files import decide_path
from stockade_policy.paths import join

MAX_COMMITS = 2000  # the latest ones are searched
MAX_EARLIER_HEADS = 100

Run = Callable[[Sequence[str], bytes], bytes]  # git, with its arguments and its input
Entries = list[tuple[str, str]]  # blobs, each with a path

_ENV = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}


def committed(finder: Finder, top: str, keys: Collection[frozenset[str]]) -> set[str]:
    """Return the blobs among `keys` that a commit has under a readable path. The result is empty if git cannot tell.

    Each key is given as the set of blob ids that it could have.
    """
    if not finder.git:
        return set()
    dot_git = finder.route(join(top, ".git"))
    git_dir = finder.route(git_dir_named(top, finder.read(dot_git) if os.path.isfile(dot_git.end) else b"")).end
    common_dir = finder.facts.work_trees[top]

    def readable(entries: Entries) -> set[str]:
        return {blob for blob, name in entries if not decide_path(finder.files, join(top, name), "read").denied}

    state = _state_of_head(finder, git_dir, common_dir)
    found = readable(_cached_in_head(finder.git, git_dir, frozenset().union(*keys), state))
    run = partial(_run, finder.git, git_dir)
    # Git has never seen most keys, and then there is nothing to search for.
    if stored := _existing_blobs(run, [blob for key in keys if not key & found for blob in key]):
        finder.consult(join(git_dir, "logs/HEAD"))
        for kind in ("heads", "remotes", "tags"):
            _watch_refs(finder, join(common_dir, f"refs/{kind}"))
        found |= readable(_cached_in_history(finder.git, git_dir, stored, tips(run)))
    return found


def in_head(run: Run, blobs: Collection[str]) -> Entries:
    listing = run(("ls-tree", "-r", "-z", "--full-tree", "HEAD"), b"")
    entries = []
    for row in os.fsdecode(listing).split("\0"):
        metadata, _, name = row.partition("\t")
        blob = metadata.rpartition(" ")[2]
        if blob in blobs:
            entries.append((blob, name))
    return entries


def tips(run: Run) -> bytes:
    """Return the commits that branches and tags point to and that HEAD has been at, one on each line.

    Stashes are left out.
    """
    earlier = run(("rev-list", "--walk-reflogs", f"--max-count={MAX_EARLIER_HEADS}", "HEAD", "--"), b"")
    return earlier + run(("rev-parse", "--branches", "--remotes", "--tags"), b"")


def in_history(run: Run, blobs: Collection[str], starts: bytes) -> Entries:
    commits = run(("rev-list", f"--max-count={MAX_COMMITS}", "--ignore-missing", "--stdin"), starts) if starts else b""
    options = ("-r", "-z", "--raw", "--no-abbrev", "--no-renames", "--root", "--no-commit-id", "-m")
    listing = run(("diff-tree", "--stdin", *options, *(f"--find-object={blob}" for blob in blobs)), commits)
    fields = os.fsdecode(listing).split("\0")
    changes = zip(fields[0::2], fields[1::2], strict=False)
    return [(blob, name) for metadata, name in changes for blob in metadata.split() if blob in blobs]


def _existing_blobs(run: Run, blobs: Iterable[str]) -> frozenset[str]:
    """Return the blobs that exist in the repository."""
    lines = "".join(f"{blob}\n" for blob in blobs).encode()
    results = run(("cat-file", "--batch-check"), lines).decode().splitlines() if lines else []
    return frozenset(result.split()[0] for result in results if " blob " in result)


def _watch_refs(finder: Finder, folder: str) -> None:
    for entry in finder.entries(finder.route(folder)):
        if entry.is_dir(follow_symlinks=False):
            _watch_refs(finder, entry.path)


def _state_of_head(finder: Finder, git_dir: str, common_dir: str) -> tuple[object, ...]:
    """Return a value that changes when HEAD names another commit. The finder records the files that it depends on."""
    head = finder.read(finder.route(join(git_dir, "HEAD")))
    names = [join(folder, "reftable/tables.list") for folder in (git_dir, common_dir)]
    if head.startswith(b"ref: refs/"):
        names.append(join(common_dir, pointer_in(head).removeprefix("ref: ")))
    packed = finder.consult(join(common_dir, "packed-refs"))
    return head, packed, *(finder.read(finder.route(name)) for name in names)


def _run(git: str, git_dir: str, words: Sequence[str], stdin: bytes) -> bytes:
    argv = [git, f"--git-dir={git_dir}", *words]
    return subprocess.run(argv, input=stdin, capture_output=True, env=_ENV, cwd="/").stdout


@lru_cache(maxsize=256)
def _cached_in_head(git: str, git_dir: str, blobs: frozenset[str], state: object) -> Entries:
    """Call `in_head` through a cache. `state` is only a part of the cache's key."""
    return in_head(partial(_run, git, git_dir), blobs)


@lru_cache(maxsize=256)
def _cached_in_history(git: str, git_dir: str, blobs: frozenset[str], starts: bytes) -> Entries:
    return in_history(partial(_run, git, git_dir), blobs, starts)
