"""A program's private layer, from the monitor's side. A worker makes it, measures it, and lands or discards it."""

import asyncio
import dataclasses
import fcntl
import hashlib
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from stockade.calls.arguments import Packed
from stockade.calls.caller import CONFIRM
from stockade.calls.frames import pack
from stockade.calls.tool import Approval, Denied, Failure, Reply
from stockade.guards.facts import Facts
from stockade.guards.steps import Update
from stockade.history.steps import DISCARD, KEEP, LAND, MEASURE, PREPARE, STORES, Layer, LayerLanding, Store
from stockade.monitor.launcher import Launcher
from stockade.monitor.pool import Pool
from stockade.monitor.recovery import changing, despite_cancellation
from stockade.programs.steps import REFRESH_STORES, UNCOVERED
from stockade_policy.files import Files
from stockade_policy.paths import below, join, upwards, within
from stockade_sandbox.diagnose import NoLayer
from stockade_sandbox.launch import Sandbox
from stockade_sandbox.layers import UPPER
from stockade_sandbox.spec import Overlay, SandboxSpec

MAX_MASKS = 100  # in a read grant; with more, a layer is quicker than a mount for each
MAX_EDITED = 10
MAX_UNMOUNTING = 64
NO_LAYER_REMEDY = (
    "The user can set XDG_STATE_HOME to a folder on ext4, XFS, Btrfs or tmpfs, and grant no folder with a mount in it."
)

_unmounting: set[threading.Thread] = set()


