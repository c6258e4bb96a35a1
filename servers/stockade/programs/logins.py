"""Warns when a package manager's settings file is hidden because it holds a login.

The whole file is hidden, and the package manager silently goes on without any of its settings.
"""

import os
from collections.abc import Sequence

from stockade.calls.text import one_line, some_of
from stockade.guards.facts import Found
from stockade.guards.secret_rules import LOGIN

_NODE = ("npm", "npx", "pnpm", "pnpx", "yarn", "bun", "bunx")
_READERS = {
    ".npmrc": _NODE, ".yarnrc": ("yarn",), ".yarnrc.yml": ("yarn",), "bunfig.toml": ("bun", "bunx"),
    "pip.conf": ("pip", "pip3"), "uv.toml": ("uv", "uvx"), "pdm.toml": ("pdm",), "config.toml": ("cargo",),
    "config": ("bundle", "cargo"), "gradle.properties": ("gradle", "gradlew"), "settings.xml": ("mvn", "mvnw"),
    "nuget.config": ("dotnet", "nuget"), "auth.json": ("composer",),
}  # fmt: skip
_FETCH_NOTHING = ("run", "test")


def hidden_settings(found: Found, argv: Sequence[str], rule: str, *, failed: bool, missed_network: bool) -> str:
    """Return a notice if the program, or one that it may have started, would have read a hidden settings file."""
    if not failed and len(argv) > 1 and argv[1] in _FETCH_NOTHING:
        return ""
    program = os.path.basename(argv[0]) if argv else ""
    paths = sorted(
        path
        for path in found.hidden
        if (path, LOGIN) in found.facts.guarded
        and (missed_network or program in _READERS.get(os.path.basename(path).lower(), ()))
    )
    if not paths:
        return ""
    return (
        f"Hidden for a registry login, so the program had none of the settings in: {some_of(map(one_line, paths), 5)}. "
        "It may take a private package's name to the public registry, so opening the network to that is no remedy. "
        "The user can put a reference such as ${NPM_TOKEN} in the login's place, which shows the file, "
        f"and set that variable under {rule}.env if this command only installs."
    )
