"""Overlays. A private layer is one whose `upper` folder takes all that a program changes.

An outer bubblewrap makes a namespace, `mounting` mounts them in it, and the sandbox is then made from there.
"""

import os
import sys
from collections.abc import Mapping

from stockade_sandbox import mounting
from stockade_sandbox.spec import Overlay

UPPER = "upper"
WORK = "work"
MERGED = "merged"
OPAQUE = "user.overlay.opaque"  # marks a folder that shows nothing of those below it


def to_mount(overlays: Mapping[str, Overlay]) -> list[str]:
    return [path for path, overlay in overlays.items() if overlay.lower and not overlay.mounted_at]


def _scratch(overlays: Mapping[str, Overlay]) -> str:
    """Return an empty folder, on which the outer namespace keeps its mounts."""
    if shared := next((overlay.mounted_at for overlay in overlays.values() if overlay.mounted_at), None):
        return f"{os.path.dirname(shared)}/empty"
    return next(f"{overlay.layer}/{MERGED}" for overlay in overlays.values() if overlay.layer)


def source_of(overlays: Mapping[str, Overlay], path: str) -> str:
    """The folder that the sandbox is to show at `path`."""
    overlay = overlays[path]
    if not overlay.lower:
        return f"{overlay.layer}/{UPPER}"
    return overlay.mounted_at or f"{_scratch(overlays)}/{list(overlays).index(path)}"


def outer_arguments(overlays: Mapping[str, Overlay]) -> list[str]:
    """Return the arguments of the outer bubblewrap, which mounts the overlays.

    Append the command that is to see them.
    """
    argv = ["--unshare-user", "--cap-add", "ALL", "--dev-bind", "/", "/", "--"]
    argv += [sys.executable, "-I", "-S", "-B", os.path.realpath(mounting.__file__), _scratch(overlays)]
    for path in to_mount(overlays):
        argv += [source_of(overlays, path), overlays[path].layer, *overlays[path].lower, ";"]
    return [*argv, "--"]
