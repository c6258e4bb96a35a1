"""Keeping submodules from running programs.

To see whether a submodule is dirty, git runs a second git in it, which reads that submodule's own configuration.
"""

import os
import re
from pathlib import Path

from stockade.calls.text import one_line
from stockade.calls.tool import Denied
from stockade.git.territory import Territory
from stockade.git.worker.discovery import checked_layout, read_layout
from stockade.git.worker.repository import Repository
from stockade.guards import git_config
from stockade.guards.stamp import stamp
from stockade_policy.decision import deny
from stockade_policy.paths import join

MAX_SUBMODULES = 1000

_GITLINK = re.compile(rb"(?:^|\0)160000 \w+ \d\t([^\0]+)")
# An index has no submodule unless it has one of these: that mode as it is stored, or the name of an extension which
# keeps entries elsewhere (in a split or a sparse index). See gitformat-index(5).
_SIGNS_OF_GITLINKS = ((0o160000).to_bytes(4), b"link\0", b"sdir\0")
_gitlink_cache: dict[str, tuple[object, list[str]]] = {}  # by git directory: its index's stamp and its submodules


def disable_filters(repo: Repository) -> None:
    """Turn off the filters that submodules define. Call this before any git command that looks at the work tree."""
    waiting = [(repo.top, repo.layout.git_dir)]
    for top, git_dir in waiting:
        for path in _gitlinks(repo, git_dir):
            inner = join(top, path)
            if os.path.lexists(join(inner, ".git")):
                if len(waiting) > MAX_SUBMODULES:
                    raise _refusal(inner, f"is one of over {MAX_SUBMODULES}")
                _disable_in(repo, inner)
                waiting.append((inner, read_layout(inner).git_dir))


def _gitlinks(repo: Repository, git_dir: str) -> list[str]:
    if not (index := stamp(join(git_dir, "index"))):
        return []
    if _gitlink_cache.get(git_dir, (None,))[0] != index:
        if len(_gitlink_cache) > MAX_SUBMODULES:
            _gitlink_cache.clear()
        _gitlink_cache[git_dir] = index, _list_gitlinks(repo, git_dir)
    return _gitlink_cache[git_dir][1]


def _list_gitlinks(repo: Repository, git_dir: str) -> list[str]:
    index = Path(git_dir, "index").read_bytes()
    if not any(sign in index for sign in _SIGNS_OF_GITLINKS):
        return []
    listing = repo.run(f"--git-dir={git_dir}", "ls-files", "-z", "--stage")
    return [os.fsdecode(path) for path in _GITLINK.findall(listing)]


def _disable_in(repo: Repository, top: str) -> None:
    territory = Territory(
        repo.setup.guards.files, {**repo.setup.external_git_dirs, repo.real_path(repo.layout.common_dir): repo.top}
    )
    layout = checked_layout(repo.setup.guards.git, territory, top, "read")
    for path in (join(layout.common_dir, "config"), join(layout.git_dir, "config.worktree")):
        if not os.path.exists(path):
            continue
        for key, value in git_config.read_file(repo.name, path):
            moves_work_tree = key == "core.worktree" and os.path.realpath(os.path.join(layout.git_dir, value)) != top
            if moves_work_tree or key.startswith(("include", "hook.")):
                raise _refusal(top, f"sets {key}, which could lead git anywhere")
            if key.startswith("filter."):
                repo.forced_settings.append((key, git_config.get(repo.config.settings, key)))


def _refusal(top: str, reason: str) -> Denied:
    return Denied(deny("git.submodules", one_line(f"the submodule {top} {reason}"), "The user can change that."))
