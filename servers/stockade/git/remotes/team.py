"""The remotes whose protected branches hold the team's work, and none of the model's."""

from contextlib import suppress

from stockade.calls.tool import Denied, Failure
from stockade.git.job import Located
from stockade.git.remotes.resolving import Remotes
from stockade.monitor.sandboxes.launcher import Launcher
from stockade_policy.paths import overlaps

MAX_REMOTES = 20


async def trusted_remotes(launcher: Launcher, remotes: Remotes, located: Located) -> tuple[str, ...]:
    """No push reaches a protected branch, but the model could commit on that of a repository which it can write."""
    writable = (*launcher.policy.writable, *launcher.view.external_git_dirs)
    keys = (key for key, _ in located.remotes if key.startswith("remote.") and key.endswith(".url"))
    names = dict.fromkeys(key.removeprefix("remote.").removesuffix(".url") for key in keys)
    trusted = []
    for name in list(names)[:MAX_REMOTES]:
        with suppress(Denied, Failure):
            local = (await remotes.resolve(name, None)).local
            if not local or not (local.leads_elsewhere or overlaps(local.path, writable)):
                trusted.append(name)
    return tuple(trusted)
