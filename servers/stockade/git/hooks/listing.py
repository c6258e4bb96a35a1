"""Which hooks the person's own git would run for a call, and what to say of those that do not run here."""

import os
from collections.abc import Iterable, Iterator

from stockade.calls.text import lines_of, one_line, some_of
from stockade.git.hooks.found import RUNNABLE_EVENTS, Hook, configured_hooks, kind_of
from stockade.git.job import Located
from stockade.guards import git_settings
from stockade.guards.git_inputs import as_pairs
from stockade.monitor.sandboxes.launcher import Launcher
from stockade_sandbox.links import follow


def hooks_for(launcher: Launcher, located: Located, events: Iterable[str]) -> Iterator[Hook]:
    found = located.hooks
    personal_settings = git_settings.applicable(launcher.view.git_settings, located.conditions)
    settings = as_pairs(personal_settings) + found.settings
    for event in events:
        yield from configured_hooks(settings, event)
        kind = found.kinds.get(event)
        outside = ""
        if os.path.isabs(path := found.unseen.get(event, "")):
            route = follow(path, launcher.policy.writable)
            if not route.stopped and os.path.exists(route.end):
                outside = route.end
                kind = kind_of(route.end)
        if kind:
            yield Hook(event, outside=outside, runs=event in RUNNABLE_EVENTS and kind == "script")


def skipped_notice(off: Iterable[Hook], never: Iterable[Hook]) -> str:
    """Return the notice about skipped hooks. The policy could turn on the hooks in `off`, but not those in `never`."""
    lines = []
    if names := _names(off):
        lines.append(
            f"Hooks are off. Skipped: {names}. The user can set `hooks: {{run: true}}` under `git` in a policy."
        )
    if names := _names(never):
        lines.append(f"These hooks never run here. Skipped: {names}.")
    return lines_of(*lines)


def _names(hooks: Iterable[Hook]) -> str:
    return some_of(one_line(hook.label) for hook in hooks)
