"""Starting a sandbox, and stopping all of it."""

import asyncio
import json
import logging
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache
from typing import TYPE_CHECKING, BinaryIO

from stockade_sandbox import cgroups, layers, network, pipes, runtime, seccomp
from stockade_sandbox.bwrap import bwrap_argv, limited
from stockade_sandbox.descriptors import P_PIDFD, memory_file, open_process, signal_process
from stockade_sandbox.diagnose import SandboxError, missing
from stockade_sandbox.exec_shim import HELD_BACK
from stockade_sandbox.links import trusted_program
from stockade_sandbox.network_access import NetworkAccess, PortConnector
from stockade_sandbox.spec import SandboxSpec

if TYPE_CHECKING:
    from stockade_sandbox.relay import Relay

NSENTER = "/usr/bin/nsenter"
GRACE_SECONDS = 0.5  # for git to remove its locks, and a worker its temporary file

_log = logging.getLogger(__name__)


def bwrap_for(spec: SandboxSpec) -> str:
    if bwrap := trusted_program("bwrap", os.get_exec_path(), spec.untrusted):
        return bwrap
    if spec.untrusted and (bwrap := trusted_program("bwrap", os.get_exec_path(), ())):
        raise SandboxError(f"{bwrap} lies inside a write grant. Narrow the grant, or install bubblewrap outside it.")
    raise missing("bubblewrap (bwrap)")


def seccomp_rules(spec: SandboxSpec) -> bytes:
    try:
        return seccomp.program(spec.unix_sockets)
    except (ImportError, RuntimeError):
        raise missing("libseccomp") from None


def command_line(spec: SandboxSpec, command: Sequence[str]) -> list[str]:
    """Return the command line for a person to read. A real launch passes descriptors in place of the paths."""
    bwrap = bwrap_for(spec)
    return [bwrap, *bwrap_argv(spec, command, sized_tmp=b"--size" in _supported_options(bwrap))]


@cache
def _supported_options(bwrap: str) -> frozenset[bytes]:
    return frozenset(subprocess.run([bwrap, "--help"], capture_output=True, env={}, cwd="/").stdout.split())


def open_source(path: str) -> int:
    """Open the source of a mount, and refuse it if the path now passes through a symbolic link.

    The model may be able to swap a folder on the way for a link, to get another folder mounted.
    """
    try:
        fd = os.open(path, os.O_PATH)
    except OSError as error:
        raise SandboxError(f"{path} cannot be mounted: {error.strerror}. Restore it, or try again.") from None
    if os.readlink(f"/proc/self/fd/{fd}") != path:
        os.close(fd)
        raise SandboxError(f"{path} has become a symbolic link. Restore it, or grant its target.")
    return fd


def _through_exec_shim(spec: SandboxSpec, channel: str, orders: str, command: Sequence[str]) -> list[str]:
    addresses = [f"{host}:{port}" for host, port in network.listeners(spec.network, spec.shared_ports)]
    options = [f"channel={channel}", f"orders={orders}", f"listen={' '.join(addresses)}"]
    options += [f"hold={path}" for path in spec.held_databases]
    options += [name for name, wanted in (("landlock", spec.landlock), ("reachable", spec.reachable)) if wanted]
    if spec.renames_folders:
        rules, calls = seccomp.renames()
        options += [f"renames={rules.hex()}", *(f"call={number} {name}" for number, name in calls.items())]
    return [*runtime.exec_shim_command(), *options, "--", *command]


def _nsenter_prefix(namespace: tuple[int, ...]) -> list[str]:
    """Return the `nsenter` prefix that joins a user namespace, and a mount namespace if one is given.

    The descriptors are named through /proc rather than passed, since the program would inherit passed ones.
    """
    joined = (f"--{kind}=/proc/{os.getpid()}/fd/{fd}" for kind, fd in zip(("user", "mount"), namespace, strict=False))
    return [NSENTER, "--preserve-credentials", *joined, "--"]


