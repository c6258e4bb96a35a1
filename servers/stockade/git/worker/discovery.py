"""From `repo_path` to a repository whose every part lies where the policy allows.

Git's own discovery follows whatever a `.git` file, `commondir` or `alternates` says, so it is never used.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from stockade.calls.tool import Denied, Failure, require
from stockade.git.job import Layout
from stockade_policy.decision import deny
from stockade_policy.files import Access, Files, decide_path
from stockade_policy.paths import join, within

MAX_ALTERNATES = 20
_MEND = "If it belongs to this repository, the user can add it to `files` in a policy."


def small_file(path: str) -> str:
    """The start of a regular file, or nothing."""
    with (
        suppress(OSError),
        open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY)) as file,
    ):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return os.fsdecode(file.read(1 << 16)).partition("\0")[0].rstrip("\r\n")
    return ""


def top_of(folder: str) -> str | None:
    while not os.path.lexists(join(folder, ".git")):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def _follow(base: str, pointer: str) -> str:
    return os.path.realpath(os.path.join(base, pointer))


def read_layout(top: str) -> Layout:
    """Where the repository says that its parts are. Nothing has been decided yet."""
    dot_git = join(top, ".git")
    pointer = small_file(dot_git)
    git_dir = _follow(top, pointer.removeprefix("gitdir: ") if pointer.startswith("gitdir: ") else ".git")
    return Layout(top, git_dir, _follow(git_dir, small_file(join(git_dir, "commondir"))))


def points_back(layout: Layout) -> bool:
    """Whether a git directory elsewhere names this work tree as its own, which a `.git` file cannot forge."""
    if back := small_file(join(layout.git_dir, "gitdir")):
        registered = os.path.dirname(layout.git_dir) == join(layout.common_dir, "worktrees")
        return registered and _follow(layout.git_dir, back) == join(layout.top, ".git")
    lines = (line.partition("=") for line in small_file(join(layout.git_dir, "config")).splitlines())
    trees = (_follow(layout.git_dir, value.strip()) for key, _, value in lines if key.strip() == "worktree")
    return layout.git_dir == layout.common_dir and layout.top in trees


class Territory:
    """The grants, and the git directories of those that are linked work trees or submodules."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.external_git_dirs: dict[str, str] = {}  # a git directory, and the grant whose rights it has
        for grant in files.grants:
            layout = read_layout(grant.path)
            if not files.grant_for(layout.common_dir) and points_back(layout):
                self.external_git_dirs[layout.common_dir] = grant.path

    def holds(self, path: str, access: Access) -> bool:
        """Like `decide_path`, but `.git` has the rights of the folder that holds it."""
        owner = next((grant for annex, grant in self.external_git_dirs.items() if within(path, annex)), None)
        outer = owner or (path + "/").partition("/.git/")[0] or "/"
        return not decide_path(self.files, outer, access, is_dir=True).denied

    def require(self, path: str, access: Access, what: str) -> None:
        if not self.holds(path, access):
            where = "the allowed directories" if access == "read" else "what may be written"
            raise Denied(deny(f"files.{access}", f"the repository's {what} leads outside {where}", _MEND))

    def find(self, asked: str, access: Access) -> tuple[Layout, str]:
        """The repository around `asked`, and the real path of `asked`."""
        folder = os.path.realpath(self.files.absolute(asked))
        require(decide_path(self.files, folder, "read", is_dir=True))
        if not os.path.isdir(folder):
            raise Failure(f"{folder} is not a directory.")
        top = top_of(folder)
        if top is None or not self.files.grant_for(top):
            raise Failure(f"{folder} is not in a git work tree whose top lies inside the allowed directories.")
        require(decide_path(self.files, top, access, is_dir=True))
        return self.inspect(top, access), folder

    def inspect(self, top: str, access: Access) -> Layout:
        layout = read_layout(top)
        for folder in {layout.git_dir, layout.common_dir}:
            self.require(folder, access, "git directory")
            if not os.path.isdir(folder):
                raise Failure(f"The .git of {top} does not lead to a git directory.")
            for link in _links(folder, deep=access == "write"):
                self.require(os.path.realpath(link), access, f"link {os.path.basename(link)}")
        alternates = tuple(self._alternates(join(layout.common_dir, "objects")))
        return Layout(top, layout.git_dir, layout.common_dir, alternates)

    def _alternates(self, objects: str) -> Iterator[str]:
        found = [objects]
        for folder in found:
            for line in small_file(join(folder, "info/alternates")).split("\n"):
                if line and not line.startswith("#") and (other := _follow(folder, line)) not in found:
                    if line.startswith('"') or len(found) > MAX_ALTERNATES:
                        raise Failure(f"Alternates must be plain paths, at most {MAX_ALTERNATES}. Run `git repack -a`.")
                    self.require(other, "read", "list of alternate object stores")
                    found.append(other)
                    yield other


def _links(folder: str, *, deep: bool) -> Iterator[str]:
    """Git writes through a link in its directory: a reflog could be somebody's start-up file."""
    waiting = [folder]
    for current in waiting:
        with suppress(OSError), os.scandir(current) as entries:
            for entry in entries:
                if current == folder and entry.name in ("hooks", "modules", "worktrees"):
                    continue
                if entry.is_symlink():
                    yield entry.path
                elif deep and entry.is_dir() and os.path.basename(current) not in ("objects", "lfs"):
                    waiting.append(entry.path)
