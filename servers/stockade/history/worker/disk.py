"""File operations on real paths.

No link is followed at any step, so a link that is swapped in can only cause an error.
"""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Self

from stockade.history.worker import attributes
from stockade.history.worker.entries import State, state_from
from stockade.worker.syscalls import open_beneath, open_real
from stockade_sandbox import mount_table

LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # a FIFO in a file's place must not hang the worker
SPECIAL_FILES = {b"p": stat.S_IFIFO, b"s": stat.S_IFSOCK}  # the kinds that need no privilege to make

_FICLONE = 0x40049409
_MAX_READ_BYTES = 1 << 16
_MAX_SENDFILE_BYTES = 1 << 24
_NAMES_AT_ONCE = 15  # how many components to open at a time, if a path is too long for one system call


def _open(path: str, flags: int, mode: int) -> int:
    try:
        return open_real(path, flags, mode)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    names = path.split("/")[1:]
    fd = open_real("/", os.O_PATH)
    for start in range(0, len(names), _NAMES_AT_ONCE):
        end = start + _NAMES_AT_ONCE
        above = fd
        try:
            wanted = (flags, mode) if end >= len(names) else (os.O_PATH, 0)
            fd = open_beneath(above, "/".join(names[start:end]), *wanted)
        finally:
            os.close(above)
    return fd


class Opened:
    """Opens a path without following links, and closes the descriptor at the end of a `with` block."""

    def __init__(self, path: str, flags: int, mode: int = 0) -> None:
        self._fd = _open(path, flags, mode)

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def parent_of(path: str) -> Opened:
    return Opened(path.rpartition("/")[0] or "/", os.O_PATH | os.O_DIRECTORY)


class Parents:
    """Reaches many paths without following links. A folder stays open while the paths that are asked for lie in it."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._fd = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._path is not None:
            self._path = None
            os.close(self._fd)

    def of(self, path: str) -> int:
        """Return the path's folder, which is valid until the next call."""
        folder = path.rpartition("/")[0]
        if folder != self._path:
            self._close()
            self._fd = _open(folder or "/", os.O_PATH | os.O_DIRECTORY, 0)
            self._path = folder
        return self._fd

    def open(self, path: str) -> int:
        """Return a descriptor for reading, which the caller must close."""
        return os.open(name_of(path), READ | os.O_NOFOLLOW, dir_fd=self.of(path))


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def state_in(folder: int, name: str) -> State | None:
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(status.st_mode):
        return state_from(status, os.fsencode(os.readlink(name, dir_fd=folder)))
    return state_from(status)


def state_of(path: str) -> State | None:
    """Return the path's state.

    Return None if it is missing, or if a link or a file is where a parent folder should be.
    """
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


