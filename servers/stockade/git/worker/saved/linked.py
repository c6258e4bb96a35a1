"""Listing, registering, saving and restoring a repository's linked work trees."""

import base64
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stockade.git.job import Layout
from stockade.git.worker.formats import narrowed_to, nul_list
from stockade.git.worker.repository import Repository
from stockade.guards.git_directories import pointer_in, read_small
from stockade_policy.files import Files
from stockade_policy.paths import join

COMMON_DIR = "../..\n"  # the content of `commondir`; an absolute path would lead out of a copy

_BEING_REBASED = ("rebase-merge/head-name", "rebase-apply/head-name")


class WorkTree(NamedTuple):
    name: str  # the name of its git directory; "" for the main work tree
    top: str
    branch: str  # the branch's ref; "" if HEAD is detached
    commit: str


class Saved(NamedTuple):
    mode: int  # `st_mode`, including the file type
    content: str  # a link's target, or a file's bytes, compressed and in Base64


Snapshot = dict[str, Saved]  # all that is in a work tree's git directory, by relative path


def git_dir(repo: Repository, name: str) -> str:
    return join(repo.layout.common_dir, f"worktrees/{name}") if name else repo.layout.common_dir


def tops(repo: Repository) -> dict[str, str]:
    """Return the top folder of each linked work tree, by name."""
    return {name: repo.real_path(top) for name, top in tops_in(repo.layout.common_dir).items()}


def tops_in(common_dir: str) -> dict[str, str]:
    found = {}
    for pointer in sorted(Path(common_dir).glob("worktrees/*/gitdir")):
        dot_git = os.path.join(pointer.parent, pointer_in(read_small(str(pointer))))
        found[pointer.parent.name] = os.path.dirname(os.path.normpath(dot_git))
    return found


def _all_tops(repo: Repository) -> dict[str, str]:
    return {"": repo.real_path(repo.layout.common_dir).removesuffix("/.git"), **tops(repo)}


def _branch_of(repo: Repository, name: str) -> str:
    return repo.name(f"--git-dir={git_dir(repo, name)}", "symbolic-ref", "-q", "HEAD", codes=(0, 1, 128))


def work_tree(repo: Repository, name: str, top: str) -> WorkTree:
    head = repo.start(f"--git-dir={git_dir(repo, name)}", "rev-parse", "-q", "--verify", "HEAD", codes=(0, 1, 128))
    return WorkTree(name, top, _branch_of(repo, name), head().decode().strip())


def work_trees(repo: Repository) -> list[WorkTree]:
    """Return all work trees, the main one first."""
    return [work_tree(repo, name, top) for name, top in _all_tops(repo).items()]


def branches_in_use(repo: Repository, but: tuple[str, ...] = ()) -> set[str]:
    """Return the branches that any work tree uses, ignoring those whose git directories are in `but`."""
    refs = set()
    for name in _all_tops(repo):
        if (folder := git_dir(repo, name)) not in but:
            refs |= {_branch_of(repo, name), *_awaited_branches(folder)}
    return refs - {""}


def _awaited_branches(folder: str) -> Iterator[str]:
    """Yield the branches that a rebase will move, or that a bisection will go back to."""
    for name in _BEING_REBASED:
        yield pointer_in(read_small(join(folder, name)))
    updates = os.fsdecode(read_small(join(folder, "rebase-merge/update-refs")))
    yield from updates.split("\n")[::3]  # each ref's line is followed by two lines with ids
    if start := pointer_in(read_small(join(folder, "BISECT_START"))):
        yield f"refs/heads/{start}"


@contextmanager
def open_work_tree(repo: Repository, name: str | None, top: str, files: Files | None = None) -> Iterator[Repository]:
    """Open another work tree. If `name` is None, it is not registered yet, and can only be used to read commits."""
    own_git_dir = repo.layout.git_dir if name is None else git_dir(repo, name)
    layout = Layout(top, own_git_dir, repo.layout.common_dir, repo.layout.alternates)
    with Repository(repo.setup, repo.job, layout, top, repo.config, files or repo.files) as inner:
        inner.copy_prefix = repo.copy_prefix
        yield inner


