"""The hash of a content: SHA-256 over its size, and over each block that is not all zeros, with that block's offset.

So a hole costs no time, and a sparse file has the same hash as one that is filled with zeros.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from stockade.history.worker import disk

_BLOCK_BYTES = 1 << 16
_ZEROS = bytes(_BLOCK_BYTES)


def _of_blocks(size: int, blocks: Iterable[tuple[int, bytes]]) -> bytes:
    digest = hashlib.sha256(size.to_bytes(8))
    for offset, block in blocks:
        if not _ZEROS.startswith(block):
            digest.update(offset.to_bytes(8))
            digest.update(block)
    return digest.digest()


def of_bytes(data: bytes) -> bytes:
    offsets = range(0, len(data), _BLOCK_BYTES)
    return _of_blocks(len(data), ((offset, data[offset : offset + _BLOCK_BYTES]) for offset in offsets))


def of_open_file(fd: int, size: int) -> bytes:
    """Return the hash of the file's first `size` bytes."""
    return _of_blocks(size, _blocks_with_data(fd, size) if size > _BLOCK_BYTES else [(0, os.pread(fd, size, 0))])


def _blocks_with_data(fd: int, size: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    for start, end in disk.data_ranges(fd, 0, size):
        offset = max(offset, start - start % _BLOCK_BYTES)
        while offset < end:
            yield offset, os.pread(fd, min(_BLOCK_BYTES, size - offset), offset)
            offset += _BLOCK_BYTES


def of_file(path: str) -> bytes:
    """Return the file's hash, or b"" if the file cannot be read."""
    with suppress(OSError), disk.Opened(path, disk.READ) as fd:
        return of_open_file(fd, os.fstat(fd).st_size)
    return b""
