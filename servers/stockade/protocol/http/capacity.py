"""How much more an instance can take on, by its descriptors and its memory."""

import os
import resource
import time

MAX_AWAKE = 200  # users with sandboxes
USER_BYTES = 64 << 20  # about three times what a user with one worker holds
CALL_DESCRIPTORS = 12  # what a call may yet open
RESERVE = 100  # for /healthz, refusals and calls that need more
ENOUGH = 8192


def raise_descriptor_limit() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


class Room:
    def __init__(self) -> None:
        self._limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.most_awake = min(MAX_AWAKE, memory // USER_BYTES)
        self._used = 0
        self._counted = 0.0

    def _free(self, *, exact: bool = False) -> int:
        """A count takes a while, so it is reused as long as it leaves much to spare."""
        if exact or time.monotonic() - self._counted > (0.02 if self._used * 2 > self._limit else 0.2):
            try:
                self._used = len(os.listdir("/proc/self/fd"))
            except OSError:
                self._used = self._limit
            self._counted = time.monotonic()
        return self._limit - self._used

    def fits(self, calls: int, *, exact: bool = False) -> bool:
        return self._free(exact=exact) - calls * CALL_DESCRIPTORS >= RESERVE

    @property
    def keeps_connections(self) -> bool:
        """Idle ones must not use up what calls need."""
        return self._free() * 2 > self._limit
