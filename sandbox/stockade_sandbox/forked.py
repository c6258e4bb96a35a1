"""Starting our own Python code in a sandbox, by forking it there from a process that has imported it.

Bubblewrap makes the sandbox as it does any other, with `cat` as its command. `fork_server.py` does the rest.
"""

import dataclasses
import marshal
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from stockade_sandbox import runtime
from stockade_sandbox.fork_server import MAX_DESCRIPTORS, READY, Request, sender_of, socket_with_senders
from stockade_sandbox.fork_server_process import ForkServer, close_unused, ready_server
from stockade_sandbox.launch import NSENTER, Sandbox, bwrap_for, seccomp_rules
from stockade_sandbox.spec import SandboxSpec

_PLACEHOLDER = ("/bin/cat", "-u")  # it answers once the sandbox is complete, and ends it when the worker has ended
_MIN_MEMORY = 128 << 20  # a fork is charged for all that the server has imported, so a tighter limit gets no fork
_OTHER_DESCRIPTORS = 5  # of a request, besides the inherited ones


class _ForkedSandbox(Sandbox):
    def __init__(self, server: ForkServer, spec: SandboxSpec, module: str, given: dict[int, int]) -> None:
        """`given` has the worker's descriptors, by the numbers that they get."""
        assert server.user_namespace is not None
        assert not (spec.namespace or spec.landlock or spec.renames_folders or spec.as_a_whole), "a fork has none"
        request = Request(module, tuple(given), seccomp_rules(spec))
        spec = dataclasses.replace(spec, namespace=(server.user_namespace,))
        with ExitStack() as closing, ExitStack() as on_failure:
            to_placeholder, placeholder = map(closing.enter_context, socket_with_senders())
            self._from_worker, to_monitor = socket_with_senders()
            on_failure.enter_context(self._from_worker).setblocking(False)
            descriptors = [*given.values(), to_placeholder.fileno(), closing.enter_context(to_monitor).fileno()]
            fd = placeholder.fileno()
            super().__init__(spec, _PLACEHOLDER, stdin=fd, stdout=fd, stderr=given[2])
            on_failure.pop_all()
            with suppress(OSError):  # the sandbox then ends, as when a worker has died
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
    fits_a_fork = spec.memory >= _MIN_MEMORY and len(inherited) + _OTHER_DESCRIPTORS <= MAX_DESCRIPTORS
    if confined and fits_a_fork and os.path.exists(NSENTER):
        server = ready_server(bwrap_for(spec))
        if server.user_namespace is not None:
            return _ForkedSandbox(server, spec, module, {0: stdin, 1: stdout, 2: stderr} | {fd: fd for fd in inherited})
    close_unused()
    command = runtime.python_command(module)
    return Sandbox(spec, command, stdin=stdin, stdout=stdout, stderr=stderr, confined=confined, inherited=inherited)
