"""The audit log's newest file, to which several servers add lines in turn."""

import fcntl
import math
import os
import stat
import threading
import time
from contextlib import suppress
from functools import cache

from stockade.monitor.audit import log_parts
from stockade.monitor.audit.chain import MAX_ENDING, ORIGIN, Link, Start, chained, last_link, start_of
from stockade.monitor.audit.log_retention import Full, plan_rotation, tidy
from stockade_policy.model import Audit

LOCK_SECONDS = 1.0


class LogFile:
    """Its methods raise `OSError`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd = -1
        self._inode = (0, 0)
        self._head = ORIGIN
        self._end = -1  # the file's size after our last line
        self._impatient_until = 0.0
        self._is_untidy = True  # a server may have ended before it had tidied
        self.tidying: threading.Thread | None = None

    def ensure_room(self, settings: Audit) -> None:
        status = self._status()
        if not status:
            status = self._open()
        if status.st_size >= settings.max_bytes:
            plan_rotation(self._path, settings)

    def _status(self) -> os.stat_result | None:
        """None if the path now leads to another file, as after a rotation."""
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
        self._end = -1
        return status

    def _lock(self) -> None:
        """A program that may read the log could hold the lock. It must not keep a line out."""
        deadline = 0.0
        while True:
            try:
                return fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                now = time.monotonic()
                deadline = deadline or now + LOCK_SECONDS
                if now < self._impatient_until:
                    return None
                if now > deadline:
                    self._impatient_until = now + 10 * LOCK_SECONDS
                time.sleep(0.0001)

    def append(self, record: bytes, settings: Audit, *, even_if_full: bool = False) -> bytes:
        """`record` is a JSON object. Gives the line as it was written."""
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
        with suppress(FileNotFoundError):  # a server that gave up on the lock has done it
            os.rename(self._path, log_parts.next_name(self._path))
        self._is_untidy = True
        return new_start

    def _write(
        self, record: bytes, status: os.stat_result, settings: Audit, start: Start, new_start: Start | None
    ) -> bytes:
        size = status.st_size
        is_file = stat.S_ISREG(status.st_mode)
        before = b""
        if is_file and size != self._end:
            self._catch_up(size)
            if size and os.pread(self._fd, 1, size - 1) != b"\n":
                before = b"\n"
        start = self._head.start or start
        if new_start and new_start.seq >= start.seq:
            start = new_start
        # It never falls, so a server with a shorter `keep_for` cannot delete another's lines early.
        until = max(self._head.until, math.ceil(time.time() + settings.keep_for))
        line, link = chained(record, self._head, start, until, is_first=is_file and not size)
        data = b"%b%b\n" % (before, line)
        self._end = -1
        if os.write(self._fd, data) < len(data):
            raise OSError(0, "the disk is full")
        self._head = link
        self._end = size + len(data)
        if is_file and self._is_untidy:
            self._tidy(start)
        return line

    def _catch_up(self, size: int) -> None:
        """If lines have been taken away, ours follows the last that we know of, and so shows the gap."""
        stored = self._stored_head(size)
        if stored.seq > self._head.seq:
            self._head = stored if stored.start else stored._replace(start=self._head.start, until=self._head.until)

    def _stored_head(self, size: int) -> Link:
        link = self._last_link(self._fd, size)
        for part in () if link else log_parts.parts(self._path)[-1:]:
            try:
                with open(part, "rb") as file:
                    link = self._last_link(file.fileno(), os.fstat(file.fileno()).st_size)
            except FileNotFoundError:  # it has been compressed
                link = last_link(log_parts.lines_of(part))
        return link or ORIGIN

    @staticmethod
    def _last_link(fd: int, size: int) -> Link | None:
        ending = os.pread(fd, MAX_ENDING + 1, max(0, size - MAX_ENDING - 1))
        if link := last_link(ending.removesuffix(b"\n").split(b"\n")[-1:]):
            return link
        # The last line was cut short, or is from a version that made no chain.
        with open(fd, "rb", closefd=False) as file:
            file.seek(0)
            return last_link(file)

    def _stored_start(self) -> Start:
        """As the last line has it. Only if that does not say are the oldest lines taken as they are."""
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            return Start(1)
        claimed = self._stored_head(status.st_size).start
        return claimed or start_of(log_parts.lines_of(*log_parts.parts(self._path), self._path))

    def _tidy(self, start: Start) -> None:
        """Beside the calls. If the last round still runs, a later line begins the next."""
        if self.tidying and self.tidying.is_alive():
            return
        self._is_untidy = False
        if log_parts.parts(self._path):
            self.tidying = threading.Thread(target=tidy, args=(self._path, start), name="audit", daemon=True)
            self.tidying.start()


@cache
def log_file(path: str) -> LogFile:
    """One for all of an HTTP server's users, and from one policy to the next."""
    return LogFile(path)
