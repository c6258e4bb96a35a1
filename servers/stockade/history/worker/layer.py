"""A program's private layer: making it, measuring it and throwing it away.

Its `upper` folder holds what the program wrote. A deleted name is a whiteout there, and a replaced folder is opaque.
"""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress

from stockade.guards.birth_time import birth_time_ns
from stockade.history.steps import Layer
from stockade.history.worker import disk
from stockade_policy.paths import below, join, upwards, within
from stockade_sandbox.layers import MERGED, OPAQUE, UPPER, WORK

BLOCK = 4096  # the fewest bytes that an entry counts for
UNMEASURABLE = 1 << 62  # the size of a layer that cannot be measured, which exceeds every limit

_OWN_WHITEOUT = stat.S_IFIFO | stat.S_ISVTX  # a container's file system refuses to make the kernel's kind
# The overlay leaves these folders with no permissions, the last two if it is volatile.
_CLOSED_BY_OVERLAY = (f"{WORK}/work", f"{WORK}/work/incompat", f"{WORK}/work/incompat/volatile")


def written_to(layer: Layer) -> dict[str, str]:
    """Map each grant and store to the folder that has what the program wrote there."""
    parts = layer.grants | {store.path: store.layer for store in layer.stores}
    parts |= {path: copy.folder for path, copy in layer.copies.items()}
    return {path: join(folder, UPPER) for path, folder in parts.items()}


def uppers(layer: Layer) -> dict[str, str]:
    return {path: upper for path, upper in written_to(layer).items() if path in layer.grants}


def _parts(layer: Layer) -> list[str]:
    return [*layer.grants.values(), *(store.layer for store in layer.stores)]


def is_whiteout(status: os.stat_result) -> bool:
    return (stat.S_ISCHR(status.st_mode) and status.st_rdev == 0) or status.st_mode == _OWN_WHITEOUT


def make_whiteout(place: str) -> None:
    """Mark a name as deleted, in a layer that is never mounted. The kernel would not recognise this whiteout."""
    os.mknod(place, _OWN_WHITEOUT)


def remove_overlay_marks(place: str) -> None:
    for name in os.listxattr(place):
        if name.startswith("user.overlay."):
            os.removexattr(place, name)


def prepare(layer: Layer) -> None:
    """Create the layer's folders, with each hidden path marked as deleted.

    A hidden `.git` becomes an empty folder instead, since many tools look for one.
    """
    for folder in _parts(layer):
        os.mkdir(folder, 0o700)
        for name in (UPPER, WORK, MERGED):
            os.mkdir(join(folder, name), 0o700)
    for root, upper in uppers(layer).items():
        if root in layer.copies:
            continue
        above = {root}
        for path in layer.hidden:
            if max((each for each in layer.grants if within(path, each)), key=len) != root:
                continue
            place = join(upper, below(path, root))
            os.makedirs(os.path.dirname(place), 0o700, exist_ok=True)
            above.update(each for each in upwards(os.path.dirname(path)) if within(each, root))
            if path.endswith("/.git"):
                os.mkdir(place)
                os.setxattr(place, OPAQUE, b"y")
            else:
                os.mknod(place, stat.S_IFCHR, 0)
        for path in sorted(above, reverse=True):  # the program sees these folders' modes and times
            status = os.lstat(path)
            os.utime(join(upper, below(path, root)), ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(join(upper, below(path, root)), stat.S_IMODE(status.st_mode))


def uncovered(layer: Layer) -> list[str]:
    """Return the hidden paths whose whiteout or empty folder is not the one that `prepare` made.

    While nothing lies below a whiteout, the program can make the whiteout go. It can also leave a new one afterwards.
    """

    def has_original_cover(path: str) -> bool:
        root = max((root for root in layer.grants if within(path, root)), key=len)
        if root in layer.copies:  # nothing lies below a copy
            return True
        place = join(uppers(layer)[root], below(path, root))
        with suppress(OSError), disk.parent_of(place) as folder:
            status = os.lstat(disk.name_of(place), dir_fd=folder)
            if stat.S_ISDIR(status.st_mode):
                born = birth_time_ns(disk.name_of(place), folder)
                return (born or status.st_ctime_ns) <= layer.covered_at
            return is_whiteout(status) and status.st_ctime_ns <= layer.covered_at
        return False

    return [path for path in layer.hidden if not has_original_cover(path)]


def _walk(upper: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each entry below `upper`.

    The program may still be running, and may have closed a folder to hide its contents.
    """
    waiting = [upper]
    while waiting:
        folder = waiting.pop()
        found = []
        with suppress(FileNotFoundError, NotADirectoryError), ExitStack() as stack:
            place = stack.enter_context(disk.Opened(folder, os.O_PATH | os.O_DIRECTORY))
            if os.fstat(place).st_mode & 0o500 != 0o500:
                stack.enter_context(disk.with_owner_access(place))
            for name in disk.names_in(folder):
                with suppress(FileNotFoundError):
                    found.append((f"{folder}/{name}", os.lstat(name, dir_fd=place)))
        yield from found
        waiting += [path for path, status in found if stat.S_ISDIR(status.st_mode)]


def weight(status: os.stat_result) -> int:
    return max(BLOCK, status.st_blocks * 512)


def measure(layer: Layer, free: Mapping[int, int] = {}) -> int:
    """Return the bytes that the program has written. `free` maps inodes to the bytes of each that do not count."""
    total = 0
    for upper in written_to(layer).values():
        try:
            weights = {status.st_ino: weight(status) for _, status in _walk(upper)}
            total += sum(max(0, size - free.get(inode, 0)) for inode, size in weights.items())
        except PermissionError:  # below a closed folder
            total += BLOCK if disk.run("chmod", "-R", "u+rX", "--", upper) else UNMEASURABLE
        except OSError as error:
            if error.errno not in disk.NOT_THERE:  # such as a path that is too long to look at
                return UNMEASURABLE
    return total


def _changed_paths(path: str, place: str, hidden: set[str]) -> Iterator[str]:
    """Yield the topmost paths that the program changed."""
    with suppress(OSError):
        for entry in list(os.scandir(place)):
            inner = join(path, entry.name)
            if not entry.is_dir(follow_symlinks=False):
                if inner not in hidden or not is_whiteout(entry.stat(follow_symlinks=False)):
                    yield inner
            elif os.path.isdir(inner) and not os.path.islink(inner):
                yield from _changed_paths(inner, entry.path, hidden)
            elif inner not in hidden or os.listdir(entry.path):
                yield f"{inner}/"


def changed_paths(layer: Layer) -> list[str]:
    """Return the topmost paths that the program has changed."""
    hidden = set(layer.hidden)
    return sorted(path for root, upper in uppers(layer).items() for path in _changed_paths(root, upper, hidden))


def remove(layer: Layer) -> None:
    for folder in _parts(layer):
        with suppress(OSError):
            for name in _CLOSED_BY_OVERLAY:
                os.chmod(join(folder, name), 0o700)
    disk.remove(layer.folder)
