"""A copy that serves as git's layer where no overlay can be made. A path lies in it at `prefix` + its real path."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from msgspec.structs import replace

from stockade.git.job import Layout
from stockade.git.worker.layer.outcome import COPIED_GIT_DIRECTORY, COPIED_WORK_TREE
from stockade.git.worker.saved import linked
from stockade.history.worker import disk
from stockade_policy.paths import below, join

_NOT_COPIED = ("hooks", "modules", "objects", "lfs")
# The parts of a git directory that hold what `state` reads. Remote-tracking branches are not among them.
_STATE = re.compile(
    r"[A-Z_]+|index|sharedindex\.\w+|packed-refs|shallow|logs|logs/HEAD|(logs/)?refs(/(?!remotes$).+)?"
    r"|(info|reftable|rebase-merge|sequencer|worktrees)(/.+)?"
)
_COMMON_DIR = re.compile(r"worktrees/[^/]+/commondir")
_LFS_OBJECTS = "lfs/objects/*/*/" + "?" * 64  # a download that is under way has a longer name
_READ_BY_GIT = (".gitattributes", ".gitignore")  # tracked or not

Names: TypeAlias = dict[str, "Names"]  # a tree of file names
Stamp: TypeAlias = tuple[int, ...]
Copied: TypeAlias = dict[str, "Copied | Stamp"]  # what a folder held when it had been copied


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _nested(paths: Iterable[str]) -> Names:
    names: Names = {}
    for path in paths:
        folder = names
        for name in path.split("/"):
            folder = folder.setdefault(name, {})
    return names


def target_in_copy(prefix: str, target: bytes) -> bytes:
    """Redirect an absolute link into the copy. Otherwise git would write through it to the real repository."""
    return os.fsencode(prefix) + target if target.startswith(b"/") else target


class Copy:
    def __init__(self, scratch: str, layout: Layout, *, only_state: bool = False) -> None:
        """Copy the git directory. With `only_state`, copy only what is needed to set refs, the index and the like."""
        self._only_state = only_state
        self._scratch = scratch
        self._real = layout
        self.prefix = join(scratch, "copy")
        self.layout = replace(layout, git_dir=self.prefix + layout.git_dir, common_dir=self.prefix + layout.common_dir)
        self._work_tree: Copied = {}
        os.makedirs(self.layout.common_dir)
        names = set(disk.names_in(layout.common_dir)).difference(_NOT_COPIED)
        self._git_directory = self._copy_folder(layout.common_dir, dict.fromkeys(names))
        os.symlink(join(layout.common_dir, "objects"), join(self.layout.common_dir, "objects"))
        if not only_state:
            self._link_lfs_objects()

    def _link_lfs_objects(self) -> None:
        # Each object gets its own link, since git-lfs deletes an object when a pointer gives it another size.
        for path in map(str, Path(self._real.common_dir).glob(_LFS_OBJECTS)):
            os.makedirs(os.path.dirname(self.prefix + path), exist_ok=True)
            os.symlink(path, self.prefix + path)

    def add_work_tree(self, tracked: Iterable[str]) -> str:
        """Copy the tracked files, and return the top of the copied work tree."""
        top = self.prefix + self._real.top
        os.makedirs(top, exist_ok=True)
        self._work_tree = self._copy_folder(self._real.top, _nested(tracked), whole=False)
        return top

    def _copy_folder(self, folder: str, names: "Names | dict[str, None]", *, whole: bool = True) -> Copied:
        """Copy `names` from a folder. Subfolders are copied `whole`, or else only as far as `names` lists them."""
        copied: Copied = {}
        wanted = set(names) if whole else {*names, *_READ_BY_GIT}
        for name in wanted:
            path = join(folder, name)
            in_git_directory = below(path, self._real.common_dir) if whole else ""
            if self._only_state and not _STATE.fullmatch(in_git_directory):
                continue
            place = self.prefix + path
            state = disk.state_of(path)
            if not state or state.kind == "other":
                continue
            if state.kind == "folder":
                if not os.path.isdir(place):  # it exists already if the git directory lies below it
                    disk.make(place, state)
                inner = dict.fromkeys(disk.names_in(path)) if whole else names.get(name) or {}
                copied[name] = self._copy_folder(path, inner, whole=whole)
                continue
            if _COMMON_DIR.fullmatch(in_git_directory):
                Path(place).write_text(linked.COMMON_DIR)
            elif whole and state.kind == "link":
                os.symlink(target_in_copy(self.prefix, state.target), place)
            else:
                disk.make(place, state, path)
            copied[name] = _stamp(os.lstat(place))
        return copied

    def keep_only_changes(self, root: str | None) -> list[str]:
        """Reduce the copy to what git changed, and return the paths that git removed.

        This leaves an upper folder for the git directory, and one for `root` if that is given.
        """
        removed = self._prune(self._real.common_dir, self._git_directory)
        os.rename(self.layout.common_dir, join(self._scratch, COPIED_GIT_DIRECTORY))
        with suppress(OSError):  # removes the empty folders that only led to the git directory
            os.removedirs(os.path.dirname(self.layout.common_dir))
        if root:
            removed += self._prune(self._real.top, self._work_tree)
            os.makedirs(self.prefix + root, exist_ok=True)
            os.rename(self.prefix + root, join(self._scratch, COPIED_WORK_TREE))
        return removed

    def _prune(self, folder: str, copied: Copied) -> list[str]:
        """Delete the unchanged files from a copied folder, and return the real paths of those that git removed."""
        removed = []
        for name, earlier in copied.items():
            path = join(folder, name)
            place = self.prefix + path
            try:
                status = os.lstat(place)
            except FileNotFoundError:
                removed += _removed_paths(path, earlier)
                continue
            if isinstance(earlier, dict) and stat.S_ISDIR(status.st_mode):
                removed += self._prune(path, earlier)
                if not os.listdir(place):
                    os.rmdir(place)
            elif _stamp(status) == earlier:
                os.unlink(place)
        return removed


def _removed_paths(path: str, earlier: Copied | Stamp) -> list[str]:
    """Return the real paths to remove for one that git removed. A folder stays if it holds something uncopied."""
    if not isinstance(earlier, dict):
        return [path]
    inner = [each for name, copied in earlier.items() for each in _removed_paths(join(path, name), copied)]
    return [path] if {join(path, name) for name in disk.names_in(path)}.issubset(inner) else inner
