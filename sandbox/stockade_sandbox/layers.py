"""A private layer over a folder: an overlay whose `upper` folder takes all that a program changes.

Bubblewrap before 0.11 cannot mount one. It is then started in an outer namespace in which the overlay is mounted.
"""

import sys
from collections.abc import Mapping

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
uid, gid = os.getuid(), os.getgid()
CLONE_NEWUSER, CLONE_NEWNS = 0x10000000, 0x20000
check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "namespace")
for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
    try:
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    except OSError as error:
        sys.exit(f"bwrap: the overlay's namespace failed: {error.strerror}")
end = sys.argv.index("--")
for at in range(1, end, 4):
    *paths, merged = sys.argv[at : at + 4]
    lower, upper, work = (f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in paths)
    options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
    check(libc.mount(b"overlay", os.fsencode(merged), b"overlay", 0, options.encode()), "mount")
os.execve(sys.argv[end + 1], sys.argv[end + 1 :], {})
"""


def overlay_options(path: str, layer: str) -> list[str]:
    return ["--overlay-src", path, "--overlay", f"{layer}/{UPPER}", f"{layer}/{WORK}", path]


def outer_namespace(layers: Mapping[str, str]) -> list[str]:
    """What goes before bubblewrap's command line. Each overlay then lies at its layer's `merged`."""
    argv = [sys.executable, "-I", "-S", "-c", _MOUNT_AND_START]
    for path, layer in layers.items():
        argv += [path, f"{layer}/{UPPER}", f"{layer}/{WORK}", f"{layer}/{MERGED}"]
    return [*argv, "--"]
