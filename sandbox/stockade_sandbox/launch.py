"""Starting a sandbox, and stopping all of it."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache

import anyio

from stockade_sandbox import pipes, seccomp
from stockade_sandbox.bwrap import Grants, bwrap_argv, limited
from stockade_sandbox.diagnose import SandboxError, missing

GRACE_SECONDS = 0.5  # for git to remove its locks, and a worker its temporary file


def command_line(grants: Grants, command: Sequence[str]) -> list[str]:
    # A relative entry in PATH would mean the working directory, which the model may be able to write.
    search = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
    bwrap = shutil.which("bwrap", path=search)
    if not bwrap:
        raise missing("bubblewrap (bwrap)")
    if any(os.path.commonpath([os.path.realpath(bwrap), path]) == path for path in grants.write):
        raise SandboxError(f"{bwrap} lies inside a write grant. Narrow the grant, or take that folder off PATH.")
    return [bwrap, *bwrap_argv(grants, command, sized_tmp=_knows_size(bwrap))]


@cache
def _knows_size(bwrap: str) -> bool:
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True, env={}).stdout


def _memory_file(data: bytes) -> int:
    fd = os.memfd_create("stockade")
    os.pwrite(fd, data, 0)
    return fd


class Sandbox:
    """A running command. Start it from the main thread: `--die-with-parent` follows the thread."""

    def __init__(
        self,
        grants: Grants,
        command: Sequence[str],
        *,
        stdin: int,
        stdout: int,
        stderr: int,
        confined: bool = True,
    ) -> None:
        self._info: int | None = None
        self._stopped = False
        with ExitStack() as stack:
            passed: list[int] = []
            if confined:
                argv, env = self._confine(grants, command, passed, stack), {}
            else:
                argv, env = limited(grants, command, processes=False), dict(grants.env)
            try:
                self._process = subprocess.Popen(
                    argv,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    env=env,
                    cwd="/" if confined else grants.directory,
                    pass_fds=passed,
                    start_new_session=True,
                )
            except OSError as error:
                raise SandboxError(f"{argv[0]} did not start: {error.strerror}.") from None
        self._pidfd = os.pidfd_open(self._process.pid)

    def _confine(self, grants: Grants, command: Sequence[str], passed: list[int], stack: ExitStack) -> list[str]:
        bwrap, *arguments = command_line(grants, command)
        for path in (*grants.read, *grants.write):
            if os.path.realpath(path) != path:
                raise SandboxError(f"{path} has become a symbolic link. Restore it, or grant its target.")
        try:
            rules = seccomp.program()
        except (ImportError, RuntimeError):
            raise missing("libseccomp") from None
        # Over a descriptor, values stay out of `ps`, and LD_PRELOAD does not reach bwrap itself.
        environment = b"".join(os.fsencode(f"--setenv\0{name}\0{value}\0") for name, value in grants.env.items())
        self._info, info = os.pipe()
        passed += [_memory_file(rules), _memory_file(environment), info]
        for fd in passed:
            stack.callback(os.close, fd)
        options = zip(("--seccomp", "--args", "--info-fd"), map(str, passed), strict=True)
        return [bwrap, *(word for option in options for word in option), *arguments]

    @property
    def running(self) -> bool:
        return not self._stopped and not self._ended(os.WNOHANG)

    def _ended(self, flags: int = 0) -> os.waitid_result | None:
        # WNOWAIT keeps the process id ours until `stop` has used it.
        return os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED | os.WNOWAIT | flags)

    async def wait(self) -> int:
        """The exit code. Signal N shows as 128 + N."""
        await pipes.ready(self._pidfd)
        ended = self._ended()
        assert ended
        return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)

    async def stop(self) -> None:
        """Return only once nothing is left running, even if the caller is being cancelled."""
        if self._stopped:
            return
        running, self._stopped = self.running, True
        with anyio.CancelScope(shield=True), ExitStack() as stack:
            stack.callback(self._reap)
            leader, init = await self._leader(stack)
            if running:
                with suppress(ProcessLookupError):
                    os.killpg(leader, signal.SIGTERM)
                with suppress(TimeoutError):
                    await asyncio.wait_for(pipes.ready(self._pidfd), GRACE_SECONDS)
            if init is not None:
                # The first process of a namespace takes all the others with it, and ends last.
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(init, signal.SIGKILL)
                await pipes.ready(init)

    async def _leader(self, stack: ExitStack) -> tuple[int, int | None]:
        """The process group to signal, and a handle on the sandbox's first process if that still lives."""
        if self._info is None:
            return self._process.pid, None
        stack.callback(os.close, self._info)
        os.set_blocking(self._info, False)
        said = b""
        while b"}" not in said and (chunk := await pipes.read(self._info)):
            said += chunk
        with suppress(ValueError, OSError):
            info = json.loads(said)
            init = os.pidfd_open(info["child-pid"])
            stack.callback(os.close, init)
            # The number may have passed to a stranger, if the sandbox ended long ago.
            if os.stat(f"/proc/{info['child-pid']}/ns/pid").st_ino == info.get("pid-namespace"):
                return info["child-pid"], init
        return self._process.pid, None

    def _reap(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._pidfd)