def walk(path: str) -> Iterator[tuple[str, State]]:
    """Yield the path and state of everything in a folder, at any depth."""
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
    """Return the file's content, or None unless it is a readable file of exactly that size."""
    with suppress(OSError), Opened(path, READ) as fd:
        data = os.read(fd, size + 1)
        return data if len(data) == size else None
    return None


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def data_ranges(fd: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of a file, between two offsets, that are not holes."""
    while start < end:
        try:
            start = os.lseek(fd, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        stop = min(end, os.lseek(fd, start, os.SEEK_HOLE))
        if start < stop:
            yield start, stop
        start = max(stop, start + 1)


def copy_range(source: int, target: int, start: int, end: int) -> None:
    """Copy a range of `source` to the current position of `target`, and truncate `target` after it.

    Holes stay holes.
    """
    shift = os.lseek(target, 0, os.SEEK_CUR) - start
    for first, last in data_ranges(source, start, end):
        os.lseek(target, first + shift, os.SEEK_SET)
        while first < last:
            sent = os.sendfile(target, source, first, min(last - first, _MAX_SENDFILE_BYTES))
            if not sent:
                break
            first += sent
    os.ftruncate(target, os.lseek(target, end + shift, os.SEEK_SET))


def copy_content(source: int, target: int) -> None:
    """Replace the content of a newly opened `target` with that of `source`.

    They share blocks if the file system can do that. A watcher of the target hears of it even if both are empty.
    """
    status = os.fstat(source)
    size = status.st_size
    is_target_empty = not os.fstat(target).st_size
    if is_target_empty and 0 < size <= min(_MAX_READ_BYTES, status.st_blocks * 512):  # small, and without holes
        write_all(target, os.pread(source, size, 0))
        return
    if not is_target_empty and list(islice(data_ranges(source, 0, size), 2)) != [(0, size)]:
        os.ftruncate(target, 0)  # the old content would show through the holes
    try:
        fcntl.ioctl(target, _FICLONE, source)
    except OSError:
        copy_range(source, target, 0, size)
    else:
        os.ftruncate(target, os.lseek(target, size, os.SEEK_SET))


def make(path: str, state: State, source: str | bytes = b"") -> None:
    """Create what `state` describes. A folder keeps full access for its owner.

    A file's content is `source`, which is either bytes or the path of a file to copy. If the state has no attributes on
    record, a copy gets those of its source.
    """
    if state.kind == "file":
        _make_file(path, state, source)
        return
    with parent_of(path) as folder:
        name = name_of(path)
        if state.kind == "link":
            os.symlink(state.target, name, dir_fd=folder)
        elif state.kind == "other":
            os.mknod(name, SPECIAL_FILES[state.target], dir_fd=folder)
            set_mode(path, state.mode)
        else:
            os.mkdir(name, 0o700, dir_fd=folder)
            with Opened(path, LIST) as fd:
                attributes.apply(fd, state.attributes, state.mode | 0o700)


def _make_file(path: str, state: State, source: str | bytes) -> None:
    wanted = state.attributes
    with Opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600) as fd:
        if isinstance(source, bytes):
            write_all(fd, source)
        else:
            with Opened(source, READ) as original:
                copy_content(original, fd)
                if wanted is None:
                    wanted = attributes.read(original) or None
        attributes.apply(fd, wanted, state.mode)
        os.utime(fd, ns=(state.mtime, state.mtime))


def rename(source: str, target: str) -> None:
    """Rename within one mount, even if the mode of our own source folder, or of its parent, forbids that."""
    with parent_of(source) as folder, parent_of(target) as other, with_owner_access(folder), ExitStack() as stack:
        if stat.S_ISDIR(os.lstat(name_of(source), dir_fd=folder).st_mode):  # moving it changes its `..`
            stack.enter_context(with_owner_access(stack.enter_context(Opened(source, os.O_PATH))))
        os.rename(name_of(source), name_of(target), src_dir_fd=folder, dst_dir_fd=other)


def sync(path: str) -> None:
    with Opened(path, READ) as fd:
        os.fsync(fd)


def make_folders(path: str) -> None:
    """Create a private folder and its missing parents, on the way to a file that waits to land."""
    if not state_of(path):
        make_folders(path.rpartition("/")[0])
        make(path, State("folder", 0o700))


def set_mode(path: str, mode: int) -> None:
    with Opened(path, os.O_PATH) as fd:
        if stat.S_IMODE(os.fstat(fd).st_mode) != mode:  # for a foreign group, any chmod drops the setgid bit
            os.chmod(f"/proc/self/fd/{fd}", mode)


@contextmanager
def with_owner_access(folder: int) -> Iterator[None]:
    """If we own the folder but its mode shuts us out, give ourselves full access until the block ends."""
    status = os.fstat(folder)
    mode = stat.S_IMODE(status.st_mode)
    closed = mode & 0o700 != 0o700 and status.st_uid == os.geteuid()
    closed = closed and not os.access(f"/proc/self/fd/{folder}", os.R_OK | os.W_OK | os.X_OK, effective_ids=True)
    if closed:
        os.chmod(f"/proc/self/fd/{folder}", mode | 0o700)
    try:
        yield
    finally:
        if closed:
            os.chmod(f"/proc/self/fd/{folder}", mode)


def remove(path: str) -> None:
    """Remove a file or folder of Stockade's own, with all that is in it, if it exists."""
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
    """Return all mount points. Nothing can be renamed across one, even if both sides are on one file system."""
    return {mount.path for mount in mount_table.read()}


def run(*argv: str) -> bool:
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
