"""Mounts overlays in a namespace of its own, and then becomes the command that follows.

Arguments: an empty folder to work in; for each overlay its place, its layer, its lower folders and `;`; `--`; and the
command. Without a command, it prints its process id and stays until its input ends. For each byte of that, it has the
overlays forget the names that they have looked up, and then answers with a byte.
"""

import ctypes
import os
import sys

_NEW_USER_AND_MOUNT_NAMESPACE = 0x10000000 | 0x20000
_REMOUNT = 32

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        sys.exit(f"bwrap: the overlay's {what} failed: {os.strerror(ctypes.get_errno())}")


def _opened(path: str) -> str:
    """A comma or a colon in the path itself would be read as part of the mount's options."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _enter_new_namespace() -> None:
    uid, gid = os.getuid(), os.getgid()
    _check(_libc.unshare(_NEW_USER_AND_MOUNT_NAMESPACE), "namespace")
    for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
        try:
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        except OSError as error:
            sys.exit(f"bwrap: the overlay's namespace failed: {error.strerror}")


def _mount(place: str, layer: str, lower: list[str], empty: str) -> None:
    if layer:
        options = f"upperdir={_opened(layer + '/upper')},workdir={_opened(layer + '/work')},"
    else:
        options = ""
        lower = [empty, *lower]  # a read-only overlay needs two
    options += f"lowerdir={':'.join(map(_opened, reversed(lower)))},userxattr"
    os.mkdir(place)
    _check(_libc.mount(b"overlay", os.fsencode(place), b"overlay", 0, options.encode()), "mount")


def main() -> None:
    _enter_new_namespace()
    words = iter(sys.argv[1:])
    scratch = next(words)
    _check(_libc.mount(b"tmpfs", os.fsencode(scratch), b"tmpfs", 0, None), "scratch folder")
    os.mkdir(empty := f"{scratch}/empty")
    places = []
    for place in iter(words.__next__, "--"):
        layer, *lower = iter(words.__next__, ";")
        _mount(place, layer, lower, empty)
        places.append(os.fsencode(place))
    if command := list(words):
        os.execve(command[0], command, {})
    print(os.getpid(), flush=True)
    while os.read(0, 1):
        for each in places:
            _check(_libc.mount(None, each, None, _REMOUNT, None), "remount")
        os.write(1, b".")


if __name__ == "__main__":
    main()
