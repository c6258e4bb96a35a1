"""The hooks that a repository has."""

import os
import re
from typing import Literal

from msgspec import Struct

from stockade.guards import git_config
from stockade.guards.git_config import Settings
from stockade.guards.git_directories import read_small

RUNNABLE_EVENTS = ("pre-commit", "commit-msg", "pre-push")  # the only events whose hooks Stockade ever runs

Kind = Literal["script", "git-lfs"]

_HUSKY_STUB = re.compile(rb'#![^\n]*\n\. "(\$\(dirname "\$0"\)|\$\{0%/\*\})/h"\s*')
_LFS_HOOK = re.compile(rb'#!/bin/sh\n(command -v git-lfs [^\n]*\n)?git lfs [\w-]+ "\$@"\s*')


class FoundHooks(Struct, frozen=True):
    folder: str
    kinds: dict[str, Kind]  # by event, for the hook files that the worker can see
    unseen: dict[str, str]  # by event, the real path of each hook file that does not exist in the worker's sandbox
    settings: Settings  # the repository's own `hook.*`


class Hook(Struct, frozen=True):
    event: str
    name: str = ""  # set if the configuration defines the hook (`hook.NAME.*`)
    command: str = ""  # the command of such a hook
    outside: str = ""  # the hook's file, if that lies outside the grants
    runs: bool = True  # whether it runs when the policy turns hooks on

    @property
    def label(self) -> str:
        return f"{self.event} ({self.name})" if self.name else self.event


def kind_of(path: str) -> Kind | None:
    """Classify a hook file. Returns None if git would not run it, or if it would do nothing."""
    if not os.path.isfile(path) or not os.access(path, os.X_OK):
        return None
    text = read_small(path)
    if _HUSKY_STUB.fullmatch(text):  # husky writes a stub for every event, which runs the project's script if any
        folder, name = os.path.split(path)
        return "script" if os.path.isfile(os.path.join(os.path.dirname(folder), name)) else None
    # Git LFS's own hooks are told apart because they are never run: they need the remote and its credentials.
    return "git-lfs" if _LFS_HOOK.fullmatch(text) else "script"


def configured_hooks(settings: Settings, event: str) -> list[Hook]:
    """Return the hooks that the configuration defines for an event, in the order in which git runs them."""
    names: dict[str, None] = {}
    for name, value in git_config.by_subsection(settings, "hook", "event"):
        if value in (event, ""):  # an empty value clears the hook's events
            names.pop(name, None)
            if value:
                names[name] = None
    hooks = []
    for name in names:
        command = git_config.get(settings, f"hook.{name}.command")
        if command and git_config.boolean(settings, f"hook.{name}.enabled", default=True):
            hooks.append(Hook(event, name, command, runs=event in RUNNABLE_EVENTS))
    return hooks
