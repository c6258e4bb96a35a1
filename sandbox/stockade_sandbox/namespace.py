"""Overlays that outlast a sandbox. A small process keeps the namespace in which they are mounted."""

import dataclasses
import os
import socket
import subprocess
from contextlib import ExitStack

from stockade_sandbox import layers, pipes
from stockade_sandbox.diagnose import explain
from stockade_sandbox.launch import bwrap_for, open_source
from stockade_sandbox.spec import Overlay, SandboxSpec


@dataclasses.dataclass(frozen=True)
class Namespace:
    user: int
    mounts: int
    overlays: dict[str, Overlay]  # for a specification that joins it
    views: dict[str, int]  # the top of each overlay, which shows what a program there sees
    channel: int  # to the process; see `mounting`
    process: subprocess.Popen[bytes]

    def close(self) -> None:
        for fd in (self.channel, *self.views.values(), self.user, self.mounts):
            os.close(fd)
        self.process.wait()


async def mount(spec: SandboxSpec) -> Namespace:
    """Mount the specification's overlays in a new namespace, which lasts until it is closed."""
    for overlay in spec.overlays.values():
        for lower in overlay.lower:
            os.close(open_source(lower))
    argv = [bwrap_for(spec), *layers.outer_arguments(spec.overlays)]
    with ExitStack() as on_failure:
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            process = subprocess.Popen(argv, stdin=fd, stdout=fd, stderr=fd, env={}, cwd="/", start_new_session=True)
        on_failure.callback(process.wait)
        on_failure.enter_context(ours).setblocking(False)
        output = b""
        while not output.endswith(b"\n") and (chunk := await pipes.read(ours.fileno())):
            output += chunk
        if not output.strip().isdigit():
            raise explain(output.decode(errors="replace"))

        def open_in_proc(path: str) -> int:
            fd = os.open(f"/proc/{int(output)}/{path}", os.O_RDONLY)
            on_failure.callback(os.close, fd)
            return fd

        places = {path: layers.source_of(spec.overlays, path) for path in layers.to_mount(spec.overlays)}
        overlays = {path: dataclasses.replace(spec.overlays[path], mounted_at=place) for path, place in places.items()}
        views = {path: open_in_proc(f"root{place}") for path, place in places.items()}
        user, mounts = open_in_proc("ns/user"), open_in_proc("ns/mnt")
        on_failure.pop_all()
    ours.setblocking(True)
    return Namespace(user, mounts, overlays, views, ours.detach(), process)
