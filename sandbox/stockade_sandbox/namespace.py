"""Overlays that outlast a sandbox. They are mounted in a namespace that only our descriptors keep alive."""

import asyncio
import dataclasses
import os
import subprocess
from contextlib import ExitStack

from stockade_sandbox import layers
from stockade_sandbox.diagnose import explain
from stockade_sandbox.launch import bwrap_for, open_source
from stockade_sandbox.spec import Overlay, SandboxSpec


@dataclasses.dataclass(frozen=True)
class Namespace:
    user: int
    mounts: int
    overlays: dict[str, Overlay]  # for a specification that joins it
    views: dict[str, int]  # the top of each overlay, which shows what a program there sees

    def close(self) -> None:
        """It waits until the overlays' file systems are on the disk."""
        for fd in (*self.views.values(), self.user, self.mounts):
            os.close(fd)


async def mount(spec: SandboxSpec) -> Namespace:
    for overlay in spec.overlays.values():
        for lower in overlay.lower:
            os.close(open_source(lower))
    # Where a system lets only bubblewrap make namespaces, it lets its children do so too.
    argv = [bwrap_for(spec), "--dev-bind", "/", "/", "--", *layers.outer_namespace(spec.overlays)]
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, stderr=pipe, env={}, cwd="/")
    assert process.stdin and process.stdout and process.stderr
    try:
        if not (line := await process.stdout.readline()):
            raise explain((await process.stderr.read()).decode(errors="replace"))
        return _opened(spec, f"/proc/{int(line)}")
    finally:
        process.stdin.close()
        await process.wait()


def _opened(spec: SandboxSpec, process: str) -> Namespace:
    with ExitStack() as on_failure:

        def opened(path: str) -> int:
            fd = os.open(f"{process}/{path}", os.O_RDONLY)
            on_failure.callback(os.close, fd)
            return fd

        places = {path: layers.merged(spec.overlays, path) for path in spec.overlays}
        overlays = {path: dataclasses.replace(spec.overlays[path], mounted_at=place) for path, place in places.items()}
        views = {path: opened(f"root{place}") for path, place in places.items()}
        namespace = Namespace(opened("ns/user"), opened("ns/mnt"), overlays, views)
        on_failure.pop_all()
        return namespace
