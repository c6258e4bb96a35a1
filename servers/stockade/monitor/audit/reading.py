"""Reading an audit log through its rotated files, while servers write, rotate and compress it."""

import io
import os
import time
from collections.abc import Iterator
from datetime import datetime
from typing import IO

import click

from stockade.calls.text import one_line
from stockade.monitor.audit import log_parts

_MTIME_LAG = 2  # seconds by which a file's time may be behind that of its last line


class Log:
    def __init__(self, path: str) -> None:
        self.path = path
        self.parts = log_parts.parts(path)
        self.newest = self._open()
        # List the parts again until they are stable: a file rotated in between would be missed, or read twice.
        while (parts := log_parts.parts(path)) != self.parts:
            self.parts = parts
            self.newest.close()
            self.newest = self._open()

    def _open(self) -> IO[bytes]:
        try:
            return log_parts.open_file(self.path)
        except FileNotFoundError:
            if not self.parts:
                raise
        return io.BytesIO()  # the newest file was rotated, and no line has been written since

    def close(self) -> None:
        self.newest.close()

    def files(self) -> Iterator[IO[bytes]]:
        """Yield the log's open files, oldest first."""
        for part in self.parts:
            yield from log_parts.opened(part)
        yield self.newest

    def lines(self, since: datetime | None, parts: int | None = None) -> Iterator[bytes]:
        """Yield the lines of the last `parts` parts (or of all) and of the newest file.

        Skip parts older than `since`.
        """
        chosen = self.parts if parts is None else self.parts[max(0, len(self.parts) - parts) :]
        for part in chosen:
            status = log_parts.status_of(part)
            if status and (not since or status.st_mtime + _MTIME_LAG >= since.timestamp()):
                for file in log_parts.opened(part):
                    yield from _readable_lines(file)
        if self.newest.seekable():
            self.newest.seek(0)
        yield from self._new_lines()

    def _new_lines(self) -> Iterator[bytes]:
        for line in _readable_lines(self.newest):
            if not line.endswith(b"\n"):  # a server is still writing it
                if self.newest.seekable():
                    self.newest.seek(-len(line), os.SEEK_CUR)
                return
            yield line

    def further_lines(self) -> Iterator[bytes]:
        """Yield the lines that have been added since the last reading, following any rotation."""
        is_replaced = os.path.exists(self.path) and (
            isinstance(self.newest, io.BytesIO)
            or not os.path.samestat(os.stat(self.path), os.fstat(self.newest.fileno()))
        )
        yield from self._new_lines()
        if is_replaced:
            later = Log(self.path)
            new_parts = [part for part in later.parts if part not in self.parts]
            if not isinstance(self.newest, io.BytesIO):
                del new_parts[:1]  # this is the file that we have just read to its end
            yield from log_parts.lines_of(*new_parts)
            self.close()
            self.parts, self.newest = later.parts, later.newest


def _readable_lines(file: IO[bytes]) -> Iterator[bytes]:
    try:
        yield from log_parts.lines_in(file)
    except log_parts.Damaged as damaged:
        click.echo(one_line(str(damaged)), err=True)


def follow(logs: list[Log]) -> Iterator[bytes]:
    while True:
        for log in logs:
            yield from log.further_lines()
        time.sleep(0.1)
