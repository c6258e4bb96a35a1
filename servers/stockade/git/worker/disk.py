"""What git would destroy without a word, judged by what is on the disk and not by what git believes."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from stockade.calls.tool import Failure
from stockade.git.worker.repository import Repository, listed, nul_list
from stockade.history.worker.disk import parent_of
from stockade_policy.paths import below, join

_ASSUMED_UNCHANGED = "h"  # as `ls-files -v` marks it
_FLAGGED = ("h", "s", "S")


def _index(repo: Repository) -> dict[str, str]:
    """Each tracked path, with its mark."""
    return {entry[2:]: entry[0] for entry in repo.names("ls-files", "-z", "-v")}


def _overlooked_edits(repo: Repository, flagged: Iterable[str]) -> set[str]:
    """Those of the files that git is told to overlook which differ from the index."""
    present = {path for path in flagged if os.path.lexists(join(repo.top, path))}
    if not present:
        return set()
    with repo.scratch_index():
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            repo.run("update-index", option, "-z", "--stdin", stdin=nul_list(present))
        return present.intersection(repo.names("diff", "--name-only", "-z", "--no-ext-diff", "--ignore-submodules=all"))


def _obstacles(repo: Repository, paths: Iterable[str]) -> dict[str, bool]:
    """What is on the disk where a path, or a folder above it, must go, and whether that is a folder."""
    found: dict[str, bool] = {}

    def look(path: str) -> bool | None:
        try:
            return stat.S_ISDIR(os.lstat(join(repo.top, path)).st_mode)
        except FileNotFoundError:
            return None

    @cache
    def is_real_folder(path: str) -> bool:
        if not path:
            return True
        is_folder = look(path) if is_real_folder(path.rpartition("/")[0]) else None
        if is_folder is False:
            found[path] = False
        return bool(is_folder)

    for path in paths:
        if is_real_folder(path.rpartition("/")[0]) and (is_folder := look(path)) is not None:
            found[path] = is_folder
    return found


def _files_below(repo: Repository, folder: str) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        raise error

    for current, folders, files in os.walk(join(repo.top, folder), onerror=unreadable):
        links = [name for name in folders if os.path.islink(join(current, name))]
        yield from (below(join(current, name), repo.top) for name in (*files, *links))


def _untracked_in_the_way(
    repo: Repository, paths: Iterable[str], sources: Sequence[str], tracked: Collection[str]
) -> Iterator[str]:
    """Git overwrites an ignored file, and removes with all that is in it a folder that has taken a file's place."""
    for obstacle, is_folder in _obstacles(repo, paths).items():
        if not is_folder:
            if obstacle not in tracked:
                yield obstacle
        elif any(
            repo.line("cat-file", "-t", f"{source or ':0'}:{obstacle}", codes=(0, 128)) == "blob" for source in sources
        ):
            yield from (path for path in _files_below(repo, obstacle) if path not in tracked)


def _shown(repo: Repository, paths: Iterable[str]) -> str:
    return listed(path for path in paths if not repo.hidden(path)) or "hidden ones"


def require_nothing_lost(repo: Repository, paths: Collection[str], sources: Sequence[str]) -> None:
    """Before git writes `paths` as they are in `sources`."""
    index = _index(repo)
    if lost := list(_untracked_in_the_way(repo, paths, sources, index)):
        raise Failure(f"This would overwrite untracked or ignored files: {_shown(repo, lost)}. Move them first.")
    if edits := _overlooked_edits(repo, (path for path in paths if index.get(path) in _FLAGGED)):
        raise Failure(
            f"This would overwrite edits to files that git is told to overlook: {_shown(repo, edits)}. "
            "The user can clear their assume-unchanged or skip-worktree flag."
        )


@contextmanager
def keeping_overlooked_edits(repo: Repository) -> Iterator[None]:
    """Around a stash or a merge, which may reset the whole work tree. That spares only what is marked skip-worktree."""
    edits = _overlooked_edits(repo, (path for path, mark in _index(repo).items() if mark == _ASSUMED_UNCHANGED))
    if not edits:
        yield
        return
    if dict(repo.config.settings).get("core.sparsecheckout") == "true":  # there, git sets that mark as it likes
        raise Failure(
            f"Git could reset files that are marked assume-unchanged: {_shown(repo, edits)}. Nothing was done."
        )
    repo.run("update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_list(edits))
    try:
        yield
    finally:
        repo.run("update-index", "--no-skip-worktree", "-z", "--stdin", stdin=nul_list(edits))


def remove_with_empty_folders(repo: Repository, path: str) -> None:
    with suppress(FileNotFoundError, IsADirectoryError), parent_of(join(repo.top, path)) as folder:
        os.unlink(os.path.basename(path), dir_fd=folder)
    with suppress(OSError):  # the first folder that holds something else
        while path := os.path.dirname(path):
            with parent_of(join(repo.top, path)) as folder:
                os.rmdir(os.path.basename(path), dir_fd=folder)
