"""Questions to the user's own git and ssh. They run in the front, so none may run a repository's program."""

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from stockade.calls.tool import Failure
from stockade_sandbox.bwrap import SYSTEM_PATH

MAX_ANSWER = 4 << 20

_ABOUT_A_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_CONFIG", "GIT_INDEX_FILE")
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GCM_INTERACTIVE": "never", "LC_ALL": "C.UTF-8"}


def program(name: str) -> str:
    if found := shutil.which(name, path=SYSTEM_PATH):
        return found
    raise Failure(f"{name} is not installed in {SYSTEM_PATH}. Install it with the system's package manager.")


async def ask(argv: Sequence[str], stdin: str = "", env: Mapping[str, str] | None = None) -> tuple[int, str, str]:
    """The exit code, stdout and stderr."""
    inherited = {name: value for name, value in os.environ.items() if name not in _ABOUT_A_REPOSITORY}
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", start_new_session=True,
        env={**inherited, **_NO_PROMPTS, **(env or {})},
    )  # fmt: skip
    assert process.stdin and process.stdout and process.stderr

    async def drain(stream: asyncio.StreamReader) -> str:
        try:
            await stream.readexactly(MAX_ANSWER)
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
