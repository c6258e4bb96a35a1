"""Reloading: when the policy's file or the ceiling changes, a new gate replaces the one in force."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from stockade.guards.stamp import Stamp, stamp
from stockade.monitor.gate import Gate
from stockade_policy.ceiling import location as ceiling
from stockade_policy.loading.load import pins_path
from stockade_policy.loading.users import NOBODY
from stockade_policy.policy import Policy
from stockade_sandbox import runtime

POLL_SECONDS = 0.25

# Makes a gate from the client's roots. Given None, it makes a gate that only lists what any root would allow.
ForRoots = Callable[[Sequence[str] | None], Gate]

_log = logging.getLogger(__name__)


class _Stamps(NamedTuple):
    policy: list[Stamp]  # of its files and their pins
    ceiling: list[object]


def _policy_stamps(policy: Policy) -> list[Stamp]:
    return [stamp(path) for path in (*policy.sources, *map(pins_path, policy.sources))]


def _ceiling_stamps(policy: Policy) -> list[object]:
    """Return a stamp of each of the ceiling's files, with the owner and mode of its folder.

    The folder itself is not stamped, since unrelated files may come and go in it.
    """
    found: list[object] = []
    sources = policy.ceiling.sources if policy.ceiling else [ceiling.PATH]
    for path in filter(ceiling.exists, sources):
        found.append(stamp(path))
        with suppress(OSError):
            folder = os.stat(os.path.dirname(path))
            found.append((folder.st_uid, folder.st_mode))
    return found


class ReloadingGate:
    def __init__(self, build: Callable[[], Gate]) -> None:
        self._build = build
        self._retiring: set[asyncio.Task[None]] = set()
        self.gate = build()
        self._loaded = self._current_stamps()

    def _current_stamps(self) -> _Stamps:
        return _Stamps(_policy_stamps(self.gate.policy), _ceiling_stamps(self.gate.policy))

    @property
    def busy(self) -> bool:
        return bool(self.gate.running_calls or self._retiring)

    def start(self) -> None:
        for warning in self.gate.policy.warnings:
            if NOBODY not in warning:  # such a warning is about a per-user folder, which each user gets later
                _log.warning("%s", warning)
        for service in self.gate.services:
            service.warm()

    def replace(self, gate: Gate) -> None:
        """Put a new gate in force. Calls that are running finish under the old policy."""
        self.gate.hand_over(gate)
        task = asyncio.create_task(self.gate.retire())
        self.gate = gate
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    async def watch(self, changed: Callable[[], Awaitable[None]]) -> None:
        """Poll the policy's files and the ceiling for ever. Reload when they change, and then await `changed`."""
        seen = self._loaded
        obeyed_ceiling = self._loaded.ceiling
        while True:
            await asyncio.sleep(POLL_SECONDS)
            earlier = seen
            seen = self._current_stamps()
            # A file that is half saved can be valid and lack its denials, so it must be the same in two polls.
            if seen == earlier and seen != self._loaded:
                self._loaded = seen
                try:
                    self.replace(self._build())
                except Exception as error:
                    # The old policy may stay only under the ceiling that it was checked against. Nor may it stay after
                    # an upgrade: the new policy may be valid and stricter, and only its code fail to load.
                    if seen.ceiling == obeyed_ceiling and not self.gate.stop_reason and not runtime.is_upgraded():
                        _log.error("The changed policy is not used, and the old one stays: %s", error)
                        continue
                    when = "after the upgrade" if runtime.is_upgraded() else "under the ceiling"
                    _log.error("Every call is refused, since the policy does not load %s: %s", when, error)
                    self.gate.stop(str(error))
                    await self.gate.suspend()  # a third-party server could otherwise go on working between calls
                else:
                    obeyed_ceiling = seen.ceiling
                    _log.warning("The changed policy is in force (sha256 %s).", self.gate.policy.digest[:12])
                    self.start()
                await changed()

    async def close(self) -> None:
        await self.gate.close()
        await asyncio.gather(*self._retiring)
