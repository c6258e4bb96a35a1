"""Finding a repository's hooks."""

import os

from stockade.git.hooks import events
from stockade.git.hooks.found import FoundHooks, kind_of
from stockade.git.worker.configuration import Configuration
from stockade_policy.paths import join


def find_hooks(configuration: Configuration) -> FoundHooks:
    folder = os.path.realpath(configuration.hooks_folder)
    kinds = {}
    unseen = {}
    for name in events.ALL:
        path = join(folder, name)
        if not os.path.exists(path):
            unseen[name] = os.path.realpath(path)
        elif kind := kind_of(path):
            kinds[name] = kind
    own = tuple((key, value) for key, value in configuration.untrusted if key.startswith("hook."))
    return FoundHooks(folder, kinds, unseen, own)
