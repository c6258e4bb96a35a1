"""The programs that run outside a sandbox: the person's git, ssh and credential helpers.

No such program is taken from a write grant, and none gets a PATH, or any other variable, that leads into one.
"""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from stockade.calls.tool import Failure
from stockade.guards.finder import barrier
from stockade_policy.paths import within_any
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.links import follow, trusted_folders, trusted_program

MAX_OUTPUT_BYTES = 4 << 20

_REMOVED_PREFIXES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_CONFIG", "GIT_INDEX_FILE", "PWD", "OLDPWD")
_ALWAYS_KEPT = ("HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GCM_INTERACTIVE": "never", "LC_ALL": "C.UTF-8"}


def system_program(name: str, untrusted: Sequence[str] = ()) -> str:
    if found := trusted_program(name, SYSTEM_PATH.split(":"), untrusted):
        return found
    raise Failure(f"{name} is not installed in {SYSTEM_PATH}. Install it with the system's package manager.")


def search_path(policy: Policy) -> list[str]:
    return trusted_folders(os.get_exec_path(), policy.writable)


def _leads_into_write_grant(policy: Policy, value: str) -> bool:
    words = value.replace(":", " ").replace("=", " ").split()
    paths = [word for word in (*value.split(":"), *words) if word.startswith("/")]
    return any(follow(path, barrier(policy, path)).stopped for path in paths)


def environment(policy: Policy) -> dict[str, str]:
    """Return our environment without any variable that leads into a write grant.

    Through a variable such as PYTHONPATH or LD_PRELOAD, a helper would run code that the model wrote.
    """
    kept = {}
    for name, value in os.environ.items():
        if name in _ALWAYS_KEPT or not (name.startswith(_REMOVED_PREFIXES) or _leads_into_write_grant(policy, value)):
            kept[name] = value
    home = kept.get("HOME", "")
    if os.path.isdir(home) and follow(home, policy.writable).stopped:
        kept["PYTHONNOUSERSITE"] = "1"  # the model could plant code in ~/.local/lib
    return kept | _NO_PROMPTS | {"PATH": ":".join(search_path(policy)) or SYSTEM_PATH}


def remove_writable_import_paths(policy: Policy) -> None:
    """Remove from `sys.path` each entry that leads into a write grant, except Stockade's own installation.

    Python puts the working directory and PYTHONPATH first, and some of our imports come late. Without this, the monitor
    could import a module that the model wrote.
    """
    ours, _ = runtime.installation()

    def trusted(entry: str) -> bool:
        route = follow(os.path.abspath(entry), policy.writable)
        return not route.stopped or within_any(route.end, ours)

    sys.path[:] = filter(trusted, sys.path)


async def run(argv: Sequence[str], env: Mapping[str, str], stdin: str = "") -> tuple[int, str, str]:
    """Run a program outside any sandbox, and return its exit code, stdout and stderr."""
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd="/", start_new_session=True
    )
    assert process.stdin and process.stdout and process.stderr

    async def drain(stream: asyncio.StreamReader) -> str:
        try:
            await stream.readexactly(MAX_OUTPUT_BYTES)
        except asyncio.IncompleteReadError as ended:
            return os.fsdecode(ended.partial)
        raise Failure(f"{os.path.basename(argv[0])} printed over 4 MB of configuration. Shorten it.")

    try:
        with suppress(ConnectionError, RuntimeError):
            process.stdin.write(os.fsencode(stdin))
            process.stdin.close()
        out, errors = await asyncio.gather(drain(process.stdout), drain(process.stderr))
        return await process.wait(), out, errors
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
