"""Finding a repository's parts, and checking that each lies where the policy allows.

Git's own discovery follows whatever a `.git` file, `commondir` or `alternates` says, so it is never used.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from stockade.calls.tool import Denied, Failure
from stockade.git.job import Layout
from stockade.git.territory import Territory
from stockade.guards import git_config
from stockade.guards.git_directories import git_dir_named, pointer_in, read_small
from stockade_policy.decision import deny
from stockade_policy.files import Access
from stockade_policy.paths import join

MAX_ALTERNATES = 20


def _follow(base: str, pointer: str) -> str:
    return os.path.realpath(os.path.join(base, pointer))


def _pointer(folder: str, name: str) -> str:
    return pointer_in(read_small(join(folder, name)))


def read_layout(top: str) -> Layout:
    """Return where the repository says that its parts are. Nothing is checked against the policy."""
    git_dir = os.path.realpath(git_dir_named(top, read_small(join(top, ".git"))))
    common_dir = _pointer(git_dir, "commondir")
    return Layout(top, git_dir, _follow(git_dir, common_dir) if common_dir else git_dir)


def checked_layout(git: str, territory: Territory, top: str, access: Access) -> Layout:
    """Return the repository's layout. Raises unless the policy allows `access` to its git directories and links."""
    layout = read_layout(top)
    for folder in {layout.git_dir, layout.common_dir}:
        territory.require(folder, access, "git directory")
        if not os.path.isdir(folder):
            raise Failure(f"The .git of {top} does not lead to a git directory.")
        for link in _links(folder, deep=access == "write"):
            territory.require(os.path.realpath(link), access, f"link {os.path.basename(link)}")
    require_own_work_tree(git, layout)
    alternates = tuple(_alternates(territory, join(layout.common_dir, "objects")))
    return Layout(top, layout.git_dir, layout.common_dir, alternates)


def require_own_work_tree(git: str, layout: Layout) -> None:
    """Refuse a `.git` that leads to another folder's repository.

    Seen from here, that repository's files would have paths that the rules for hiding them do not match.
    """
    if not _is_own_work_tree(git, layout):
        reason = f"the .git of {layout.top} leads to a repository that does not list it as a work tree"
        raise Denied(
            deny("git.worktrees", reason, "If it has been moved, the user can run `git worktree repair` there.")
        )


def _is_own_work_tree(git: str, layout: Layout) -> bool:
    if layout.git_dir != layout.common_dir:
        is_registered = os.path.dirname(layout.git_dir) == join(layout.common_dir, "worktrees")
        registered_dot_git = os.path.join(layout.git_dir, _pointer(layout.git_dir, "gitdir"))
        return is_registered and os.path.realpath(os.path.dirname(registered_dot_git)) == layout.top
    if layout.git_dir == join(layout.top, ".git"):
        return True
    named = git_config.work_trees_named(git, lambda name: read_small(join(layout.git_dir, name)))
    trees = [_follow(layout.git_dir, path) for path in named]
    # A repository made with --separate-git-dir names no work tree, so its rules apply in any folder that leads to it.
    return layout.top in trees if trees else not layout.git_dir.endswith("/.git")


def _alternates(territory: Territory, objects: str) -> Iterator[str]:
    what = "list of alternate object stores"
    found = [objects]
    for folder in found:
        listing = os.path.realpath(join(folder, "info/alternates"))
        territory.require(listing, "read", what)
        for line in pointer_in(read_small(listing)).split("\n"):
            if not line or line.startswith("#") or (other := _follow(folder, line)) in found:
                continue
            if line.startswith('"') or len(found) > MAX_ALTERNATES:
                raise Failure(f"Alternates must be plain paths, at most {MAX_ALTERNATES}. Run `git repack -a`.")
            territory.require(other, "read", what)
            found.append(other)
            yield other


def _links(folder: str, *, deep: bool) -> Iterator[str]:
    """Yield the links in a git directory. Git writes through them, so a linked reflog could overwrite any file."""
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
