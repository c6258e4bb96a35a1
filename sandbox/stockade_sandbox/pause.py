"""Making a tree of processes stand still, though they may try to wake each other."""

import asyncio
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 10.0  # a process that is writing to the disk stops only afterwards

_STILL = re.compile(rb"^State:\t[TtZX]", re.MULTILINE)
_SWITCHES = re.compile(rb"ctxt_switches:\t(\d+)")

Snapshot = dict[int, list[object]]  # each process, parents first, with how often its threads have run


def is_possible() -> bool:
    return os.path.exists("/proc/thread-self/children")


def _stop_what_runs(root: int, signalled: set[int]) -> Snapshot | None:
    """None unless all of it stood still. A parent is stopped before its children, one of which it may wait for."""
    snapshot: Snapshot = {}
    all_still = True
    waiting = [root]
    while waiting:
        pid = waiting.pop()
        try:
            threads = [Path(f"/proc/{pid}/task/{name}") for name in os.listdir(f"/proc/{pid}/task")]
            states = [(thread / "status").read_bytes() for thread in threads]
            if pid in signalled and all(map(_STILL.search, states)):
                snapshot[pid] = [_SWITCHES.findall(state) for state in states]
                waiting += [int(child) for thread in threads for child in (thread / "children").read_bytes().split()]
            else:
                all_still = False
                signalled.add(pid)
                os.kill(pid, signal.SIGSTOP)
        except (FileNotFoundError, ProcessLookupError):
            all_still = False
    return snapshot if all_still else None


async def pause(root: int) -> list[int] | None:
    """The processes, once none has run between two looks. None if that does not happen."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    signalled: set[int] = set()  # under a debugger, one that runs can look stopped
    while time.monotonic() < deadline:
        snapshot = _stop_what_runs(root, signalled)
        if snapshot and snapshot == _stop_what_runs(root, signalled):
            return list(snapshot)
        await asyncio.sleep(0.001)
    return None


def resume(processes: list[int]) -> None:
    """Children first, so that no parent sees one stopped."""
    for pid in reversed(processes):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
