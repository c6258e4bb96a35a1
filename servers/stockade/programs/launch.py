"""One run of a program: in a private layer, or on the grants themselves."""

import asyncio
import dataclasses
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import lines_of, some_of
from stockade.calls.tool import Approval, Denied, Failure, Reply
from stockade.command.in_place import Check, InPlaceJobs
from stockade.guards.facts import Found
from stockade.guards.steps import Recheck
from stockade.monitor import process
from stockade.monitor.process import Control, Ended
from stockade.programs.hints import Circumstances
from stockade.programs.layers import PrivateLayer, private_layer
from stockade.programs.report import remarks
from stockade.programs.sandbox import ProgramSandbox, sockets_by_landlock, sockets_by_overlays
from stockade.programs.unreached import with_trouble
from stockade_policy.decision import deny
from stockade_sandbox.diagnose import NoLayer, SandboxError
from stockade_sandbox.spec import SandboxSpec

NO_LAYER_REMEDY = (
    "The user can set XDG_STATE_HOME to a folder on ext4, XFS, Btrfs or tmpfs, and grant no folder with a mount in it. "
    "Or they can set `write: true`, whose changes are not recorded."
)
RECHECK_SECONDS = 1.0  # between two scans beside a job, unless one takes over a twentieth of that

_BY_A_SIGNAL = range(129, 193)


class Invocation(NamedTuple):
    argv: tuple[str, ...]
    stdin: str
    seconds: float
    limit: str = ""  # the key of the policy that sets them
    background: bool = False


class Outcome(NamedTuple):
    ended: Ended
    reply: Reply  # without the output


