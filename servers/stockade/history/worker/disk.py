"""Files by their real paths. No link is followed at any step, so one that is swapped in can only cause an error."""

import errno
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from stockade.history.worker.entries import State, state_from
from stockade.worker.syscalls import open_real

LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # a FIFO in a file's place must not hang the worker


class Opened:
    """A descriptor, for a `with` block."""

    def __init__(self, path: str, flags: int, mode: int = 0) -> None:
        self._fd = open_real(path, flags, mode)

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def parent_of(path: str) -> Opened:
    return Opened(path.rpartition("/")[0] or "/", os.O_PATH | os.O_DIRECTORY)


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def state_in(folder: int, name: str) -> State | None:
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    is_link = stat.S_ISLNK(status.st_mode)
    return state_from(status, os.fsencode(os.readlink(name, dir_fd=folder)) if is_link else b"")


def state_of(path: str) -> State | None:
    """None also if a link or a file stands where a folder above it should be."""
    try:
        with parent_of(path) as folder:
            return state_in(folder, name_of(path))
    except OSError as error:
        if error.errno in NOT_THERE:
            return None
        raise


def names_in(path: str) -> list[str]:
    with Opened(path, LIST) as fd:
        return os.listdir(fd)


def below_folder(path: str) -> Iterator[tuple[str, State]]:
    """All that a folder holds, at any depth."""
    waiting = [path]
    while waiting:
        folder = waiting.pop()
        with Opened(folder, LIST) as fd:
            states = [(f"{folder}/{name}", state_in(fd, name)) for name in os.listdir(fd)]
        for inner, state in states:
            if state:
                yield inner, state
                if state.kind == "folder":
                    waiting.append(inner)


def read(path: str, size: int) -> bytes | None:
    """None unless it is a readable file of that size."""
    with suppress(OSError), Opened(path, _READ) as fd:
        data = os.read(fd, size + 1)
        return data if len(data) == size else None
    return None


def copy_content(source: int, target: int) -> None:
    while os.sendfile(target, source, None, 1 << 24):
        pass


def make(path: str, state: State, source: str | bytes = b"") -> None:
    """Make what `state` describes. A file gets those bytes, or that path's. A folder stays open to its owner."""
    with parent_of(path) as folder, ExitStack() as stack:
        name = name_of(path)
        if state.kind == "link":
            os.symlink(state.target, name, dir_fd=folder)
            return
        if state.kind == "folder":
            os.mkdir(name, 0o700, dir_fd=folder)
            os.fchmod(stack.enter_context(Opened(path, LIST)), state.mode | 0o700)
            return
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with open(fd, "wb") as file:
            if isinstance(source, bytes):
                file.write(source)
                file.flush()
            else:
                copy_content(stack.enter_context(Opened(source, _READ)), fd)
            os.fchmod(fd, state.mode)
            os.utime(fd, ns=(state.mtime, state.mtime))


def make_folders(path: str) -> None:
    """Of our own, on the way to a file that waits to land."""
    if not state_of(path):
        make_folders(path.rpartition("/")[0])
        make(path, State("folder", 0o700))


def set_mode(path: str, mode: int) -> None:
    with Opened(path, os.O_PATH) as fd:
        os.chmod(f"/proc/self/fd/{fd}", mode)


@contextmanager
def with_rights(folder: int) -> Iterator[None]:
    """For as long as it takes, the folder's owner may change it."""
    mode = stat.S_IMODE(os.fstat(folder).st_mode)
    closed = mode & 0o700 != 0o700
    if closed:
        os.chmod(f"/proc/self/fd/{folder}", mode | 0o700)
    try:
        yield
    finally:
        if closed:
            os.chmod(f"/proc/self/fd/{folder}", mode)


def remove(path: str) -> None:
    """One of our own, with all that is in it, if it exists."""
    try:
        with parent_of(path) as folder:
            try:
                os.unlink(name_of(path), dir_fd=folder)
            except IsADirectoryError:
                shutil.rmtree(name_of(path), dir_fd=folder)
    except (OSError, RecursionError):
        if state_of(path):  # closed folders, or very deep ones
            run("chmod", "-R", "u+rwX", "--", path)
            if not run("rm", "-rf", "--", path):
                raise


def mount_points() -> set[str]:
    """Nothing can be renamed across one, even where both sides are on one file system."""
    with open("/proc/self/mountinfo", "rb") as file:
        fields = [line.split(b" ")[4] for line in file]
    return {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), each)) for each in fields}


def run(*argv: str) -> bool:
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
