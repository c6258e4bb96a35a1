"""Chooses the folders that a program's layer covers. A mount inside a grant is covered separately."""

import dataclasses
import os
from collections import Counter
from typing import NamedTuple

from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.mounts import current_table
from stockade.programs import overlays
from stockade_policy.paths import upwards, within_any
from stockade_sandbox import mount_table
from stockade_sandbox.spec import SandboxSpec

MAX_MASKS = 100  # in a read grant; with more, a layer is quicker than a mount for each


class Covering(NamedTuple):
    writable: tuple[str, ...] = ()
    only_to_hide: tuple[str, ...] = ()  # read grants, covered only to hide paths in them
    read_only: tuple[str, ...] = ()  # mounted read-only instead: they are read-only mounts, or can have no overlay

    @property
    def roots(self) -> tuple[str, ...]:
        return *self.writable, *self.only_to_hide

    def applied_to(self, spec: SandboxSpec) -> SandboxSpec:
        write = [path for path in dict.fromkeys((*spec.write, *self.writable)) if path not in self.read_only]
        return dataclasses.replace(spec, read=(*spec.read, *self.read_only), write=tuple(write))


def mount_of(spec: SandboxSpec, path: str) -> str | None:
    """Return the nearest mount above `path`, or None if there is none or `path` is itself a mount."""
    nearest = next((above for above in upwards(path) if above in spec.read or above in spec.write), None)
    return None if nearest == path else nearest


async def covering(launcher: Launcher, spec: SandboxSpec) -> Covering:
    """Choose the folders to cover, starting from the grants that `spec` can write.

    A read grant that can have no overlay stays read-only, since making it seem writable is not worth a copy.
    """
    files = launcher.policy.files
    writable = [path for path in spec.write if path not in spec.read and os.path.isdir(path)]
    counts = Counter(mount_of(spec, path) for path in spec.masks)
    to_hide = sorted(root for root in set(files.roots).intersection(spec.read) if counts[root] > MAX_MASKS)
    optional = [path for path in writable if not within_any(path, files.write_roots)]
    obstacles = await overlays.obstacles(launcher, optional)
    read_only = [path for path in optional if path in obstacles]
    writable = [path for path in writable if path not in read_only]

    mounts = current_table()
    for root in writable:  # the list grows during the loop, so mounts inside mounts are found too
        for mount in mount_table.mounts_below(mounts, root):
            is_shown = mount_of(spec, mount.path) in writable and not within_any(mount.path, spec.masks)
            if is_shown and os.path.isdir(mount.path) and mount.path not in writable:
                if mount.is_read_only:
                    read_only.append(mount.path)
                else:
                    writable.append(mount.path)
    return Covering(tuple(writable), tuple(to_hide), tuple(read_only))