class PrivateLayer:
    def __init__(self, launcher: Launcher, pool: Pool, folder: str, started: int) -> None:
        self._launcher = launcher
        self._pool = pool
        self._most = launcher.policy.document.limits.layer_bytes
        self.folder = folder
        self.description = Layer(folder, {}, (), started)
        self._read_only: list[str] = []  # the grants that it covers only to hide things
        # Unmounting an overlay waits until its whole file system is on the disk. So that is put off until the end.
        self.mounts: int | None = None
        self.unmount: Callable[[], None] | None = None  # in place of closing `mounts`
        self._arrived: set[str] = set()

    async def hold_mounts(self, sandbox: Sandbox) -> None:
        self.mounts = await sandbox.hold_mounts()

    async def begin(self) -> None:
        """Just before its program starts. From now on, a change in the grants is someone else's."""
        os.utime(self.folder)
        self.description = replace(self.description, started=os.lstat(self.folder).st_ctime_ns)
        if self.description.stores:
            await self._pool.step(REFRESH_STORES, self.description, type(None))

    def note(self, update: Update) -> None:
        """A file's own times do not show that a folder above it was moved."""
        self._arrived.update(update.arrived)

    def _store(self, number: int, path: str) -> Store:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
        return Store(path, f"{self._launcher.history.path}/{STORES}/{name}", f"{self.folder}/store{number}")

    async def cover(self, spec: SandboxSpec, stores: Sequence[str], *, grants: bool) -> SandboxSpec:
        """Put it over the stores, and over the grants that could be written. Hidden paths there are then absent."""
        covered = [path for path in spec.write if path not in spec.read and os.path.isdir(path)] if grants else []
        if grants:
            counts = Counter(_mount_of(spec, path) for path in spec.masks)
            read_grants = set(self._launcher.policy.files.roots).intersection(spec.read)
            self._read_only = sorted(root for root in read_grants if counts[root] > MAX_MASKS)
        covered += self._read_only
        hidden = [path for path in spec.masks if _mount_of(spec, path) in covered]
        self.description = replace(
            self.description,
            grants={path: join(self.folder, str(number)) for number, path in enumerate(covered)},
            hidden=tuple(dict.fromkeys([*hidden, *self._editors_names(hidden)])),
            stores=tuple(self._store(number, path) for number, path in enumerate(stores)),
        )
        if (covered or stores) and (problem := await self._pool.step(PREPARE, self.description, str)):
            raise NoLayer(problem)
        return self.shown_in(spec)

    def _editors_names(self, hidden: list[str]) -> list[str]:
        """Hidden in advance, so that opening `.env` in an editor does not stop the program."""
        edited = [path for path in hidden if os.path.basename(path).startswith(".env")][:MAX_EDITED]
        names = (path + ending for path in edited for ending in ("~", ".swp", ".swx", ".swpx"))
        return [name for name in names if self._launcher.policy.files.denial_for(name, "read", False)]

    @property
    def hidden(self) -> tuple[str, ...]:
        return self.description.hidden

    async def uncovered(self, paths: list[str]) -> list[str]:
        return await self._pool.step(UNCOVERED, replace(self.description, hidden=tuple(paths)), list[str])

    def shown_in(self, spec: SandboxSpec) -> SandboxSpec:
        layer = self.description
        overlays = {path: Overlay((path,), folder, path in self._read_only) for path, folder in layer.grants.items()}
        for store in layer.stores:
            lower = (store.path, store.kept) if os.path.isdir(store.path) else (store.kept,)
            overlays[store.path] = Overlay(lower, store.layer)
        masks = {path: is_dir for path, is_dir in spec.masks.items() if _mount_of(spec, path) not in layer.grants}
        spec = dataclasses.replace(spec, overlays={**spec.overlays, **overlays}, masks=masks)
        if not layer.grants:
            return spec
        return dataclasses.replace(spec, file_bytes=max(self._most, spec.tmp_bytes) + 1, renames_folders=True)

    def copy_of(self, other: "PrivateLayer") -> None:
        """It is not mounted. A worker fills it with what is to land of the other one."""
        grants = {path: join(self.folder, str(number)) for number, path in enumerate(other.description.grants)}
        self.description = replace(self.description, grants=grants, hidden=other.description.hidden)

    async def keep_stores(self) -> str:
        """What went wrong, if anything."""
        return await self._pool.step(KEEP, self.description, str) if self.description.stores else ""

    async def is_too_large(self) -> bool:
        layer = self.description
        return bool(layer.grants or layer.stores) and await self._pool.step(MEASURE, layer, int) > self._most

    def place_of(self, path: str) -> str:
        """Where the layer keeps its own version of a path in a grant that it covers."""
        root = max((root for root in self.description.grants if within(path, root)), key=len)
        return join(join(self.description.grants[root], UPPER), below(path, root))

    async def land_now(self, files: Files, facts: Facts, approval: Approval, hook: str = "") -> Reply:
        """The caller holds the turn for changes. The reply may be a question."""
        layer = replace(self.description, arrived=frozenset(self._arrived))
        question = LayerLanding(layer, files, facts, approval, self._most, hook)
        return await self._pool.call(LAND, Packed(data=pack(question)))

    async def land(self, files: Files, facts: Facts, approval: Approval) -> Reply:
        try:
            return await self._land_with_consent(files, facts, approval)
        except Denied as denied:
            refusal = f"Nothing that the program wrote was kept. {denied.decision.refusal}"
            return Reply(refusal, failed=True, denial=denied.decision)

    async def _land_with_consent(self, files: Files, facts: Facts, approval: Approval) -> Reply:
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
        return await self._pool.step(DISCARD, self.description, list[str])

    async def remove(self) -> None:
        await self._launcher.history.remove(self.description.folder)


def _mount_of(spec: SandboxSpec, path: str) -> str | None:
    """The mount that shows the path, unless that is a mount itself."""
    nearest = next((above for above in upwards(path) if above in spec.read or above in spec.write), None)
    return None if nearest == path else nearest


def _in_a_thread(unmount: Callable[[], None]) -> None:
    def close() -> None:
        unmount()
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
            with suppress(OSError):
                os.rmdir(folder)  # if nothing was put in it
            if os.path.lexists(folder):
                await despite_cancellation(layer.remove())
        finally:
            os.close(fd)
            if layer.mounts is not None:
                _in_a_thread(partial(os.close, layer.mounts))
            if layer.unmount:
                _in_a_thread(layer.unmount)
