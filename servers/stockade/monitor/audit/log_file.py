"""The audit log's newest file, to which several servers add lines in turn."""

import fcntl
import math
import os
import stat
import threading
import time
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from stockade.monitor.audit import log_parts
from stockade.monitor.audit.chain import MAX_ENDING_BYTES, ORIGIN, Link, Start, chained, last_link, start_of
from stockade.monitor.audit.log_retention import Full, plan_rotation, tidy
from stockade_policy.model import Audit

LOCK_SECONDS = 1.0


class LogFile:
    """Appends chained lines, and rotates the file when it is full. Its methods raise `OSError`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd = -1
        self._inode = (0, 0)
        self._head = ORIGIN
        self._size_after_our_line = -1  # the file's size after our last line
        self._no_waiting_until = 0.0
        self._needs_tidying = True  # an earlier server may have ended before it had tidied
        self.tidying: threading.Thread | None = None

    def ensure_room(self, settings: Audit) -> None:
        status = self._status()
        if not status:
            status = self._open()
        if status.st_size >= settings.max_bytes:
            plan_rotation(self._path, settings)

    def _status(self) -> os.stat_result | None:
        """Return the open file's status, or None if the path now leads to another file, as after a rotation."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return None
        return status if (status.st_dev, status.st_ino) == self._inode else None

    def _open(self) -> os.stat_result:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        if self._fd >= 0:
            os.close(self._fd)
        status = os.fstat(fd)
        self._fd = fd
        self._inode = (status.st_dev, status.st_ino)
        self._size_after_our_line = -1
        return status

    def _lock(self) -> None:
        """Take the lock, or give up after a second. For ten seconds after that, do not wait for the lock at all.

        Any program that can read the log could hold its lock, and must not be able to keep a line out.
        """
        deadline = 0.0
        while True:
            try:
                return fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                now = time.monotonic()
                deadline = deadline or now + LOCK_SECONDS
                if now < self._no_waiting_until:
                    return None
                if now > deadline:
                    self._no_waiting_until = now + 10 * LOCK_SECONDS
                time.sleep(0.0001)

    def append(self, record: bytes, settings: Audit, *, even_if_full: bool = False) -> bytes:
        """Append `record`, which is a JSON object, and return the line as it was written."""
        if self._fd < 0:
            self._open()
        start = self._head.start or self._stored_start()  # this can take seconds, so no lock is held
        new_start = None
        while True:
            self._lock()
            try:
                status = self._status()
                if status and status.st_size < settings.max_bytes:
                    return self._write(record, status, settings, start, new_start)
                if status:
                    try:
                        new_start = self._rotate(status, settings)
                    except Full:
                        if not even_if_full:
                            raise
                        return self._write(record, status, settings, start, None)
            finally:
                fcntl.flock(self._fd, fcntl.LOCK_UN)
            self._open()

    def _rotate(self, status: os.stat_result, settings: Audit) -> Start | None:
        new_start = plan_rotation(self._path, settings)
        self._catch_up(status.st_size)
        with suppress(FileNotFoundError):  # a server that gave up on the lock has rotated the file already
            os.rename(self._path, log_parts.next_name(self._path))
        self._needs_tidying = True
        return new_start

    def _write(
        self, record: bytes, status: os.stat_result, settings: Audit, start: Start, new_start: Start | None
    ) -> bytes:
        size = status.st_size
        is_file = stat.S_ISREG(status.st_mode)
        missing_line_break = b""
        if is_file and size != self._size_after_our_line:
            self._catch_up(size)
            if size and os.pread(self._fd, 1, size - 1) != b"\n":
                missing_line_break = b"\n"
        start = self._head.start or start
        if new_start and new_start.seq >= start.seq:
            start = new_start
        # `until` never falls, so a server with a shorter `keep_for` cannot delete another server's lines early.
        until = max(self._head.until, math.ceil(time.time() + settings.keep_for))
        line, link = chained(record, self._head, start, until, is_first=is_file and not size)
        data = b"%b%b\n" % (missing_line_break, line)
        self._size_after_our_line = -1
        if os.write(self._fd, data) < len(data):
            raise OSError(0, "the disk is full")
        self._head = link
        self._size_after_our_line = size + len(data)
        if is_file and self._needs_tidying:
            self._tidy(start)
        return line

    def _catch_up(self, size: int) -> None:
        """Move the head on to the file's last line, if other servers have written since.

        The head never moves back. If lines were removed, our next line therefore shows the gap.
        """
        stored = self._stored_head(size)
        if stored.seq > self._head.seq:
            self._head = stored if stored.start else replace(stored, start=self._head.start, until=self._head.until)

    def _stored_head(self, size: int) -> Link:
        """Return the last link on disk: in the newest file or, if that has none, in the latest rotated part."""
        if link := self._last_link(self._fd, size):
            return link
        parts = log_parts.parts(self._path)
        if not parts:
            return ORIGIN
        try:
            with open(parts[-1], "rb") as file:
                link = self._last_link(file.fileno(), os.fstat(file.fileno()).st_size)
        except FileNotFoundError:  # the part has been compressed
            link = last_link(log_parts.lines_of(parts[-1]))
        return link or ORIGIN

    @staticmethod
    def _last_link(fd: int, size: int) -> Link | None:
        ending = os.pread(fd, MAX_ENDING_BYTES + 1, max(0, size - MAX_ENDING_BYTES - 1))
        if link := last_link(ending.removesuffix(b"\n").split(b"\n")[-1:]):
            return link
        # The last line was cut short, or is from a version that made no chain.
        with open(fd, "rb", closefd=False) as file:
            file.seek(0)
            return last_link(file)

    def _stored_start(self) -> Start:
        """Return the start that the last line claims.

        Only if it claims none is the start read from the oldest lines.
        """
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            return Start(1)
        claimed = self._stored_head(status.st_size).start
        return claimed or start_of(log_parts.lines_of(*log_parts.parts(self._path), self._path))

    def _tidy(self, start: Start) -> None:
        """Delete and compress old parts in a thread. If the last such thread still runs, a later line tries again."""
        if self.tidying and self.tidying.is_alive():
            return
        self._needs_tidying = False
        if log_parts.parts(self._path):
            self.tidying = threading.Thread(target=tidy, args=(self._path, start), name="audit", daemon=True)
            self.tidying.start()


@cache
def log_file(path: str) -> LogFile:
    """Return the one `LogFile` for this path, which all HTTP users and successive policies share."""
    return LogFile(path)