def register(repo: Repository, work_tree: WorkTree) -> None:
    """Create a work tree's git directory. `git worktree add` would record the scratch folder as the repository."""
    folder = Path(git_dir(repo, work_tree.name))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "commondir").write_text(COMMON_DIR)
    (folder / "gitdir").write_bytes(os.fsencode(f"{work_tree.top}/.git\n"))
    (folder / "HEAD").write_text("ref: refs/heads/.invalid\n")
    if os.path.isdir(join(repo.layout.common_dir, "reftable")):
        for name in ("reftable", "refs"):
            (folder / name).mkdir(exist_ok=True)
    with open_work_tree(repo, work_tree.name, work_tree.top) as inner:
        if work_tree.branch:
            inner.run("symbolic-ref", "HEAD", work_tree.branch)
        else:
            inner.run("update-ref", "--no-deref", "HEAD", work_tree.commit)
        inner.run("read-tree", "--no-sparse-checkout", work_tree.commit)


def mark_skip_worktree(inner: Repository, paths: list[str]) -> None:
    inner.run("update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_list(paths))


def snapshot(repo: Repository, name: str) -> Snapshot:
    folder = Path(git_dir(repo, name))
    found = {}
    for current, folders, files in os.walk(folder):
        for path in (Path(current, each) for each in (*folders, *files) if not each.endswith(".lock")):
            mode = path.lstat().st_mode
            content = ""
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                content = _encoded(path.read_bytes())
            found[str(path.relative_to(folder))] = Saved(mode, content)
    return found


def _encoded(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _decoded(content: str) -> bytes:
    return zlib.decompress(base64.b64decode(content))


def relocated(saved: Snapshot, new_name: Callable[[str], str]) -> Snapshot:
    """Return the snapshot with the absolute paths in its pointers and links passed through `new_name`."""
    found = dict(saved)
    for name, (mode, content) in saved.items():
        if stat.S_ISLNK(mode) and os.path.isabs(content):
            found[name] = Saved(mode, new_name(content))
        elif stat.S_ISREG(mode) and name in ("gitdir", "commondir"):
            path = pointer_in(_decoded(content))
            if os.path.isabs(path):
                found[name] = Saved(mode, _encoded(os.fsencode(f"{new_name(path)}\n")))
    return found


def _unpack(saved: Snapshot, folder: str) -> None:
    """Write a snapshot's files into `folder`, except for `commondir`."""
    for name in sorted(saved.keys() - {"commondir"}):
        mode, content = saved[name]
        path = Path(folder, name)
        if stat.S_ISLNK(mode):
            path.symlink_to(content)
        elif stat.S_ISDIR(mode):
            path.mkdir()
            path.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
        elif stat.S_ISREG(mode):
            path.write_bytes(_decoded(content))
            path.chmod(stat.S_IMODE(mode))


@contextmanager
def previewed(repo: Repository, top: str, saved: Snapshot) -> Iterator[Repository]:
    """Open a temporary copy of a saved work tree's git directory, for reading."""
    with tempfile.TemporaryDirectory(prefix="stockade-git-") as folder:
        _unpack(saved, folder)
        Path(folder, "commondir").write_bytes(os.fsencode(f"{repo.layout.common_dir}\n"))
        layout = Layout(top, folder, repo.layout.common_dir, repo.layout.alternates)
        with Repository(repo.setup, repo.job, layout, top, repo.config, repo.files) as inner:
            yield inner


def restore(repo: Repository, work_tree: WorkTree, saved: Snapshot | None) -> None:
    """Recreate a work tree's git directory from a snapshot, or create a new one if there is no snapshot."""
    if saved:
        folder = git_dir(repo, work_tree.name)
        os.makedirs(folder)
        _unpack(saved, folder)
        Path(folder, "commondir").write_text(COMMON_DIR)
        return
    register(repo, work_tree)
    with open_work_tree(repo, work_tree.name, work_tree.top) as inner:
        mark_skip_worktree(
            inner, [path for path in inner.run_fields("ls-files", "-z", "--deleted") if inner.hidden(path)]
        )


def refresh_index(repo: Repository, tracked: Collection[str] | None = None) -> None:
    """Give the index the present times of these tracked files, or by default of all."""
    if tracked and (pathspecs := narrowed_to(tracked)):
        repo.run("add", "--refresh", "--", *pathspecs, codes=(0, 1))
    else:
        repo.run("update-index", "-q", "--ignore-submodules", "--unmerged", "--refresh", codes=(0, 1))


def unregister(repo: Repository, name: str) -> None:
    shutil.rmtree(git_dir(repo, name), ignore_errors=True)
