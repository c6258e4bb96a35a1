"""Asking systemd about the cgroup that we are in, and for one of our own."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

PROGRAMS = Path("/usr/bin")
_RUNTIME_FOLDER = Path("/run/systemd/system")
_TIMEOUT_SECONDS = 5


def is_running() -> bool:
    return _RUNTIME_FOLDER.is_dir()


def _run(program: str, *arguments: str) -> str:
    """Run a systemd program, and return its output. Return an empty string if it fails.

    Clients pass few variables on, so the user's manager is looked for in its usual place.
    """
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"}
    with suppress(OSError, subprocess.SubprocessError):
        argv = [str(PROGRAMS / program), *arguments]
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=env,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        ).stdout.strip()
    return ""


def has_delegated(group: Path) -> bool:
    """Whether systemd has delegated the cgroup.

    A user can write to all their units' groups, but systemd manages the others.
    """
    manager = "--user" if any(folder.name.startswith("user@") for folder in group.parents) else "--system"
    return _run("systemctl", manager, "show", "--property=Delegate", "--value", "--", group.name) == "yes"


def start_scope() -> str:
    """Ask the user's manager to move this process to a delegated scope.

    Return its name, or an empty string on failure.
    """
    name = f"stockade-{os.getpid()}-{os.urandom(4).hex()}.scope"
    properties = [("PIDs", "au", "1", str(os.getpid())), ("Delegate", "b", "true")]
    properties += [("CollectMode", "s", "inactive-or-failed")]
    method = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    method += ["StartTransientUnit", "ssa(sv)a(sa(sv))"]
    values = [name, "fail", str(len(properties)), *(word for each in properties for word in each), "0"]
    return name if _run("busctl", "--user", "call", *method, *values) else ""
