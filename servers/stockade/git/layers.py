"""Each change runs in a fresh sandbox that writes only to a layer. Another worker then judges and lands that layer."""

import asyncio
import dataclasses
import logging
import os
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import pack
from stockade.calls.text import lines_of
from stockade.calls.tool import Denied, Failure, Reply, Tool
from stockade.git import arguments as a
from stockade.git.details import details_of
from stockade.git.hooks.steps import Stage
from stockade.git.job import (
    SCRATCH,
    GitLanding,
    Job,
    LayerUse,
    Layout,
    Located,
)
from stockade.git.sandboxes import WORKER, Sandboxes
from stockade.git.tools import DISCARD_LAYER, LAND_LAYER, PREPARE_LAYER, REFRESH_INDEX, SIGNING_TOOLS, WARM_UP
from stockade.guards.facts import Facts
from stockade.history.recovery import run_uncancelled
from stockade.history.steps import Layer
from stockade.monitor.sandboxes.pool import NO_REQUESTS, AllowedRequests, Worker, WorkerDied
from stockade.monitor.sandboxes.specs import files_spec, grants_spec, with_paths
from stockade.programs import overlays
from stockade.programs.layers import PrivateLayer, private_layer
from stockade_policy.paths import join, upwards, within
from stockade_sandbox.diagnose import NoLayer, SandboxError
from stockade_sandbox.spec import Overlay, SandboxSpec

MAX_REPEATS = 2  # how often a call is run again because another git wrote the index or packed the refs meanwhile
SPARE_SECONDS = 0.1  # about how long a spare needs to start

_NEVER_WRITE_WORK_TREE = (a.Add, a.Commit, a.Reset, a.CreateBranch, a.Tag, a.WorkTree, Stage)

_log = logging.getLogger(__name__)


def _writes_work_tree(tool: Tool, arguments: Arguments) -> bool:
    if isinstance(arguments, a.Restore):
        return not arguments.staged
    if isinstance(arguments, a.Stash):
        return arguments.action != "drop"
    return tool.name not in ("git_delete_branch", REFRESH_INDEX.name) and not isinstance(
        arguments, _NEVER_WRITE_WORK_TREE
    )


class _SandboxKind(NamedTuple):
    """Everything that determines how a change's sandbox is set up."""

    layout: Layout
    has_work_tree: bool  # whether the layer covers the work tree, which is otherwise read-only
    is_copy: bool
    also_read: tuple[str, ...] = ()

    @property
    def written(self) -> tuple[str, ...]:
        return (self.layout.common_dir, self.layout.top) if self.has_work_tree else (self.layout.common_dir,)


