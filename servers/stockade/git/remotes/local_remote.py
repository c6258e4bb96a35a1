"""A remote that is a folder. The monitor inspects it if it is outside the write grants, and otherwise a worker does."""

import os
from collections.abc import Sequence

from msgspec import Struct

from stockade.guards.git_directories import exists
from stockade_policy.paths import join
from stockade_sandbox.links import follow


class LocalRemote(Struct, frozen=True):
    path: str  # the real path, or the point at which following links had to stop
    looked_at: bool = False  # false if following links had to stop; the fields below are then unknown
    is_directory: bool = False
    is_bare: bool = False
    leads_elsewhere: bool = False  # its `.git` is a link or a file, or has a `commondir`
    has_hooks: bool = False


def inspect_remote(named: str, stop_at: Sequence[str] = ()) -> LocalRemote:
    """Inspect the folder `named`, or else `named.git`, without looking inside any of the folders `stop_at`."""
    route = follow(named, stop_at)
    if not route.stopped and not os.path.exists(route.end):
        with_suffix = follow(f"{named}.git", stop_at)
        if with_suffix.stopped or os.path.exists(with_suffix.end):
            route = with_suffix
    path = route.end
    if route.stopped:
        return LocalRemote(path)
    dot_git = join(path, ".git")
    is_bare = not exists(dot_git)
    is_plain_folder = not os.path.islink(dot_git) and os.path.isdir(dot_git) and not exists(join(dot_git, "commondir"))
    hooks = follow(join(path, "hooks"), stop_at)
    names = os.listdir(hooks.end) if not hooks.stopped and os.path.isdir(hooks.end) else []
    return LocalRemote(
        path,
        looked_at=True,
        is_directory=os.path.isdir(path),
        is_bare=is_bare,
        leads_elsewhere=not is_bare and not is_plain_folder,
        has_hooks=any(not name.endswith(".sample") for name in names),
    )
