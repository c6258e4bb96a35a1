"""Starting our own Python code in a sandbox, by forking it there from a process that has imported it.

Bubblewrap makes the sandbox as it does any other, with `cat` as its command. `fork_server.py` does the rest.
"""

import atexit
import dataclasses
import marshal
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from stockade_sandbox import cgroups, fork_server, runtime, seccomp
from stockade_sandbox.bwrap import fork_server_argv
from stockade_sandbox.fork_server import MAX_DESCRIPTORS, READY, Request, sender_of, socket_with_senders
from stockade_sandbox.launch import NSENTER, Sandbox, bwrap_for
from stockade_sandbox.spec import SandboxSpec

_PLACEHOLDER = ("/bin/cat", "-u")  # it answers once the sandbox is complete, and ends it when the worker has ended
_OTHER_DESCRIPTORS = 5  # of a request, besides the inherited ones


class _ForkServer:
    def __init__(self, bwrap: str) -> None:
        runtime.require_same_installation()
        cgroups.inherited_parents()  # the cgroup can be set up only while this process has no children
        self.requests, theirs = socket_with_senders()
        with theirs:
            argv = [bwrap, *fork_server_argv(*runtime.installation(), runtime.python_command(fork_server.__name__))]
            fd = theirs.fileno()
            self._process = subprocess.Popen(argv, stdin=fd, stdout=fd, stderr=fd, env={}, cwd="/", process_group=0)
        # A process can enter only namespaces that lie within its user namespace, so workers' sandboxes start there.
        pid = sender_of(self.requests, READY)
        self.user_namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY) if pid else None
        atexit.register(self.close)

    @property
    def has_died(self) -> bool:
        return self.user_namespace is not None and self._process.poll() is not None

    def close(self) -> None:
        atexit.unregister(self.close)
        self.requests.close()
        if self.user_namespace is not None:
            os.close(self.user_namespace)
        self._process.kill()
        self._process.wait()


_servers: dict[str, _ForkServer] = {}  # by the path of bubblewrap, so nearly always one


def _fork_server(spec: SandboxSpec) -> _ForkServer:
    bwrap = bwrap_for(spec)
    if bwrap in _servers and _servers[bwrap].has_died:
        _servers.pop(bwrap).close()
    if bwrap not in _servers:
        _servers[bwrap] = _ForkServer(bwrap)
    return _servers[bwrap]


class _ForkedSandbox(Sandbox):
    def __init__(self, server: _ForkServer, spec: SandboxSpec, module: str, given: dict[int, int]) -> None:
        """`given` has the worker's descriptors, by the numbers that they get."""
        assert server.user_namespace is not None
        assert not (spec.namespace or spec.landlock or spec.renames_folders or spec.as_a_whole), "a fork has none"
        with ExitStack() as stack:
            to_placeholder, placeholder = map(stack.enter_context, socket_with_senders())
            spec = dataclasses.replace(spec, namespace=(server.user_namespace,))
            super().__init__(
                spec, _PLACEHOLDER, stdin=placeholder.fileno(), stdout=placeholder.fileno(), stderr=given[2]
            )
            self._from_worker, to_monitor = socket_with_senders()
            self._from_worker.setblocking(False)
            request = Request(module, tuple(given), seccomp.program(spec.unix_sockets))
            descriptors = [*given.values(), to_placeholder.fileno(), stack.enter_context(to_monitor).fileno()]
            with suppress(ConnectionError):  # the server has just died, so the sandbox ends like a dead worker's
                socket.send_fds(server.requests, [marshal.dumps(tuple(request))], descriptors)

    def _group_to_terminate(self, leader: int) -> int:
        """Return the worker's own process group. Ending the placeholder would kill the worker at once."""
        return sender_of(self._from_worker, READY) or leader

    def _reap(self) -> None:
        self._from_worker.close()
        super()._reap()


def start_module(
    spec: SandboxSpec,
    module: str,
    *,
    stdin: int,
    stdout: int,
    stderr: int,
    confined: bool,
    inherited: Sequence[int] = (),
) -> Sandbox:
    """Run `module.main()` in a new sandbox. It gets the `inherited` descriptors under the same numbers.

    Where the system lets no process enter a namespace, the sandbox starts an interpreter of its own.
    """
    if confined and len(inherited) + _OTHER_DESCRIPTORS <= MAX_DESCRIPTORS and os.path.exists(NSENTER):
        server = _fork_server(spec)
        if server.user_namespace is not None:
            return _ForkedSandbox(server, spec, module, {0: stdin, 1: stdout, 2: stderr} | {fd: fd for fd in inherited})
    command = runtime.python_command(module)
    return Sandbox(spec, command, stdin=stdin, stdout=stdout, stderr=stderr, confined=confined, inherited=inherited)
