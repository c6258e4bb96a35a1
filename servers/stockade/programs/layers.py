"""A program's private layer, from the monitor's side. A worker makes it, measures it, and lands or discards it."""

import asyncio
import dataclasses
import fcntl
import hashlib
import os
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from msgspec.structs import replace

from stockade.calls.arguments import Packed
from stockade.calls.caller import CONFIRM
from stockade.calls.frames import pack
from stockade.calls.tool import Approval, Failure, Reply
from stockade.guards.facts import Facts
from stockade.history.steps import DISCARD, KEEP, LAND, MEASURE, PREPARE, STORES, Layer, LayerLanding, Store
from stockade.monitor.launcher import Launcher
from stockade.monitor.pool import Pool
from stockade.monitor.recovery import changing, despite_cancellation
from stockade_policy.files import Files
from stockade_policy.paths import below, join, upwards, within
from stockade_sandbox.diagnose import NoLayer
from stockade_sandbox.layers import UPPER
from stockade_sandbox.spec import Overlay, SandboxSpec

MEASURING_SECONDS = 0.25  # between two measurements, unless one takes over a tenth of that
MAX_UNMOUNTING = 64

_unmounting: set[threading.Thread] = set()


class PrivateLayer:
    def __init__(self, launcher: Launcher, pool: Pool, folder: str, started: int) -> None:
        self._launcher = launcher
        self._pool = pool
        self._most = launcher.policy.document.limits.layer_bytes
        self.folder = folder
        self._layer = Layer(folder, {}, (), started)
        # Unmounting an overlay waits until its whole file system is on the disk. So that is put off until the end.
        self.mounts: int | None = None

    def _store(self, number: int, path: str) -> Store:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
        return Store(path, f"{self._launcher.history.path}/{STORES}/{name}", f"{self.folder}/store{number}")

    async def cover(self, spec: SandboxSpec, stores: Sequence[str], *, grants: bool) -> SandboxSpec:
        """Put it over the stores, and over the grants that could be written. Hidden paths there are then absent."""
        mounts = {*spec.read, *spec.write}
        covered = [path for path in spec.write if grants and path not in spec.read]

        def in_layer(path: str) -> bool:
            return next((above for above in upwards(path) if above in mounts), None) in covered and path not in mounts

        self._layer = replace(
            self._layer,
            grants={path: join(self.folder, str(number)) for number, path in enumerate(covered)},
            hidden=tuple(filter(in_layer, spec.masks)),
            stores=tuple(self._store(number, path) for number, path in enumerate(stores)),
        )
        if problem := await self._pool.step(PREPARE, self._layer, str):
            raise NoLayer(problem)
        overlays = {path: Overlay((path,), folder) for path, folder in self._layer.grants.items()}
        for store in self._layer.stores:
            lower = (store.path, store.kept) if os.path.isdir(store.path) else (store.kept,)
            overlays[store.path] = Overlay(lower, store.layer)
        masks = {path: is_dir for path, is_dir in spec.masks.items() if not in_layer(path)}
        file_bytes = max(self._most, spec.tmp_bytes) + 1 if grants else None
        return dataclasses.replace(spec, overlays=overlays, masks=masks, file_bytes=file_bytes)

    async def keep_stores(self) -> str:
        """What went wrong, if anything."""
        return await self._pool.step(KEEP, self._layer, str) if self._layer.stores else ""

    async def is_too_large(self) -> bool:
        return await self._pool.step(MEASURE, self._layer, int) > self._most

    async def until_too_large(self) -> None:
        pause = MEASURING_SECONDS
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            # A measurement that is cancelled would take its worker with it, and could leave a folder open.
            measuring = asyncio.create_task(self.is_too_large())
            try:
                if await asyncio.shield(measuring):
                    return
            finally:
                await asyncio.wait([measuring])
            pause = max(MEASURING_SECONDS, 10 * (time.monotonic() - began))

    def place_of(self, path: str) -> str:
        """Where the layer keeps its own version of a path in a grant that it covers."""
        root = max((root for root in self._layer.grants if within(path, root)), key=len)
        return join(join(self._layer.grants[root], UPPER), below(path, root))

    async def land_now(self, files: Files, facts: Facts, approval: Approval, hook: str = "") -> Reply:
        """The caller holds the turn for changes. The reply may be a question."""
        question = LayerLanding(self._layer, files, facts, approval, self._most, hook)
        return await self._pool.call(LAND, Packed(data=pack(question)))

    async def land(self, files: Files, facts: Facts, approval: Approval) -> Reply:
        while True:
            async with changing(self._launcher):
                reply = await self.land_now(files, facts, approval)
            if not reply.question:
                return reply
            if reply.question.reason in approval.questions or len(approval.questions) > 2:
                raise Failure("Nothing that the program wrote was kept: the history kept filling up.")
            await CONFIRM.get()(reply.question)
            approval = replace(approval, questions=(*approval.questions, reply.question.reason))

    async def discard(self) -> list[str]:
        """The names of what was in it."""
        return await self._pool.step(DISCARD, self._layer, list[str])

    async def remove(self) -> None:
        await self._launcher.history.remove(self._layer.folder)


def _unmount(fd: int) -> None:
    def close() -> None:
        os.close(fd)
        _unmounting.discard(thread)

    thread = threading.Thread(target=close, daemon=True)
    _unmounting.add(thread)
    thread.start()


@asynccontextmanager
async def private_layer(launcher: Launcher, pool: Pool) -> AsyncIterator[PrivateLayer]:
    """Its folder is locked while it is in use, so that one whose Stockade was killed can be told from it."""
    while len(_unmounting) >= MAX_UNMOUNTING:
        await asyncio.sleep(0.01)
    launcher.history.open()
    folder = join(launcher.history.layers, os.urandom(8).hex())
    try:
        os.mkdir(folder, 0o700)
    except OSError as error:
        raise NoLayer(f"{folder} cannot be made: {error.strerror}") from None
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    layer = PrivateLayer(launcher, pool, folder, os.fstat(fd).st_ctime_ns)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
        yield layer
    finally:
        try:
            if os.path.lexists(folder):
                await despite_cancellation(layer.remove())
        finally:
            os.close(fd)
            if layer.mounts is not None:
                _unmount(layer.mounts)
