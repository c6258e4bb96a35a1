"""Whether a folder can be shown through an overlay here. The kernel is asked once for each pair of file systems."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable

from stockade.history.layer_folders import locked_folder
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.mounts import current_table
from stockade.monitor.sandboxes.specs import bare_spec
from stockade_policy.paths import join
from stockade_sandbox import mount_table, namespace
from stockade_sandbox.diagnose import NoLayer
from stockade_sandbox.layers import MERGED, OPAQUE, UPPER, WORK
from stockade_sandbox.spec import Overlay

# The result of each trial mount. The key is the layers' device, the folder's device, and whether the overlay is
# writable.
_obstacles: dict[tuple[int, int, bool], str] = {}


async def obstacles(launcher: Launcher, folders: Iterable[str], *, writable: bool = True) -> dict[str, str]:
    """Return those of the folders that can have no overlay, each with the reason."""
    launcher.history.open()
    mounts = current_table()
    device = os.lstat(launcher.history.layers).st_dev
    found = {}
    for folder in filter(os.path.isdir, folders):
        if inner := mount_table.mounts_below(mounts, folder):
            found[folder] = f"{inner[0].path} is a mount inside it"
            continue
        status = os.lstat(folder)
        if writable and status.st_uid == os.geteuid() and status.st_gid != os.getegid():
            found[folder] = "it has another group than yours, and an overlay cannot change such files"
            continue
        key = device, status.st_dev, writable
        if key not in _obstacles:
            _obstacles[key] = await _try_mount(launcher, folder, writable)
        if _obstacles[key]:
            found[folder] = _obstacles[key]
    return found


async def _try_mount(launcher: Launcher, folder: str, writable: bool) -> str:
    """Try to mount an overlay on the folder. Return why that failed, or an empty string."""
    layers = launcher.history.layers
    with locked_folder(layers) as own, tempfile.TemporaryDirectory(dir=own) as layer:
        for name in (UPPER, WORK, MERGED):
            os.mkdir(join(layer, name))
        # The second entry has no lower folder, so no overlay is mounted for it. It only gives the first a place.
        overlays = {folder: Overlay((folder,), layer if writable else ""), layer: Overlay((), layer)}
        try:
            if writable:
                os.setxattr(layer, OPAQUE, b"y")  # without extended attributes, an overlay mounts and then misbehaves
            (await namespace.mount(dataclasses.replace(bare_spec(launcher.policy), overlays=overlays))).close()
        except (OSError, NoLayer) as error:
            kind = mount.kind if (mount := mount_table.mount_of(current_table(), layers)) else "unknown"
            cause = error.strerror if isinstance(error, OSError) else error
            return f"the kernel makes no overlay with its layer on {kind} ({cause})"
    return ""