class Launch:
    def __init__(
        self, sandbox: ProgramSandbox, invocation: Invocation, control: Control, others: InPlaceJobs | None = None
    ) -> None:
        self._sandbox = sandbox
        self._invocation = invocation
        self._control = control
        self._others = others or InPlaceJobs()
        self._launcher = sandbox.launcher
        self._program = sandbox.program
        self._confined = sandbox.launcher.policy.document.sandbox
        self._rule = sandbox.rule

    async def run(self, approval: Approval) -> Outcome:
        """`NoLayer` is raised before the program has run, so there can be another try."""
        if self._program.write is not True and self._sandbox.files.grants:
            try:
                return await self.in_a_layer(approval)
            except NoLayer as error:
                if self._program.write:
                    reason = f"`write: staged` needs a private layer, and none can be made here: {error}"
                    raise Denied(deny(f"{self._rule}.write", reason, NO_LAYER_REMEDY)) from None
        elif self._confined and (self._program.stores or self._program.git == "read"):
            with suppress(NoLayer):
                async with private_layer(self._launcher, self._sandbox.guard.pool) as layer:
                    return await self._in_place(layer)
        return await self._in_place(None)

    async def _in_place(self, layer: PrivateLayer | None) -> Outcome:
        """The grants are read-only, unless the program has `write: true`. The layer is for its stores."""
        found, spec = await self._sandbox.prepare(layered=False)
        if layer:
            spec = await self._sandbox.cover(spec, found, layer, grants=False)
        spec = sockets_by_landlock(spec)
        notices: list[str] = []
        async with AsyncExitStack() as stack:
            if not self._confined:
                home = spec.home or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                spec = dataclasses.replace(spec, env={**spec.env, "HOME": home})
            elif spec.write:
                watching = self._sandbox.guard.watching(self._sandbox.files, found, notices)
                if self._invocation.background:
                    spec = dataclasses.replace(spec, pausable=True)
                    job = self._others.with_job(self._launcher, watching, self._control, self._check_for(spec, found))
                    await stack.enter_async_context(job)
                else:
                    await stack.enter_async_context(self._others.beside_call(watching))
            outcome = await self._process(spec, found, layer)
        if layer:
            notices.append(await self._keep_stores(layer, outcome.ended))
            await layer.discard()
        return _with_notices(outcome, *notices)

    async def in_a_layer(self, approval: Approval) -> Outcome:
        if not self._confined:
            raise NoLayer("the sandbox is off")
        try:
            return await self._in_a_layer(approval, overlay_the_rest=not self._program.unix_sockets)
        except NoLayer:  # one of the other folders may have a mount in it
            return await self._in_a_layer(approval, overlay_the_rest=False)

    async def _in_a_layer(self, approval: Approval, *, overlay_the_rest: bool) -> Outcome:
        async with private_layer(self._launcher, self._sandbox.guard.pool) as layer:
            found, spec = await self._sandbox.prepare(layered=True)
            spec = await self._sandbox.cover(spec, found, layer, grants=True)
            overlaid = sockets_by_overlays(spec) if overlay_the_rest else None
            outcome = await self._process(overlaid or sockets_by_landlock(spec), found, layer)
            outcome = _with_notices(outcome, await self._keep_stores(layer, outcome.ended))
            await self._sandbox.uncover(layer, finished=_finished(outcome.ended))
            if not self._program.write or not _finished(outcome.ended):
                return _with_notices(outcome, await self._discard(layer, outcome.ended))
            try:
                landed = await self._sandbox.land(layer, found, approval)
            except Denied as denied:
                refusal = f"Nothing that the program wrote was kept. {denied.decision.refusal}"
                landed = Reply(refusal, failed=True, denial=denied.decision)
        reply = replace(
            outcome.reply, failed=landed.failed, denial=landed.denial, changed=landed.changed, question=landed.question
        )
        return _with_notices(Outcome(outcome.ended, reply), landed.text, landed.notice)

    async def _process(self, spec: SandboxSpec, found: Found, layer: PrivateLayer | None) -> Outcome:
        argv, stdin, seconds, limit, background = self._invocation
        over = asyncio.Future[None]()
        rechecking = None
        if background and self._confined:
            rechecking = asyncio.create_task(_keep_checking(self._check_for(spec, found), over))
        try:
            ended = await process.run(
                spec, argv, stdin, seconds, confined=self._confined, layer=layer, control=self._control
            )
        finally:
            over.set_result(None)
            if rechecking:
                await rechecking
        layered = any(root in spec.overlays for root in spec.write)
        circumstances = Circumstances(self._rule, self._program, argv, found, layered, spec.unix_sockets)
        notice = remarks(ended, circumstances, f"{seconds:g} s ({limit})", self._launcher.policy.document.limits)
        reply = Reply(notice=notice, failed=ended.code is None, exit_code=ended.code)
        return Outcome(ended, with_trouble(reply, ended.relay_trouble, self._rule))

    def _check_for(self, spec: SandboxSpec, found: Found) -> Check:
        """A sandbox guards what there was at its start. A job must not go on for hours beside a new secret."""
        question = Recheck(self._sandbox.scan, found, [*spec.masks, *found.protected], time.time_ns())
        return partial(self._stop_if_outdated, question)

    async def _stop_if_outdated(self, question: Recheck) -> None:
        try:
            if paths := await self._sandbox.guard.unguarded(question):
                names = some_of(paths, 5)
                self._control.stop(f"a hidden or protected path is new or was replaced: {names}. Start it again")
        except (Failure, Denied, SandboxError) as error:
            self._control.stop(f"the grants could not be checked: {error}")

    async def _keep_stores(self, layer: PrivateLayer, ended: Ended) -> str:
        return await layer.keep_stores() if self._program.cache and _finished(ended) else ""

    async def _discard(self, layer: PrivateLayer, ended: Ended) -> str:
        if not (names := some_of(await layer.discard(), 5)):
            return ""
        if not self._program.write:
            return f"Its changes were discarded ({self._rule}.write is not `staged`): {names}."
        why = "did not finish" if ended.code is None else "crashed"
        return f"It {why}, so its changes were discarded: {names}."


async def _keep_checking(check: Check, over: asyncio.Future[None]) -> None:
    pause = RECHECK_SECONDS
    while not (await asyncio.wait([over], timeout=pause))[0]:
        began = time.monotonic()
        await check()
        pause = max(RECHECK_SECONDS, 20 * (time.monotonic() - began))


def _finished(ended: Ended) -> bool:
    return ended.code is not None and ended.code not in _BY_A_SIGNAL


def _with_notices(outcome: Outcome, *notices: str) -> Outcome:
    return Outcome(outcome.ended, replace(outcome.reply, notice=lines_of(*notices, outcome.reply.notice)))