class _Sandbox:
    """The sandbox and layer of one call. It can be started as a spare, before the call arrives."""

    def __init__(self, changes: "Changes", kind: _SandboxKind) -> None:
        self._changes = changes
        self._launcher = changes.sandboxes.launcher
        self.kind = kind
        self.stale_index: Layout | None = None  # set by `run` if the index has stale times for filtered files
        self._stack = AsyncExitStack()
        self._worker: Worker | None = None
        self._private: PrivateLayer | None = None
        self._layer: Layer | None = None
        self._started_with: object = None

    def _dependencies(self, spec: SandboxSpec) -> object:
        """Describe what the sandbox depends on: its spec, its setup, and each mounted path with the folders above.

        A mounted overlay does not notice when one of those paths is replaced. So a spare is used only while this value
        stays the same.
        """
        layout = self.kind.layout
        mounted = (path for path in (*spec.read, *spec.write) if not within(path, self._launcher.history.scratch))
        statuses = []
        for path in sorted({above for mount in (layout.top, *mounted) for above in upwards(mount)}):
            with suppress(OSError):
                status = os.lstat(path)
                statuses.append((path, status.st_ino, status.st_mode, status.st_uid, status.st_gid))
        return spec, statuses, self._changes.sandboxes.setup()

    @property
    def is_current(self) -> bool:
        if not (self._worker and self._worker.running and self._layer and os.path.isdir(self._layer.folder)):
            return False
        return self._started_with == self._dependencies(self._changes.spec(self.kind))

    async def start(self) -> None:
        kind = self.kind
        launcher = self._launcher
        self._private = private = await self._stack.enter_async_context(private_layer(launcher, self._changes.landers))
        spec = self._changes.spec(kind)
        self._started_with = self._dependencies(spec)
        covered = () if kind.is_copy else kind.written
        layer_folders = {path: join(private.folder, str(number)) for number, path in enumerate(covered)}
        self._layer = Layer(private.folder, layer_folders, (), 0)
        if problem := await self._changes.landers.step(PREPARE_LAYER, self._layer):
            raise NoLayer(problem)
        mounts = {path: Overlay((path,), part) for path, part in layer_folders.items()}
        spec = dataclasses.replace(spec, overlays=mounts, write=(*spec.write, join(private.folder, SCRATCH)))
        self._worker = launcher.worker(WORKER, spec, self._changes.sandboxes.setup())
        try:
            await self._worker.prepare()
        except WorkerDied:
            raise Failure("The worker died before the call, so nothing was done. Try again.") from None

    async def start_as_spare(self, facts: Facts, closing: list[asyncio.Task[None]]) -> None:
        """Start once the used sandboxes have gone, and compile the rules that the next call will probably need."""
        await asyncio.gather(*closing, return_exceptions=True)
        await self.start()
        assert self._worker
        await self._worker.call(WARM_UP.tool, WARM_UP.arguments(facts), None, act=True)

    async def run(
        self, tool: Tool, arguments: Arguments, job: Job, located: Located, signing: AllowedRequests
    ) -> Reply:
        assert self._worker and self._private and self._layer
        layer = replace(self._layer, started=self._private.now())  # any later change on the disk is someone else's
        use = LayerUse(join(layer.folder, SCRATCH), self.kind.has_work_tree, self.kind.is_copy)
        job = replace(job, located=pack(located), signs=bool(signing), layer=use)
        try:
            reply = await self._worker.call(tool, arguments, job, act=True, allowed=signing)
        except WorkerDied:
            _log.warning("a worker died during %s: %s", tool.name, self._worker.last_words()[-2000:])
            raise Failure("The worker died during the call, so nothing was done.") from None
        await self._worker.kill()  # nothing may write the layer while it is judged
        landed = await self._changes.landers.step(LAND_LAYER, GitLanding(layer, located, job.approval, job.dry_run))
        if landed.is_unfinished:
            return landed
        self.stale_index = details_of(landed).stale_index
        return replace(reply, notice=lines_of(reply.notice, landed.notice), changed=landed.changed)

    async def close(self) -> None:
        async with self._stack:
            if self._worker:
                await self._worker.stop(gently=False)
            if self._layer and os.path.isdir(self._layer.folder):
                with suppress(Failure, Denied, SandboxError):  # if this fails, a separate sandbox removes the layer
                    await self._changes.landers.step(DISCARD_LAYER, self._layer)