def _make_relay(access: NetworkAccess) -> "Relay":
    """Import the relay on first use, so a server without a network never loads it.

    `assembly.py` preloads it for the others.
    """
    from stockade_sandbox.relay import Relay

    return Relay(access)


def _shielded() -> AbstractContextManager[object]:
    """Shield from anyio, with which the SDK cancels again at every await. A process without anyio needs no shield."""
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()


async def _kill_namespace(init: int) -> None:
    """The first process of a namespace takes all the others with it, and ends last."""
    with suppress(ProcessLookupError):
        signal_process(init, signal.SIGKILL)
    await pipes.ready(init)


class Sandbox:
    """A running sandbox. If it is given no command, its exec shim waits for one from `begin`.

    Start it from the main thread: `--die-with-parent` kills it when the thread that started it ends.
    """

    def __init__(
        self,
        spec: SandboxSpec,
        command: Sequence[str],
        *,
        stdin: int,
        stdout: int,
        stderr: int,
        confined: bool = True,
        inherited: Sequence[int] = (),
    ) -> None:
        self._status_pipe: int | None = None
        self._status = b""  # what bubblewrap has written there
        self._leftovers = ExitStack()  # what is cleared away once nothing runs
        self._spec = spec
        self._is_teardown_put_off = False
        self._stopped = False
        self.executed = not confined  # after it ends by itself: whether bwrap got as far as the command
        self.network = NetworkAccess(spec.network)
        for endpoint, proxy in spec.proxies.items():
            self.network.grant(endpoint, proxy)
        self.relay = _make_relay(self.network) if spec.needs_channel else None
        self._channel: socket.socket | None = None
        self._orders: socket.socket | None = None
        self.ran_out_of_memory = False  # whether its cgroup did; known once it is stopped
        self.outlasted_its_grace = False  # whether it outlived SIGTERM; known once it is stopped
        self._cgroup_thread: threading.Thread | None = None
        runtime.require_same_installation()
        cgroups.inherited_parents()  # the cgroup can be set up only while this process has no children
        parents = cgroups.parents() if confined and spec.as_a_whole else None
        self._group = cgroups.Group(parents) if parents else None
        self._outer_info: BinaryIO | None = None  # on which an outer bubblewrap names its child
        with ExitStack() as holding, ExitStack() as stack:
            passed = list(inherited)
            if confined:
                argv = self._confined_argv(spec, command, passed, stack, holding)
                env = {}
            else:
                argv = limited(spec, command, processes=False)
                env = dict(spec.env)
            try:
                self._process = subprocess.Popen(
                    argv,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    env=env,
                    cwd="/" if confined else spec.directory,
                    pass_fds=passed,
                    start_new_session=True,
                )
            except OSError as error:
                raise SandboxError(f"{argv[0]} did not start: {error.strerror}.") from None
            self._pidfd = open_process(self._process.pid)
            if self._group:
                self._cgroup_thread = threading.Thread(target=self._join_cgroup, args=(self._group, holding.pop_all()))
                self._cgroup_thread.start()

    def _join_cgroup(self, group: cgroups.Group, holding: ExitStack) -> None:
        """Move the inner bubblewrap into the cgroup, or kill it. Closing `holding` then lets it go on."""
        with holding:
            try:
                group.add(json.load(self._outer_info)["child-pid"] if self._outer_info else self._process.pid)
            except (OSError, ValueError) as error:
                if not isinstance(error, ProcessLookupError | ValueError):  # else it has failed, and has said why
                    _log.error("A sandbox cannot join its cgroup, so it is not started: %s", error)
                self._kill_process_group()

    def _confined_argv(
        self, spec: SandboxSpec, command: Sequence[str], passed: list[int], stack: ExitStack, holding: ExitStack
    ) -> list[str]:
        """Return the whole command line that starts the sandbox.

        The descriptors that it must inherit are added to `passed`, and `stack` closes this process's copies. If it has
        a cgroup, it waits until `holding` is closed.
        """

        def pass_fd(fd: int) -> str:
            stack.callback(os.close, fd)
            passed.append(fd)
            return str(fd)

        def opened(mount: list[str]) -> list[str]:
            """Check that a mount's source is not behind a link, and mount it by descriptor if bubblewrap can."""
            option, path = mount[0], mount[-1]
            if option == "--file":
                return [option, pass_fd(memory_file(spec.data[path])), path]
            if path in spec.stand_ins:  # a mount on a missing path would leave a placeholder on the host
                os.close(open_source(path))
            if path in spec.masks:
                os.close(open_source(path))
            elif path in spec.overlays and spec.overlays[path].lower:
                for lower in spec.overlays[path].lower:
                    os.close(open_source(lower))
            elif option in ("--bind", "--ro-bind"):
                if by_descriptor:
                    return [f"{option}-fd", pass_fd(open_source(mount[1])), path]
                os.close(open_source(mount[1]))
            return mount

        bwrap = bwrap_for(spec)
        by_descriptor = b"--bind-fd" in _supported_options(bwrap)
        rules = seccomp_rules(spec)
        if spec.needs_exec_shim:
            channel = ""
            if spec.needs_channel:
                self._channel, theirs = socket.socketpair()
                channel = pass_fd(theirs.detach())
            orders = ""
            if not command:
                self._orders, theirs = socket.socketpair()
                orders = pass_fd(theirs.detach())
            command = _through_exec_shim(spec, channel, orders, command)
        arguments = bwrap_argv(spec, command, sized_tmp=b"--size" in _supported_options(bwrap), opened=opened)
        # Over a descriptor, values stay out of `ps`, and LD_PRELOAD does not reach bwrap itself.
        prefix = HELD_BACK if spec.needs_exec_shim else ""
        environment = b"".join(os.fsencode(f"--setenv\0{prefix}{name}\0{value}\0") for name, value in spec.env.items())
        self._status_pipe, info = os.pipe()
        os.set_blocking(self._status_pipe, False)
        options = {"--seccomp": memory_file(rules), "--args": memory_file(environment), "--json-status-fd": info}
        inner = [bwrap]
        for option, fd in options.items():
            inner += [option, pass_fd(fd)]
        outer = [bwrap, "--die-with-parent"] if layers.to_mount(spec.overlays) else []
        # The inner bwrap waits for the end of this pipe, which is closed once it has joined the cgroup. So it starts
        # nothing outside the limits. Joining is slow, and the overlays are mounted meanwhile.
        if self._group:
            try:
                self._group.make(spec.memory, spec.processes + 1)  # bwrap leaves a process outside
            except OSError as error:
                raise SandboxError(f"Its cgroup cannot be made: {error.strerror} ({error.filename}).") from None
            reading, writing = os.pipe()
            holding.callback(os.close, writing)
            inner[1:1] = ["--args", pass_fd(reading)]
            if outer:
                reading, writing = os.pipe()
                self._outer_info = holding.enter_context(open(reading, "rb"))  # noqa: SIM115
                outer += ["--info-fd", pass_fd(writing)]
        if outer:
            outer += layers.outer_arguments(spec.overlays)
        nsenter = _nsenter_prefix(spec.namespace) if spec.namespace else []
        return [*nsenter, *outer, *inner, *arguments]

    async def begin(self, command: Sequence[str], directory: str) -> None:
        """Send the command to an exec shim that is waiting for one."""
        assert self._orders
        with self._orders, suppress(ConnectionError):  # the sandbox failed to start, which `wait` will report
            self._orders.setblocking(False)
            await pipes.write(self._orders.fileno(), marshal.dumps((list(command), directory)))

    def put_off_teardown(self) -> ExitStack:
        """Let `stop` return while the mounts and the empty cgroup still exist. Closing the result removes them.

        The last process of a namespace would otherwise have to unmount everything before it has ended.
        """
        teardown = self._leftovers
        self._is_teardown_put_off = True
        with suppress(ValueError, OSError):  # it has not come so far yet
            mounts = os.open(f"/proc/{self._first_status()['child-pid']}/ns/mnt", os.O_RDONLY)
            teardown.callback(os.close, mounts)
        return teardown

    def _first_status(self) -> dict[str, int]:
        """Return what bubblewrap has said of the sandbox's first process. Raises `ValueError` if it has not."""
        assert self._status_pipe is not None
        with suppress(BlockingIOError):
            self._status += os.read(self._status_pipe, 1 << 16)
        status: dict[str, int] = json.loads(self._status.partition(b"\n")[0])
        return status

    async def connect(self, shared: PortConnector | None = None) -> bool:
        """Start relaying; until then, connections from inside wait. False if the exec shim was needed and never ran."""
        if not self._channel or not self.relay:
            return True
        channel, self._channel = self._channel, None
        return await self.relay.serve(channel, self._spec, shared)

    @property
    def running(self) -> bool:
        return not self._stopped and not self._exit_status(os.WNOHANG)

    def _exit_status(self, flags: int = 0) -> os.waitid_result | None:
        # WNOWAIT keeps the process id ours until `stop` has used it.
        return os.waitid(P_PIDFD, self._pidfd, os.WEXITED | os.WNOWAIT | flags)

    async def wait(self) -> int:
        """The exit code. Signal N shows as 128 + N."""
        await pipes.ready(self._pidfd)
        ended = self._exit_status()
        assert ended
        return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)

    async def stop(self, *, gently: bool = True) -> None:
        """Return only once nothing is left running, even if the caller is being cancelled."""
        if self._stopped:
            return
        running = self.running
        self._stopped = True
        with _shielded(), ExitStack() as stack:
            stack.callback(self._reap)
            if self.relay:
                stack.callback(self.relay.close)
            leader, init = await self._find_leader(stack)
            if running and gently:
                with suppress(ProcessLookupError):
                    os.killpg(self._group_to_terminate(leader), signal.SIGTERM)
                try:
                    await asyncio.wait_for(pipes.ready(self._pidfd), GRACE_SECONDS)
                except TimeoutError:
                    self.outlasted_its_grace = True
            if init is not None:
                await _kill_namespace(init)
                await pipes.ready(self._pidfd)  # each bwrap ends after the one that it has started

    async def kill(self) -> None:
        """Return once no process is left inside, without waiting for the mounts to go. `stop` must follow."""
        with ExitStack() as stack:
            _, init = await self._find_leader(stack)
            await (self.stop(gently=False) if init is None else _kill_namespace(init))

    def _group_to_terminate(self, leader: int) -> int:
        return leader

    async def _find_leader(self, stack: ExitStack) -> tuple[int, int | None]:
        """Return the process group to signal, and a pidfd of the sandbox's first process if that is still alive."""
        if self._status_pipe is None:
            return self._process.pid, None
        while b"\n" not in self._status and (chunk := await pipes.read(self._status_pipe)):
            self._status += chunk
        with suppress(ValueError, OSError):
            info = self._first_status()
            self.executed = b"exit-code" in self._status
            init = open_process(info["child-pid"])
            stack.callback(os.close, init)
            # If the sandbox ended long ago, an unrelated process may have its process id now.
            if os.stat(f"/proc/{info['child-pid']}/ns/pid").st_ino == info.get("pid-namespace"):
                return info["child-pid"], init
        return self._process.pid, None

    def _kill_process_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _reap(self) -> None:
        self._kill_process_group()
        if self._cgroup_thread:
            self._cgroup_thread.join()
        self._process.wait()
        for unused in filter(None, (self._orders, self._channel)):
            unused.close()
        os.close(self._pidfd)
        if self._status_pipe is not None:
            os.close(self._status_pipe)
        if self._group:
            with suppress(OSError):
                self.ran_out_of_memory = self._group.ran_out_of_memory()
            self._leftovers.callback(self._group.remove)
        if not self._is_teardown_put_off:
            self._leftovers.close()
