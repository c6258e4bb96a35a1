"""Overlays. A private layer is one whose `upper` folder takes all that a program changes.

They are mounted in an outer namespace where several sandboxes share them, and where bubblewrap is older than 0.11.
"""

import os
import sys
from collections.abc import Mapping

from stockade_sandbox import mounting
from stockade_sandbox.spec import Overlay

UPPER = "upper"
WORK = "work"
MERGED = "merged"


def overlay_options(path: str, overlay: Overlay) -> list[str]:
    sources = [word for lower in overlay.lower for word in ("--overlay-src", lower)]
    if overlay.layer:
        return [*sources, "--overlay", f"{overlay.layer}/{UPPER}", f"{overlay.layer}/{WORK}", path]
    return [*sources, "--tmp-overlay", path]  # it is made read-only afterwards


def _scratch(overlays: Mapping[str, Overlay]) -> str:
    if shared := next((overlay.mounted_at for overlay in overlays.values() if overlay.mounted_at), None):
        return f"{os.path.dirname(shared)}/empty"
    return next(f"{overlay.layer}/{MERGED}" for overlay in overlays.values() if overlay.layer)


def merged(overlays: Mapping[str, Overlay], path: str) -> str:
    """Where one of them lies in the outer namespace."""
    return overlays[path].mounted_at or f"{_scratch(overlays)}/{list(overlays).index(path)}"


def outer_namespace(overlays: Mapping[str, Overlay]) -> list[str]:
    """What goes before bubblewrap's command line."""
    argv = [sys.executable, "-I", "-S", "-B", os.path.realpath(mounting.__file__), _scratch(overlays)]
    for path, overlay in overlays.items():
        if not overlay.mounted_at:
            argv += [merged(overlays, path), overlay.layer, *overlay.lower, ";"]
    return [*argv, "--"]