class Changes:
    """Runs changes in layers, and keeps spare sandboxes started so that the next change need not wait."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self.sandboxes = sandboxes
        self._policy = sandboxes.policy
        self.landers = sandboxes.launcher.pool(WORKER, self._lander_spec, sandboxes.setup, records=True)
        self._without_overlay: set[_SandboxKind] = set()
        # Keyed by `has_work_tree`. Each spare is for the repository that the last call of its kind used.
        self._spares: dict[bool, tuple[_Sandbox, asyncio.Task[None]]] = {}
        self._closing: set[asyncio.Task[None]] = set()  # these remove used sandboxes and layers, after the reply
        self._last_change_ended = 0.0

    def _lander_spec(self) -> SandboxSpec:
        external = self.sandboxes.launcher.view.external_git_dirs
        spec = with_paths(self._policy, grants_spec(self._policy, write=True), write=external)
        return dataclasses.replace(spec, tmp_bytes=self._policy.document.limits.memory)  # for a copy of the index

    def spec(self, kind: _SandboxKind) -> SandboxSpec:
        """Return the sandbox's spec without its overlays. Nothing is writable in it yet."""
        layout = kind.layout
        territory = self.sandboxes.territory()
        if self._policy.document.sandbox:  # a worker reported these paths, so check them: only grants are mounted
            for path in (layout.top, layout.git_dir, layout.common_dir):
                territory.require(path, "write", "work tree" if path == layout.top else "git directory")
        spec = self.sandboxes.repository_spec(layout)
        read = [*spec.read, layout.top, layout.common_dir, *kind.also_read]
        # When git writes an object that a pack already has, it updates the pack's time. An overlay would copy the whole
        # pack for that, so the objects are mounted read-only.
        objects = join(layout.common_dir, "objects")
        if os.path.isdir(objects) and not os.path.islink(objects):
            read.append(objects)
        return dataclasses.replace(spec, read=tuple(read), write=())

    def _kind(self, tool: Tool, arguments: Arguments, layout: Layout) -> _SandboxKind:
        kind = _SandboxKind(layout, _writes_work_tree(tool, arguments), is_copy=not self._policy.document.sandbox)
        if isinstance(arguments, a.WorkTree):  # another work tree can lie anywhere in the grants
            return kind._replace(is_copy=True, also_read=files_spec(self._policy, write=False).read)
        if isinstance(arguments, Stage):
            return kind._replace(also_read=(os.fsdecode(arguments.scratch),))
        return kind

    async def make(self, tool: Tool, arguments: Arguments, job: Job, located: Located) -> Reply:
        """Run a change in a layer and land it. Unless it is a dry run, the caller must hold the turn for changes."""
        signing = self.sandboxes.signing(located) if tool.name in SIGNING_TOOLS and not job.dry_run else NO_REQUESTS
        kind = self._kind(tool, arguments, located.layout)
        repeats = 0
        while True:
            if not kind.is_copy and not await self._can_have_overlays(kind):
                kind = kind._replace(is_copy=True)
            reply = await self._attempt(kind, tool, arguments, job, located, signing)
            repeat = details_of(reply).repeat
            if repeat == "in a copy" and not kind.is_copy:
                self._without_overlay.add(kind)
            elif repeat == "with the work tree" and not kind.has_work_tree:
                kind = kind._replace(has_work_tree=True)
            elif repeat == "as it was" and repeats < MAX_REPEATS:
                repeats += 1
            else:
                break
        if not job.dry_run:
            self._keep_spare(kind, located.facts)
        self._last_change_ended = time.monotonic()
        return replace(reply, notice=lines_of(job.remote.notice, reply.notice)) if job.remote else reply

    async def _can_have_overlays(self, kind: _SandboxKind) -> bool:
        if kind in self._without_overlay:
            return False
        self.spec(kind)  # raises if a folder is outside the grants
        return not await overlays.obstacles(self.sandboxes.launcher, kind.written)

    async def _attempt(
        self, kind: _SandboxKind, tool: Tool, arguments: Arguments, job: Job, located: Located, signing: AllowedRequests
    ) -> Reply:
        is_in_a_burst = time.monotonic() - self._last_change_ended < SPARE_SECONDS
        spare = await self._take_spare(kind)
        if spare and is_in_a_burst and not job.dry_run:  # otherwise the next would only compete with this call
            self._keep_spare(kind, located.facts)
        sandbox = spare or _Sandbox(self, kind)
        try:
            if not spare:
                await sandbox.start()
            reply = await sandbox.run(tool, arguments, job, located, signing)
        except BaseException:
            await run_uncancelled(sandbox.close())
            raise
        self._in_background(sandbox.close())
        if layout := sandbox.stale_index:
            # The change has landed, and the person's next `git status` refreshes the index too.
            with suppress(Failure, Denied):
                await self.make(
                    REFRESH_INDEX, a.InRepo(repo_path="."), Job(env=job.env), replace(located, layout=layout)
                )
        return reply

    def _in_background(self, closing: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(closing)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def _keep_spare(self, kind: _SandboxKind, facts: Facts) -> None:
        """Start a spare of this kind, unless there is one or it would depend on a call's arguments."""
        spare, _ = self._spares.get(kind.has_work_tree, (None, None))
        if kind.also_read or (spare and spare.kind == kind):
            return
        self._drop_spare(kind.has_work_tree)
        sandbox = _Sandbox(self, kind)
        starting = asyncio.create_task(sandbox.start_as_spare(facts, list(self._closing)))
        self._spares[kind.has_work_tree] = sandbox, starting

    async def _take_spare(self, kind: _SandboxKind) -> _Sandbox | None:
        if kind.has_work_tree not in self._spares:
            return None
        sandbox, starting = self._spares[kind.has_work_tree]
        if sandbox.kind != kind:
            return None
        await asyncio.wait([starting])
        if self._spares.get(kind.has_work_tree) != (sandbox, starting):  # a dry run has taken it meanwhile
            return None
        if not starting.exception() and sandbox.is_current:
            del self._spares[kind.has_work_tree]
            return sandbox
        self._drop_spare(kind.has_work_tree)
        return None

    def _drop_spare(self, has_work_tree: bool) -> None:
        async def drop(sandbox: _Sandbox, starting: asyncio.Task[None]) -> None:
            await asyncio.gather(starting, return_exceptions=True)  # the next call meets the same error, and reports it
            await sandbox.close()

        if spare := self._spares.pop(has_work_tree, None):
            self._in_background(drop(*spare))

    async def close(self) -> None:
        for has_work_tree in list(self._spares):
            self._drop_spare(has_work_tree)
        if self._closing:
            await run_uncancelled(asyncio.wait(self._closing))
        await self.landers.retire()
