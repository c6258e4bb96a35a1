"""The files that the audit log has rotated into: their names and order, reading them, and compressing them.

A part is known by its name without `.gz`, which never changes. So a reader cannot miss a part or read one twice.
"""

import gzip
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import IO, cast

from stockade.monitor.audit.chain import Link, link_of
from stockade.monitor.locks import liveness

COMPRESSED = ".gz"
_UNFINISHED = ".gz.tmp"
# A count and the time of the rotation, or a number alone.
_SUFFIX = re.compile(r"(?P<part>\.(?P<number>\d+)(?:-(?P<time>\d{8}T\d{12}Z))?)(?:\.gz(?:\.tmp)?)?", re.ASCII)


class Damaged(Exception):
    """A compressed file cannot be read to its end."""


def _suffixes(log: str) -> list[re.Match[str]]:
    folder, name = os.path.split(log)
    try:
        names = os.listdir(folder or ".")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [found for each in names if each.startswith(name) and (found := _SUFFIX.fullmatch(each, len(name)))]


def _oldest_first_key(suffix: re.Match[str]) -> tuple[int, str]:
    number = int(suffix["number"])
    if suffix["time"]:
        return number, suffix["time"]
    return -number, ""  # older servers wrote a number alone, which is highest for the oldest file


def parts(log: str) -> list[str]:
    """Return the names of the rotated parts, oldest first."""
    return list(dict.fromkeys(log + suffix["part"] for suffix in sorted(_suffixes(log), key=_oldest_first_key)))


def is_part(path: str, log: str) -> bool:
    return path.startswith(log) and bool(_SUFFIX.fullmatch(path, len(log)))


def log_of(path: str) -> str | None:
    """Return the log that `path` would be a part of, going by its name."""
    found = re.fullmatch(f"(.+?){_SUFFIX.pattern}", path, re.ASCII)
    return found[1] if found else None


def next_name(log: str) -> str:
    """Name the next part. The count gives the order whatever the clock does, and the time keeps names distinct."""
    count = max((int(suffix["number"]) for suffix in _suffixes(log) if suffix["time"]), default=0)
    return f"{log}.{count + 1:06}-{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z"


def open_file(path: str) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path) if path.endswith(COMPRESSED) else open(path, "rb"))


def lines_in(file: IO[bytes]) -> Iterator[bytes]:
    try:
        while line := file.readline():
            yield line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise Damaged(f"{file.name} is damaged, and cannot be read to its end.") from None


def opened(part: str) -> Iterator[IO[bytes]]:
    """Yield the part's open file, or nothing if the part has been deleted.

    The plain file is tried first, since it is removed only once the compressed one is complete.
    """
    for path in (part, part + COMPRESSED):
        try:
            file = open_file(path)
        except FileNotFoundError:
            continue
        with file:
            yield file
        return


def compressed_copy_differs(part: str) -> bool:
    """Return whether a part has both a plain and a compressed file, and the two disagree.

    The plain file may be longer, since a line can be added late.
    """
    with suppress(FileNotFoundError), open_file(part) as plain, open_file(part + COMPRESSED) as packed:
        return any(plain.read(len(line)) != line for line in lines_in(packed))
    return False


def lines_of(*names: str) -> Iterator[bytes]:
    """Yield all the lines that can be read. Damage is skipped here, and reported by `--verify`."""
    for name in names:
        for file in opened(name):
            with suppress(Damaged):
                yield from lines_in(file)


def first_link(part: str) -> Link | None:
    return link_of(next(lines_of(part), b"").removesuffix(b"\n"))


def status_of(part: str) -> os.stat_result | None:
    for path in (part, part + COMPRESSED):
        with suppress(FileNotFoundError):
            return os.stat(path)
    return None


def size_of(part: str) -> int:
    status = status_of(part)
    return status.st_size if status else 0


def delete(part: str) -> None:
    for ending in (_UNFINISHED, COMPRESSED, ""):
        with suppress(FileNotFoundError):
            os.unlink(part + ending)


def sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def compress(part: str) -> None:
    """Compress the part, unless that is done or another server is doing it. It can be rerun after a crash."""
    with suppress(FileNotFoundError, BlockingIOError), liveness.claim_file(part) as plain:
        status = os.stat(part)
        fd = os.open(part + _UNFINISHED, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        with open(fd, "wb") as target:
            with gzip.GzipFile("", "wb", 6, target) as packed:
                shutil.copyfileobj(plain, packed, 1 << 20)
            target.flush()
            os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.fsync(fd)
        os.rename(part + _UNFINISHED, part + COMPRESSED)
        sync(os.path.dirname(part))
        if os.fstat(plain.fileno()).st_size == plain.tell():  # a server that gave up on the lock may have added a line
            os.unlink(part)
