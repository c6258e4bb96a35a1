"""Cgroup limits on a whole sandbox. Rlimits hold only for each process alone, and do not limit root's process count."""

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
_LIMIT_FILES = ("memory.max", "memory.high", "cpu.max")
_SCOPE_TIMEOUT_SECONDS = 5
_KERNEL_MAX_PIDS = 1 << 22
_SANDBOX_GROUP_NAME = re.compile(r"stockade-(\d+)-\d+")

_group_numbers = itertools.count(1)


class Parents(NamedTuple):
    """The cgroups under which sandboxes' groups are made. In cgroup v2 both are the same folder."""

    memory: Path
    pids: Path


def _own_groups() -> dict[str, str]:
    """Return this process's cgroup for each controller. Cgroup v2 has one for all, under the empty name."""
    lines = (line.split(":", 2) for line in OWN.read_text().splitlines())
    return {controller: path.lstrip("/") for _, controller, path in lines}


def _enable_child_groups(folder: Path) -> Parents | None:
    """Enable the controllers for child groups of this v2 cgroup. Return None if that is not possible.

    A group that has processes cannot enable them. So this process first moves into a child, if it is alone in the
    group.
    """
    if not set(_CONTROLLERS) <= set((folder / "cgroup.controllers").read_text().split()):
        return None
    if not set(_CONTROLLERS) <= set((folder / "cgroup.subtree_control").read_text().split()):
        if (folder / "cgroup.procs").read_text().split() != [str(os.getpid())]:
            return None
        # Systemd would stop Stockade along with a program.
        if systemd.is_running() and not systemd.has_delegated(folder):
            return None
        (folder / "stockade").mkdir(exist_ok=True)
        (folder / "stockade/cgroup.procs").write_text("0")
        (folder / "cgroup.subtree_control").write_text("+memory +pids")
    return Parents(folder, folder)


@cache
def inherited_parents() -> Parents | None:
    """Return the cgroups that this process was started in, if it may make groups in them.

    Call this before any child process is started.
    """
    with suppress(OSError, KeyError):
        groups = _own_groups()
        if "memory" in groups:  # version 1
            found: Parents | None = Parents(*(ROOT / name / groups[name] for name in _CONTROLLERS))
        else:
            found = _enable_child_groups(ROOT / groups[""])
        if found and all(os.access(folder, os.W_OK) for folder in found):
            for folder in found:
                _remove_left_over(folder)
            return found
    return None


@cache
def parents() -> Parents | None:
    """Return where sandboxes' groups can be made, asking systemd for a scope if needed.

    None if there is no such place.
    """
    return inherited_parents() or _move_to_own_scope()


def _move_to_own_scope() -> Parents | None:
    """Move this process into a delegated systemd scope, out of the cgroup that it shares with the client.

    Children that are already running stay in the old group.
    """
    with suppress(OSError, KeyError):
        groups = _own_groups()
        if "memory" in groups or not systemd.is_running() or not _may_leave(ROOT / groups[""]):
            return None
        scope = systemd.start_scope()
        deadline = time.monotonic() + _SCOPE_TIMEOUT_SECONDS
        while scope and time.monotonic() < deadline:
            if (folder := ROOT / _own_groups()[""]).name == scope:
                return _enable_child_groups(folder)
            time.sleep(0.005)
    return None


def _may_leave(folder: Path) -> bool:
    """Whether this process may move out of the cgroup.

    It must not escape a limit that someone has set, nor leave a service, which must be able to stop it. The unit of a
    desktop app does not count as a service.
    """
    if folder.suffix != ".scope" and not folder.name.startswith("app-"):
        return False
    for group in (folder, *folder.parents):
        if group == ROOT or group.name.startswith(("user-", "user@")):  # the scope will lie in these too
            break
        if any((group / name).exists() and not (group / name).read_text().startswith("max") for name in _LIMIT_FILES):
            return False
    return True


def _remove_left_over(folder: Path) -> None:
    """Remove the groups of Stockade processes that were killed. The kernel refuses to remove one that has processes."""
    for child in folder.iterdir():
        if (found := _SANDBOX_GROUP_NAME.fullmatch(child.name)) and not os.path.exists(f"/proc/{found[1]}"):
            with suppress(OSError):
                child.rmdir()


class Group:
    """The cgroup of one sandbox. Its methods raise `OSError`, except `remove`."""

    def __init__(self, above: Parents) -> None:
        name = f"stockade-{os.getpid()}-{next(_group_numbers)}"
        self._memory = above.memory / name
        self._pids = above.pids / name
        self._is_version_2 = above.memory == above.pids

    def make(self, memory: int, processes: int) -> None:
        for folder in {self._memory, self._pids}:
            folder.mkdir(exist_ok=True)
        (self._pids / "pids.max").write_text(str(min(processes, _KERNEL_MAX_PIDS)))
        (self._memory / ("memory.max" if self._is_version_2 else "memory.limit_in_bytes")).write_text(str(memory))
        swap = self._memory / ("memory.swap.max" if self._is_version_2 else "memory.memsw.limit_in_bytes")
        if swap.exists():
            swap.write_text("0" if self._is_version_2 else str(memory))

    def add(self, pid: int) -> None:
        """Move a process into the group. The kernel takes about 10 ms for this."""
        for folder in {self._memory, self._pids}:
            (folder / "cgroup.procs").write_text(str(pid))

    def ran_out_of_memory(self) -> bool:
        events = self._memory / ("memory.events" if self._is_version_2 else "memory.oom_control")
        return bool(re.search(r"oom_kill [1-9]", events.read_text()))

    def remove(self) -> None:
        for folder in {self._memory, self._pids}:
            with suppress(OSError):  # a later Stockade removes a group that is left
                folder.rmdir()
