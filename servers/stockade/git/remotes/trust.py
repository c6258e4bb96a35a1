"""Finding the trusted remotes: those whose protected branches hold the team's work and none of the model's."""

from contextlib import suppress

from stockade.calls.tool import Denied, Failure
from stockade.git.job import Located
from stockade.git.remotes.resolving import Remotes
from stockade.monitor.sandboxes.launcher import Launcher
from stockade_policy.paths import overlaps

MAX_REMOTES = 20


async def trusted_remotes(launcher: Launcher, remotes: Remotes, located: Located) -> tuple[str, ...]:
    """Return the remotes that the policy allows, except local folders that the model could write.

    The model cannot push to a protected branch. But it could commit to one directly, in a repository that it can write.
    """
    writable = (*launcher.policy.writable, *launcher.view.external_git_dirs)
    keys = (key for key, _ in located.remotes if key.startswith("remote.") and key.endswith(".url"))
    names = dict.fromkeys(key.removeprefix("remote.").removesuffix(".url") for key in keys)
    trusted = []
    for name in list(names)[:MAX_REMOTES]:
        with suppress(Denied, Failure):
            local = (await remotes.resolve(name, None)).local
            model_can_write = local and (local.leads_elsewhere or overlaps(local.path, writable))
            if not model_can_write:
                trusted.append(name)
    return tuple(trusted)
