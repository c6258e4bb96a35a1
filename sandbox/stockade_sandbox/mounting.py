"""Mounts overlays, gives up the right to mount, and then becomes the command that follows.

It runs below a bubblewrap that has made a namespace for it. Where AppArmor restricts those, only bubblewrap may.

Arguments: an empty folder to work in; for each overlay its place, its layer, its lower folders and `;`; `--`; and the
command. Without a command, it prints its process id and stays until its input ends. For each byte of that, it has the
overlays with a layer forget the names that they have looked up, and then answers with a byte.
"""

import ctypes
import os
import sys

_MS_REMOUNT = 32
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_CLEAR_ALL = 4

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        sys.exit(f"the overlay's {what} failed: {os.strerror(ctypes.get_errno())}")


def _fd_path(path: str) -> str:
    """Open the path, and return its name under /proc.

    A comma or a colon in the real path would be read as a mount option.
    """
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _mount(mount_point: str, layer: str, lower: list[str], empty: str) -> None:
    if layer:
        # Unless it is volatile, unmounting waits until the layer's whole file system is on the disk.
        options = f"upperdir={_fd_path(layer + '/upper')},workdir={_fd_path(layer + '/work')},volatile,"
    else:
        options = ""
        lower = [empty, *lower]  # a read-only overlay needs at least two lower folders
    options += f"lowerdir={':'.join(map(_fd_path, reversed(lower)))},userxattr"
    os.mkdir(mount_point)
    _check(_libc.mount(b"overlay", os.fsencode(mount_point), b"overlay", 0, options.encode()), "mount")


def main() -> None:
    words = iter(sys.argv[1:])
    scratch = next(words)
    _check(_libc.mount(b"tmpfs", os.fsencode(scratch), b"tmpfs", 0, None), "scratch folder")
    empty = f"{scratch}/empty"
    os.mkdir(empty)
    with_layers = []
    for mount_point in iter(words.__next__, "--"):
        layer, *lower = iter(words.__next__, ";")
        _mount(mount_point, layer, lower, empty)
        if layer:
            with_layers.append(os.fsencode(mount_point))
    if command := list(words):
        _check(_libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0), "dropping of capabilities")
        os.execve(command[0], command, {})
    print(os.getpid(), flush=True)
    while os.read(0, 1):
        for each in with_layers:
            _check(_libc.mount(None, each, None, _MS_REMOUNT, None), "remount")
        os.write(1, b".")


if __name__ == "__main__":
    main()
