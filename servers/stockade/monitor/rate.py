"""A token bucket that holds one minute's calls."""

import math
import time

from stockade_policy.decision import Decision, allow, deny

_ALLOWED = allow("limits.calls_per_minute")


class Rate:
    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._tokens = float(per_minute)
        self._refilled_at = time.monotonic()

    def take(self) -> Decision:
        """Take one token, or deny the call if the bucket is empty."""
        now = time.monotonic()
        per_second = self._per_minute / 60
        self._tokens = min(self._per_minute, self._tokens + (now - self._refilled_at) * per_second)
        self._refilled_at = now
        if self._tokens < 1:
            wait = math.ceil((1 - self._tokens) / per_second)
            return deny("limits.calls_per_minute", f"over {self._per_minute} calls a minute", f"Wait {wait} s.")
        self._tokens -= 1
        return _ALLOWED
