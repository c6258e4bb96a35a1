"""The gate that is in force. When the policy's file or the ceiling changes, a valid one replaces it."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from stockade.guards.stamp import Stamp, stamp
from stockade.monitor.gate import Gate
from stockade_policy.ceiling import location as ceiling
from stockade_policy.loading.load import pins_path
from stockade_policy.loading.users import NOBODY
from stockade_policy.policy import Policy
from stockade_sandbox import runtime

POLL_SECONDS = 0.25

ForRoots = Callable[[Sequence[str] | None], Gate]  # with None, one that only shows what any root would allow

_log = logging.getLogger(__name__)


def _stamps(policy: Policy) -> list[Stamp]:
    return [stamp(path) for path in (*policy.sources, *map(pins_path, policy.sources))]


def _ceiling_stamps(policy: Policy) -> list[object]:
    """With the rights on their folders, where other files may come and go."""
    found: list[object] = []
    for path in filter(ceiling.exists, policy.ceiling.sources if policy.ceiling else [ceiling.PATH]):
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
        self._loaded = self._look()

    def _look(self) -> tuple[list[Stamp], list[object]]:
        return _stamps(self.gate.policy), _ceiling_stamps(self.gate.policy)

    @property
    def busy(self) -> bool:
        return bool(self.gate.running or self._retiring)

    def start(self) -> None:
        for warning in self.gate.policy.warnings:
            if NOBODY not in warning:  # about a folder that each user gets in time
                _log.warning("%s", warning)
        for service in self.gate.services:
            service.warm()

    def replace(self, gate: Gate) -> None:
        """Calls that are running finish under the old policy."""
        self.gate.hand_over(gate)
        task = asyncio.create_task(self.gate.retire())
        self.gate = gate
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    async def watch(self, changed: Callable[[], Awaitable[None]]) -> None:
        seen = self._loaded
        _, obeyed = self._loaded
        while True:
            await asyncio.sleep(POLL_SECONDS)
            earlier = seen
            seen = self._look()
            # A file that is half saved can be valid and lack its denials, so it must first stand still.
            if seen == earlier and seen != self._loaded:
                self._loaded = seen
                try:
                    self.replace(self._build())
                except Exception as error:
                    # After an upgrade the policy may be valid and stricter, and only its code fail to load.
                    if seen[1] == obeyed and not self.gate.stopped and not runtime.is_upgraded():
                        _log.error("The changed policy is not used, and the old one stays: %s", error)
                        continue
                    when = "after the upgrade" if runtime.is_upgraded() else "under the ceiling"
                    _log.error("Every call is refused, since the policy does not load %s: %s", when, error)
                    self.gate.stop(str(error))
                    await self.gate.rest()  # a third-party server can work between calls
                else:
                    _, obeyed = seen
                    _log.warning("The changed policy is in force (sha256 %s).", self.gate.policy.digest[:12])
                    self.start()
                await changed()

    async def close(self) -> None:
        await self.gate.close()
        await asyncio.gather(*self._retiring)
