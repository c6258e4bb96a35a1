"""The numbers that put changes in order. All of an account's histories share one counter, through hard links."""

import fcntl
import os
import time

_COUNTER_BYTES = 8
_MAX_NUMBER = 1 << 62  # a larger stored number means that the counter is damaged


def next_number(path: str, after: int = 0) -> int:
    """Advance the counter at `path`, and return a number greater than `after`.

    The number never falls behind the clock, so the order also survives the loss of the counter.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        last = int.from_bytes(os.pread(fd, _COUNTER_BYTES, 0))
        number = max(last + 1 if last < _MAX_NUMBER else 0, after + 1, time.time_ns())
        os.pwrite(fd, number.to_bytes(_COUNTER_BYTES), 0)
        return number
    finally:
        os.close(fd)
