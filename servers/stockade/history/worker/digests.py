"""The hash of a content: SHA-256 over its size, and over each block that is not all zeros, with that block's offset.

So a hole costs no time, and a sparse file has the same hash as one that is filled with zeros.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from stockade.history.worker import disk

_BLOCK = 1 << 16
_ZEROS = bytes(_BLOCK)


def _of_blocks(size: int, blocks: Iterable[tuple[int, bytes]]) -> bytes:
    digest = hashlib.sha256(size.to_bytes(8))
    for offset, block in blocks:
        if not _ZEROS.startswith(block):
            digest.update(offset.to_bytes(8))
            digest.update(block)
    return digest.digest()


def of_bytes(data: bytes) -> bytes:
    return _of_blocks(len(data), ((offset, data[offset : offset + _BLOCK]) for offset in range(0, len(data), _BLOCK)))


def of_open_file(fd: int, size: int) -> bytes:
    """Of its first `size` bytes."""

    def blocks() -> Iterator[tuple[int, bytes]]:
        offset = 0
        for start, end in disk.data_ranges(fd, 0, size) if size > _BLOCK else [(0, size)]:
            offset = max(offset, start - start % _BLOCK)
            while offset < end:
                yield offset, os.pread(fd, min(_BLOCK, size - offset), offset)
                offset += _BLOCK

    return _of_blocks(size, blocks())


def of_file(path: str) -> bytes:
    """Empty if it cannot be read."""
    with suppress(OSError), disk.Opened(path, disk.READ) as fd:
        return of_open_file(fd, os.fstat(fd).st_size)
    return b""
