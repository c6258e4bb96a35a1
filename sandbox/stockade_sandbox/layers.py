"""Overlays. A private layer is one whose `upper` folder takes all that a program changes.

Bubblewrap before 0.11 cannot mount one. It is then started in an outer namespace in which the overlays are mounted.
"""

import sys
from collections.abc import Mapping

from stockade_sandbox.spec import Overlay

UPPER = "upper"
WORK = "work"
MERGED = "merged"

# Paths become descriptors, since a comma or a colon in one would be read as part of the mount's options.
_MOUNT_AND_START = """
import ctypes, os, sys
libc = ctypes.CDLL(None, use_errno=True)
def check(result, what):
    if result:
        sys.exit(f"bwrap: the overlay's {what} failed: {os.strerror(ctypes.get_errno())}")
def opened(path):
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"
uid, gid = os.getuid(), os.getgid()
CLONE_NEWUSER, CLONE_NEWNS = 0x10000000, 0x20000
check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "namespace")
for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
    try:
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    except OSError as error:
        sys.exit(f"bwrap: the overlay's namespace failed: {error.strerror}")
words = iter(sys.argv[1:])
scratch = next(words)
check(libc.mount(b"tmpfs", os.fsencode(scratch), b"tmpfs", 0, None), "scratch folder")
os.mkdir(f"{scratch}/empty")
for merged in iter(words.__next__, "--"):
    layer, *lower = iter(words.__next__, ";")
    if layer:
        options = f"upperdir={opened(layer + '/upper')},workdir={opened(layer + '/work')},"
    else:
        options = ""
        lower.insert(0, f"{scratch}/empty")
    options += f"lowerdir={':'.join(map(opened, reversed(lower)))},userxattr"
    os.mkdir(merged)
    check(libc.mount(b"overlay", os.fsencode(merged), b"overlay", 0, options.encode()), "mount")
bwrap = list(words)
os.execve(bwrap[0], bwrap, {})
"""


def overlay_options(path: str, overlay: Overlay) -> list[str]:
    sources = [word for lower in overlay.lower for word in ("--overlay-src", lower)]
    if overlay.layer:
        return [*sources, "--overlay", f"{overlay.layer}/{UPPER}", f"{overlay.layer}/{WORK}", path]
    return [*sources, "--tmp-overlay", path]  # it is made read-only afterwards


def _scratch(overlays: Mapping[str, Overlay]) -> str:
    return next(f"{overlay.layer}/{MERGED}" for overlay in overlays.values() if overlay.layer)


def merged(overlays: Mapping[str, Overlay], path: str) -> str:
    """Where one of them lies in the outer namespace."""
    return f"{_scratch(overlays)}/{list(overlays).index(path)}"


def outer_namespace(overlays: Mapping[str, Overlay]) -> list[str]:
    """What goes before bubblewrap's command line."""
    argv = [sys.executable, "-I", "-S", "-c", _MOUNT_AND_START, _scratch(overlays)]
    for path, overlay in overlays.items():
        argv += [merged(overlays, path), overlay.layer, *overlay.lower, ";"]
    return [*argv, "--"]
