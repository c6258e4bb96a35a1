"""A remote that is a folder. The monitor looks at one outside the write grants, and a worker at one inside."""

import os
from collections.abc import Sequence

from msgspec import Struct

from stockade.guards.git_directories import exists
from stockade_policy.paths import join
from stockade_sandbox.links import follow


class LocalRemote(Struct, frozen=True):
    path: str  # real, unless it leads where the one who looked may not
    looked_at: bool = False
    is_directory: bool = False
    is_bare: bool = False
    leads_elsewhere: bool = False
    has_hooks: bool = False


def look_at(named: str, stop_at: Sequence[str] = ()) -> LocalRemote:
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
    plain = not os.path.islink(dot_git) and os.path.isdir(dot_git) and not exists(join(dot_git, "commondir"))
    hooks = follow(join(path, "hooks"), stop_at)
    names = os.listdir(hooks.end) if not hooks.stopped and os.path.isdir(hooks.end) else []
    return LocalRemote(
        path,
        looked_at=True,
        is_directory=os.path.isdir(path),
        is_bare=is_bare,
        leads_elsewhere=not is_bare and not plain,
        has_hooks=any(not name.endswith(".sample") for name in names),
    )
