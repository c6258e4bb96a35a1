"""Starting and stopping the fork server. This imports little, so that a command can start it before all else."""

import atexit
import marshal
import os
import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress

from stockade_sandbox import cgroups, fork_server, runtime
from stockade_sandbox.bwrap import fork_server_argv
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.fork_server import READY, Request, sender_of, socket_with_senders

# This one lies beside `nsenter`, which is run under any policy. Only the policy can say whether another is trusted.
_SYSTEM_BWRAP = "/usr/bin/bwrap"
_ANSWER_SECONDS = 30


class ForkServer:
    def __init__(self, bwrap: str) -> None:
        runtime.require_same_installation()
        cgroups.inherited_parents()  # the cgroup can be set up only while this process has no children
        self.requests, theirs = socket_with_senders()
        self.requests.settimeout(_ANSWER_SECONDS)
        argv = [bwrap, *fork_server_argv(*runtime.installation(), runtime.python_command(fork_server.__name__))]
        with theirs:
            fd = theirs.fileno()
            try:
                self._process = subprocess.Popen(argv, stdin=fd, stdout=fd, stderr=fd, env={}, cwd="/", process_group=0)
            except OSError as error:
                self.requests.close()
                raise SandboxError(f"{bwrap} did not start: {error.strerror}.") from None
        # A process can enter only namespaces that lie within its user namespace, so workers' sandboxes start there.
        self.user_namespace: int | None = None  # known after `wait_until_ready`; None where the server cannot work
        self.is_starting = True
        atexit.register(self.close)

    def wait_until_ready(self) -> None:
        if self.is_starting:
            self.is_starting = False
            if pid := sender_of(self.requests, READY):
                self.user_namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)

    @property
    def has_died(self) -> bool:
        return (self.is_starting or self.user_namespace is not None) and self._process.poll() is not None

    def close(self) -> None:
        atexit.unregister(self.close)
        self.requests.close()
        if self.user_namespace is not None:
            os.close(self.user_namespace)
        if self._process.returncode is None:  # the whole group: a bubblewrap that is still starting has a waiting child
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


_servers: dict[str, ForkServer] = {}  # by the path of bubblewrap, so nearly always one


def _started(bwrap: str) -> ForkServer:
    if bwrap in _servers and _servers[bwrap].has_died:
        _servers.pop(bwrap).close()
    if bwrap not in _servers:
        _servers[bwrap] = ForkServer(bwrap)
    return _servers[bwrap]


def ready_server(bwrap: str) -> ForkServer:
    server = _started(bwrap)
    server.wait_until_ready()
    close_unused()
    return server


def close_unused() -> None:
    """Stop a server that was started ahead in vain, since the policy wants another bubblewrap or no sandbox."""
    if _SYSTEM_BWRAP in _servers and _servers[_SYSTEM_BWRAP].is_starting:
        _servers.pop(_SYSTEM_BWRAP).close()


def start_ahead(modules: Iterable[str]) -> None:
    """Start the fork server before any policy is read, and have it import these modules. This does not wait for it.

    A failure is ignored, since the first worker that needs the server reports it.
    """
    with suppress(OSError, SandboxError):
        server = _started(_SYSTEM_BWRAP)
        for module in modules:
            server.requests.send(marshal.dumps(tuple(Request(module))))
