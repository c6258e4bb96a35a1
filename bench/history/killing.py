"""`kill -9` of a process that the test has started, with all that lies below it."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.0002


def _children(pid):
    found = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split())
    return found


def _family(pid):
    return [pid, *(below for child in _children(pid) for below in _family(child))]


def _kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def kill_tree(process, spared=()):
    """Orphans become children of the test, so this returns only when the last of them has ended."""
    os.kill(process.pid, signal.SIGSTOP)  # or it would mend what its workers leave
    _kill(reversed(_family(process.pid)))
    process.wait()
    end_orphans(spared)


def end_orphans(spared=()):
    while orphans := [pid for pid in _children(os.getpid()) if pid not in spared]:
        _kill(orphans)
        for pid in orphans:
            os.waitpid(pid, 0)


def times_of(folders):
    times = []
    for folder in folders:
        with suppress(OSError):
            times.append(os.lstat(folder).st_mtime_ns)
    return times


def wait_for_a_change(folders, times, has_ended):
    """Landings are short. Most would be missed by a kill that only waits for a random time."""
    deadline = time.monotonic() + 10
    while times_of(folders) == times and not has_ended() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
