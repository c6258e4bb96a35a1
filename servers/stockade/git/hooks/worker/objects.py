"""The commits, trees and blobs of a stand-in. A blob is copied only if it is no secret and has a visible path."""

import os
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from stockade.git.hooks.steps import StandIn
from stockade.git.hooks.worker.index import SUBMODULE, Entry
from stockade.git.worker import stored_secrets
from stockade.git.worker.repository import Repository

RECENT_COMMITS = 10  # how many commits below HEAD a stand-in gets
MAX_TO_BASES = 200  # commits between HEAD and the branches that a hook is likely to compare it with

_TREE = "040000"
_DELETED = "000000"
_EMPTY_BLOB = zlib.compress(b"blob 0\0")

Commits = dict[str, list[str]]  # each commit's tree, and then its parents


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def _walk(repo: Repository, revisions: list[str], *options: str) -> Commits:
    if not revisions:
        return {}
    words = ("rev-list", "--no-commit-header", "--format=%H %T %P", *options, "--stdin")
    rows = (row.split() for row in repo.run(*words, stdin=_lines(revisions)).decode().splitlines())
    return {row[0]: row[1:] for row in rows}


def recent_commits(repo: Repository, tips: list[str]) -> Commits:
    return _walk(repo, tips, f"--max-count={RECENT_COMMITS + len(tips)}")


def only_commits(repo: Repository, ids: Iterable[str]) -> set[str]:
    """Return the ids that are commits, or tags of commits. A tag of a blob would have no path to judge it by."""
    queries = _lines(f"{name}^{{commit}} {name}" for name in ids)
    output = repo.run("cat-file", "--batch-check=%(objecttype) %(rest)", "--buffer", stdin=queries).decode()
    return {line.split()[1] for line in output.splitlines() if line.startswith("commit ")}


def needed_commits(repo: Repository, stand_in: StandIn, own: list[str], bases: list[str]) -> Commits:
    """Return the commits that a hook's stand-in gets. `own` has HEAD and the commits being merged into it."""
    commits: Commits = {}
    if update := stand_in.update:
        own = [*own, update.new]
        if repo.find_commit(update.old):
            bases = [*bases, update.old]
        remote = repo.run_text("for-each-ref", "--format=^%(objectname)", f"refs/remotes/{stand_in.remote}/").split()
        outgoing = _walk(repo, [update.new, *remote])
        commits |= outgoing
        outgoing_parents = {parent for _, *parents in outgoing.values() for parent in parents}
        bases = [*bases, *(outgoing_parents - outgoing.keys())]
    commits |= recent_commits(repo, own)
    tips = list(dict.fromkeys([*own, *bases]))
    if len(tips) > 1:
        common = repo.run_text("merge-base", "--octopus", *tips, codes=(0, 1)).split()
        commits |= _walk(repo, [*tips, *common], "--no-walk")
        if common:
            commits |= _walk(repo, [*tips, f"^{common[0]}"], f"--max-count={MAX_TO_BASES}")
    return commits


def entries_in(repo: Repository, commits: list[str], first: dict[str, Entry]) -> Iterator[tuple[str, Entry]]:
    """Yield each path and entry of the commits: the whole `first` tree, then what each further commit changes."""
    yield from first.items()
    if len(commits) > 1:
        pairs = (f"{commit} {other}" for commit, other in zip(commits[1:], commits, strict=False))
        words = ("diff-tree", "--stdin", "-r", "-t", "-z", "--raw", "--no-abbrev", "--no-renames", "--no-commit-id")
        fields = repo.run_fields(*words, stdin=_lines(pairs))
        for record, path in zip(fields[0::2], fields[1::2], strict=True):
            _, mode, _, object_id, _ = record.split()
            yield path, Entry(mode, object_id)


def tree_of(repo: Repository, commit: str) -> dict[str, Entry]:
    """Return every entry of a commit's tree by path, including its folders."""
    found = {}
    for row in repo.run_fields("ls-tree", "-r", "-t", "-z", "--full-tree", commit):
        about, _, path = row.partition("\t")
        mode, _, name = about.split()
        found[path] = Entry(mode, name)
    return found


def without_folders(tree: dict[str, Entry]) -> dict[str, Entry]:
    return {path: entry for path, entry in tree.items() if entry.mode != _TREE}


def copy(
    repo: Repository, place: Path, commits: Commits, named: Iterable[tuple[str, Entry]], tags: Iterable[str]
) -> None:
    """Copy the commits, tags, trees and visible blobs to `place`. `repo` must write its objects there."""
    wanted = {*commits, *(tree for tree, *_ in commits.values()), *tags}
    blobs = set()
    is_hidden = cache(repo.hidden)
    named = list(named)
    files = (stored_secrets.Blob(path, entry.id) for path, entry in named if entry.mode.startswith("100"))
    secrets = stored_secrets.among(repo, files, staged=True)
    for path, entry in named:
        if entry.mode == _TREE:
            wanted.add(entry.id)
        elif entry.id and entry.mode not in (SUBMODULE, _DELETED):
            blobs.add(entry.id)
            if not is_hidden(path) and (path, entry.id) not in secrets:
                wanted.add(entry.id)
    # A partial clone lacks some of the wanted objects.
    output = repo.run("cat-file", "--batch-check=%(objectname)", "--buffer", stdin=_lines(wanted)).decode()
    present = {line for line in output.splitlines() if not line.endswith(" missing")}
    _pack(repo, place, _lines(present))
    # Git fails on a missing blob, so an empty one is stored under the id of each blob that is withheld. Git does not
    # verify the id of a blob that it only lists or compares.
    for name in blobs - present:
        path_of_blob = place / "objects" / name[:2] / name[2:]
        path_of_blob.parent.mkdir(exist_ok=True)
        path_of_blob.write_bytes(_EMPTY_BLOB)


def copy_history(repo: Repository, place: Path, tips: Iterable[str]) -> None:
    """Copy these commits and tags, and every commit below them, without any tree or blob."""
    words = ("rev-list", "--objects", "--filter=tree:0", "--no-object-names", "--stdin")
    _pack(repo, place, repo.run(*words, stdin=_lines(tips)))


def _pack(repo: Repository, place: Path, ids: bytes) -> None:
    if ids:
        words = ("pack-objects", "-q", "--window=0", "--compression=0", "--delta-base-offset")
        repo.run(*words, os.fspath(place / "objects/pack/pack"), stdin=ids)


def mark_shallow(place: Path, commits: Commits) -> None:
    edge = [commit for commit, (_, *parents) in commits.items() if any(parent not in commits for parent in parents)]
    if edge:
        (place / "shallow").write_bytes(_lines(edge))
