"""Limits on a whole sandbox. Resource limits hold for each process alone, and for root not on their number."""

import itertools
import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from stockade_sandbox import systemd

ROOT = Path("/sys/fs/cgroup")
OWN = Path("/proc/self/cgroup")
_CONTROLLERS = ("memory", "pids")
_LIMITS = ("memory.max", "memory.high", "cpu.max")
_MOVING_SECONDS = 5
_LEFT_OVER = re.compile(r"stockade-(\d+)-\d+")

_numbers = itertools.count(1)


class Parents(NamedTuple):
    """Where a sandbox's groups go. In version 2 the two are one."""

    memory: Path
    pids: Path


def _own_groups() -> dict[str, str]:
    """By controller. Version 2 has one for all, under the empty name."""
    lines = (line.split(":", 2) for line in OWN.read_text().splitlines())
    return {controller: path.lstrip("/") for _, controller, path in lines}


def _divide(folder: Path) -> Parents | None:
    """In version 2, a group with processes cannot hand controllers down. So we step into a child, if we are alone."""
    if not set(_CONTROLLERS) <= set((folder / "cgroup.controllers").read_text().split()):
        return None
    if not set(_CONTROLLERS) <= set((folder / "cgroup.subtree_control").read_text().split()):
        if (folder / "cgroup.procs").read_text().split() != [str(os.getpid())]:
            return None
        if systemd.is_running() and not systemd.has_delegated(folder):  # it would stop us along with a program
            return None
        (folder / "stockade").mkdir(exist_ok=True)
        (folder / "stockade/cgroup.procs").write_text("0")
        (folder / "cgroup.subtree_control").write_text("+memory +pids")
    return Parents(folder, folder)


@cache
def as_started() -> Parents | None:
    """In the group in which we were started, if that is ours to divide. Call it before any child is started."""
    with suppress(OSError, KeyError):
        groups = _own_groups()
        if "memory" in groups:  # version 1
            found: Parents | None = Parents(*(ROOT / name / groups[name] for name in _CONTROLLERS))
        else:
            found = _divide(ROOT / groups[""])
        if found and all(os.access(folder, os.W_OK) for folder in found):
            for folder in found:
                _remove_left_over(folder)
            return found
    return None


@cache
def parents() -> Parents | None:
    """None if we have no cgroup to divide, and get none."""
    return as_started() or _in_own_scope()


def _in_own_scope() -> Parents | None:
    """A client starts its servers in its own group. Our children stay there."""
    with suppress(OSError, KeyError):
        groups = _own_groups()
        if "memory" in groups or not systemd.is_running() or not _may_leave(ROOT / groups[""]):
            return None
        scope = systemd.start_scope()
        deadline = time.monotonic() + _MOVING_SECONDS
        while scope and time.monotonic() < deadline:
            if (folder := ROOT / _own_groups()[""]).name == scope:
                return _divide(folder)
            time.sleep(0.005)
    return None


def _may_leave(folder: Path) -> bool:
    """Not a group that someone has limited, nor a service, which must be able to stop us. A desktop's app is none."""
    if folder.suffix != ".scope" and not folder.name.startswith("app-"):
        return False
    for group in (folder, *folder.parents):
        if group == ROOT or group.name.startswith(("user-", "user@")):  # the scope will lie in these too
            break
        if any((group / name).exists() and not (group / name).read_text().startswith("max") for name in _LIMITS):
            return False
    return True


def _remove_left_over(folder: Path) -> None:
    """By a Stockade that was killed. The kernel keeps a group that has processes."""
    for child in folder.iterdir():
        if (found := _LEFT_OVER.fullmatch(child.name)) and not os.path.exists(f"/proc/{found[1]}"):
            with suppress(OSError):
                child.rmdir()


class Group:
    """Its methods raise `OSError`."""

    def __init__(self, above: Parents) -> None:
        name = f"stockade-{os.getpid()}-{next(_numbers)}"
        self._memory = above.memory / name
        self._pids = above.pids / name
        self._is_version_2 = above.memory == above.pids

    def make(self, memory: int, processes: int) -> None:
        for folder in {self._memory, self._pids}:
            folder.mkdir(exist_ok=True)
        (self._pids / "pids.max").write_text(str(min(processes, 1 << 22)))
        (self._memory / ("memory.max" if self._is_version_2 else "memory.limit_in_bytes")).write_text(str(memory))
        swap = self._memory / ("memory.swap.max" if self._is_version_2 else "memory.memsw.limit_in_bytes")
        if swap.exists():
            swap.write_text("0" if self._is_version_2 else str(memory))

    def add(self, pid: int) -> None:
        """The kernel takes about 10 ms for this."""
        for folder in {self._memory, self._pids}:
            (folder / "cgroup.procs").write_text(str(pid))

    def ran_out_of_memory(self) -> bool:
        events = self._memory / ("memory.events" if self._is_version_2 else "memory.oom_control")
        return bool(re.search(r"oom_kill [1-9]", events.read_text()))

    def remove(self) -> None:
        for folder in {self._memory, self._pids}:
            folder.rmdir()
