"""A long-lived layer, for a job or a wrapped server.

While its programs run, changes in the grants are copied ("fed") into the layer, and what the programs write is landed.
Programs with the same rights share one layer, so that they can share an open file as they would in a shell.
"""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from msgspec.structs import replace

from stockade.calls.text import lines_of, size, some_of
from stockade.calls.tool import Denied, Failure, Reply
from stockade.guards.steps import Update
from stockade.monitor.asking.consent import Consent
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import Pool, Worker
from stockade.monitor.sandboxes.specs import grants_spec
from stockade.programs.exposure import Exposure
from stockade.programs.layers import PrivateLayer, private_layer
from stockade.programs.steps import (
    COLLECT,
    FEED,
    HOLD_BACK,
    LANDED,
    OWN_BYTES,
    PENDING_BYTES,
    PENDING_NAMES,
    Feeding,
    LiveSetup,
)
from stockade_policy.files import Files
from stockade_policy.paths import below, within
from stockade_sandbox import layers, namespace
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import Overlay, SandboxSpec

WORKER = "stockade.programs.worker.live"
MAX_UNFED = 20_000  # with more changed paths than this, the whole layer is compared instead

T = TypeVar("T")
Complete = Callable[[SandboxSpec], Awaitable[SandboxSpec]]


class LiveLayer:
    def __init__(self, launcher: Launcher, files: Files, exposure: Exposure, *, lands: bool) -> None:
        """Create this right after the survey, and then call `mount`. `files` are the programs' own file rules."""
        self.exposure = exposure
        self.broken = asyncio.Future[str]()  # why its programs must stop; nothing lands after that
        self._launcher = launcher
        self._files = files
        self._lands = lands
        self._stack = AsyncExitStack()
        self._namespace: namespace.Namespace | None = None
        self._overlays: dict[str, Overlay] = {}  # of the grants, in that namespace
        self._unused_overlays: dict[str, Overlay] = {}
        self._lock = asyncio.Lock()
        self._unfed: set[str] = set()
        self._arrived: set[str] = set()
        self._lost_track = False
        self._overwritten: set[str] = set()
        self._unfinished: set[str] = set()
        self.contested: set[str] = set()  # open files whose version in the layer can no longer land
        self._recorded_calls: set[str] = set()  # the ids of the calls that already have a recorded change
        self._mounts = launcher.mounts.version()
        self._facts = launcher.watcher.found.facts
        launcher.watcher.listeners.add(self._note)
        self._stack.callback(launcher.watcher.listeners.discard, self._note)
        exposure.cause.add_done_callback(lambda cause: self.give_up(cause.result()))

    def _note(self, update: Update) -> None:
        if self._launcher.mounts.version() != self._mounts:
            self.give_up("something was mounted or unmounted in the grants")
        self._unfed.update(update.changed)
        self._arrived.update(update.arrived)
        if update.lost_track or len(self._unfed) > MAX_UNFED:
            self._lost_track = True
            self._unfed.clear()

    def give_up(self, why: str) -> None:
        if not self.broken.done():
            self.broken.set_result(why)

    async def mount(
        self, pool: Pool, spec: SandboxSpec, bound: tuple[str, ...], complete: Complete | None = None
    ) -> None:
        """Mount the layer over the grants that `spec` can write. The `bound` files bypass the layer.

        `complete` adds the first program's read-only overlays, which saves that program a mounting process of its own.
        """
        launcher = self._launcher
        self._layer: PrivateLayer = await self._stack.enter_async_context(private_layer(launcher, pool))
        spec = await self._layer.cover(spec, (), grants=True)
        views: dict[str, int] = {}
        channel = None
        inherited = []
        if layers.to_mount(spec.overlays):  # copies need no mounting
            whole = await complete(spec) if complete else spec
            self._namespace = await namespace.mount(whole)
            self._overlays = {path: each for path, each in self._namespace.overlays.items() if path in spec.overlays}
            self._unused_overlays = self._namespace.overlays
            self._stack.callback(self._namespace.close)
            views = {path: self._namespace.views[path] for path in self._overlays}
            channel = self._namespace.channel
            inherited = [*views.values(), channel]
        await self._layer.begin()
        self.exposure.note_layer(self._layer)
        setup = LiveSetup(launcher.changes_setup(), self._layer.description, self._files, views, channel, bound)
        own = dataclasses.replace(grants_spec(launcher.policy, write=True), enters_closed_folders=True)
        workers: list[Worker] = []

        def spawn() -> Worker:
            if workers:  # only the first worker knows what has been fed and landed
                raise Failure("the worker of its layer has died, or a granted folder was replaced")
            workers.append(launcher.worker(WORKER, own, setup, inherited, records=True))
            return workers[0]

        self._pool = Pool(spawn, launcher.policy.files.roots, surveyor=launcher.watcher)
        self._stack.push_async_callback(self._pool.retire)
        self._pool.warm()

    def cover(self, spec: SandboxSpec) -> SandboxSpec:
        spec = self._layer.shown_in(spec)
        if not self._namespace:
            return spec
        # Only one program gets the read-only overlays. A later one could find names in them that are out of date.
        unused, self._unused_overlays = self._unused_overlays, {}
        read_only = {path: each for path, each in unused.items() if path in spec.read and path not in spec.overlays}
        joined = self._namespace.user, self._namespace.mounts
        return dataclasses.replace(spec, overlays={**spec.overlays, **read_only, **self._overlays}, namespace=joined)

    async def feed(self) -> None:
        """Copy into the layer what has changed in the grants."""
        await self._under_lock(self._feed)

    async def land(self, consent: Consent) -> Reply:
        """Feed the layer, and then land what has been written since the last landing. The reply has no text."""
        return await self._under_lock(lambda: self._land(consent)) or Reply()

    async def is_too_large(self) -> bool:
        """Return whether the layer is over its limit. What has landed no longer counts."""
        measured = await self._under_lock(lambda: self._pool.step(OWN_BYTES, None))
        return (measured or 0) > self._launcher.policy.document.limits.layer_bytes

    async def unlanded(self) -> list[str]:
        """Return the names of what has been written and has not landed."""
        return await self._under_lock(lambda: self._pool.step(PENDING_NAMES, None)) or []

    async def hold_back_open_files(self) -> None:
        """Keep the files that are still open for writing from landing. The next landing reports them."""
        self._unfinished = await self._under_lock(lambda: self._pool.step(HOLD_BACK, None)) or set()

    async def _under_lock(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Run `work` under the layer's lock. Return None if the layer is broken, or if `work` fails and so breaks it.

        The work is shielded, since cancelling a step would kill the layer's only worker.
        """

        async def attempt() -> T | None:
            async with self._lock:
                if not os.path.isdir(self._layer.folder):
                    self.give_up(f"someone has removed its layer, {self._layer.folder}")
                try:
                    return None if self.broken.done() else await work()
                except (Failure, Denied, SandboxError) as error:
                    self.give_up(str(error).removesuffix("."))
                    return None

        return await asyncio.shield(attempt())

    async def _feed(self) -> None:
        if not await self.exposure.check() and (self._unfed or self._lost_track or self.contested):
            feeding = Feeding(self._unfed, self._arrived, self._lost_track)
            self._unfed, self._arrived, self._lost_track = set(), set(), False
            fed = await self._pool.step(FEED, feeding)
            self._overwritten.update(fed.overwritten)
            self.contested = fed.contested

    async def _land(self, consent: Consent) -> Reply:
        await self._feed()
        pending = await self._pool.step(PENDING_BYTES, None) if self._lands else 0
        if not pending:
            return Reply(notice=self._take_notice())
        max_bytes = self._launcher.policy.document.limits.layer_bytes
        if pending > max_bytes:
            raise Failure(f"it wrote over {size(max_bytes)} (limits.layer_bytes)")
        async with private_layer(self._launcher, self._pool) as collected:
            collected.take_shape_of(self._layer)
            await self._feed()  # making `collected` set the time from which a change in the grants is a conflict
            collected.description = await self._pool.step(COLLECT, collected.description)
            if await self.exposure.check():
                return Reply()
            is_first = consent.approval.change not in self._recorded_calls
            own_consent = consent if is_first else consent.for_a_part()
            reply = await collected.land(self._files, self._facts, own_consent, is_live=True)
        if reply.changed:
            self._recorded_calls.add(consent.approval.change)
        if not reply.failed:
            self._unfed.update(await self._pool.step(LANDED, None))
            await self._feed()
        return replace(reply, text="", notice=lines_of(reply.text, reply.notice, self._take_notice()))

    def _take_notice(self) -> str:
        lines = []
        if self._overwritten:
            names = self._names(self._overwritten)
            lines.append(f"These were changed by someone else while it ran, and keep that version: {names}.")
            self._overwritten.clear()
        if self._unfinished:
            lines.append(f"It was still writing these, so they stay as they were: {self._names(self._unfinished)}.")
        if self.contested and self._lands:
            names = self._names(self.contested)
            lines.append(f"Someone else changed these open files, so what it writes there is lost: {names}.")
            lines.append("It gets their version once it closes them, or is started again.")
        return lines_of(*lines)

    def _names(self, paths: set[str]) -> str:
        start = self._files.roots[0]
        return some_of(below(path, start) if within(path, start) else path for path in sorted(paths))

    async def close(self) -> None:
        self.give_up("it has ended")
        async with self._lock:
            await self._stack.aclose()
