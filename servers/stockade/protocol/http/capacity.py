"""How much more an instance can take on, by its descriptors and its memory."""

import os
import resource
import time

MAX_AWAKE = 200  # users that have sandboxes at one time
USER_BYTES = 64 << 20  # about three times what a user with one worker holds
CALL_DESCRIPTORS = 12  # descriptors that a call may yet open
RESERVED_DESCRIPTORS = 100  # descriptors kept for /healthz, refusals and calls that need more
RECOMMENDED_DESCRIPTORS = 8192  # a lower limit on open files gets a warning


def raise_descriptor_limit() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


class Capacity:
    def __init__(self) -> None:
        self._limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.max_awake = min(MAX_AWAKE, memory // USER_BYTES)
        self._used = 0
        self._counted_at = 0.0

    def _free(self, *, exact: bool = False) -> int:
        """Return how many descriptors are free.

        Counting is slow, so a count is reused: for longer if over half are free.
        """
        max_age_seconds = 0.02 if self._used * 2 > self._limit else 0.2
        if exact or time.monotonic() - self._counted_at > max_age_seconds:
            try:
                self._used = len(os.listdir("/proc/self/fd"))
            except OSError:
                self._used = self._limit
            self._counted_at = time.monotonic()
        return self._limit - self._used

    def fits(self, calls: int, *, exact: bool = False) -> bool:
        return self._free(exact=exact) - calls * CALL_DESCRIPTORS >= RESERVED_DESCRIPTORS

    @property
    def can_keep_connections(self) -> bool:
        """Whether connections may be kept alive. Idle ones must not use up the descriptors that calls need."""
        return self._free() * 2 > self._limit
