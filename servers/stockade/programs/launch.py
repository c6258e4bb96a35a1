"""One run of a program: in a layer of its own, in a live layer, or on the grants themselves."""

import asyncio
import dataclasses
import logging
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import lines_of, some_of
from stockade.calls.tool import Denied, Reply
from stockade.guards.facts import Found
from stockade.history.recovery import run_uncancelled
from stockade.monitor.asking.consent import Consent
from stockade.monitor.sandboxes import process
from stockade.monitor.sandboxes.process import Control, MeasurableLayer, RunResult, StartedSandbox, Stream
from stockade.programs import in_place
from stockade.programs.exposure import WITHHELD, Exposure, wait_for_exposed_programs
from stockade.programs.guard import require_few_mounts
from stockade.programs.hints import RunContext
from stockade.programs.layer_groups import LayerGroups, Member
from stockade.programs.layers import NO_LAYER_REMEDY, PrivateLayer, private_layer
from stockade.programs.prestarted import PrestartedInLayer, PrestartedSandbox, Spares
from stockade.programs.relay_refusals import with_relay_refusals
from stockade.programs.report import ending_notice, with_landings
from stockade.programs.sandbox import ProgramSandbox, sockets_by_landlock
from stockade_policy.decision import deny
from stockade_sandbox.diagnose import NoLayer
from stockade_sandbox.spec import SandboxSpec

_SIGNAL_EXIT_CODES = range(129, 193)  # 128 plus the number of the signal

_log = logging.getLogger(__name__)


class Invocation(NamedTuple):
    argv: tuple[str, ...]
    stdin: str
    seconds: float
    limit: str = ""  # the policy key that sets `seconds`
    is_job: bool = False


class Outcome(NamedTuple):
    ended: RunResult
    reply: Reply  # without the output


class Launch:
    def __init__(
        self,
        sandbox: ProgramSandbox,
        invocation: Invocation,
        control: Control,
        groups: LayerGroups | None = None,
        spares: Spares | None = None,
    ) -> None:
        self._sandbox = sandbox
        self._invocation = invocation
        self._control = control
        self._layer_groups = groups or LayerGroups()
        self._spares = spares
        self._launcher = sandbox.launcher
        self._program = sandbox.program
        self._confined = sandbox.launcher.policy.document.sandbox
        self._rule = sandbox.rule
        self.exposure: Exposure | None = None  # stays None for a program that writes in place
        self.landings: list[Reply] = []  # filled while the program runs in a live layer

    async def run(self, consent: Consent) -> Outcome:
        """Run the program in the way that its rule asks for.

        `NoLayer` is only raised before the program has started, so falling back never runs it twice.
        """
        await self._layer_groups.until_cleared_away()  # one may hold the copy that this program can use
        if self._spares:
            await self._spares.catch_up()
        writes_in_place = self._program.write is True and not (self._invocation.is_job and self._confined)
        if self._sandbox.files.grants and not writes_in_place:
            try:
                return await self.in_a_layer(consent)
            except NoLayer as error:
                if self._program.write:
                    needs = "a job that writes" if self._invocation.is_job else "`write: staged`"
                    reason = f"{needs} needs a private layer, and none can be made here: {error}"
                    raise Denied(deny(f"{self._rule}.write", reason, NO_LAYER_REMEDY)) from None
        elif self._confined and (self._program.stores or self._program.git != "hidden"):
            with suppress(NoLayer):
                async with private_layer(self._launcher, self._sandbox.guard.pool) as layer:
                    return await self._in_place(layer)
        return await self._in_place(None)

    async def in_a_layer(self, consent: Consent) -> Outcome:
        if not self._confined:
            raise NoLayer("the sandbox is off")
        if self._program.shared:  # the call's own id goes to the note that it cannot be undone
            consent = consent.for_a_part()
        if self._invocation.is_job or self._layer_groups.find(self._sandbox):
            return await self._in_live_layer(consent)
        return await self._in_own_layer(consent)

    async def _in_place(self, layer: PrivateLayer | None) -> Outcome:
        """Run on the real grants, which are read-only unless the program has `write: true`.

        `layer` holds only the program's stores and its view of git.
        """
        sandbox = self._sandbox
        notices: list[str] = []
        async with AsyncExitStack() as stack:
            found, spec = await self._prepare()
            prestarted = None
            if self._spares and self._confined and not layer:
                prestarted = self._spares.swap(PrestartedSandbox(sandbox, found, spec))
                if prestarted:
                    stack.callback(self._spares.close_later, prestarted)
            if not self._confined:
                home = spec.home or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                spec = dataclasses.replace(spec, env={**spec.env, "HOME": home})
            elif spec.write:
                watching = in_place.watching(self._launcher, sandbox.guard.pool, sandbox.files, found, notices)
                await stack.enter_async_context(watching)
            else:
                await stack.enter_async_context(self._watched())
            if layer:
                spec = await sandbox.cover(spec, found, layer, grants=False)
            if prestarted:
                await prestarted.ready()
                outcome = await self._begin_and_attend(prestarted, found, [])
            else:
                outcome = await self._start_and_attend(sockets_by_landlock(spec), found, layer)
        if layer:
            await layer.gather()
            notices.append(await self._keep_stores(layer, outcome.ended))
        return _with_notices(outcome, *notices)

    async def _in_own_layer(self, consent: Consent) -> Outcome:
        sandbox = self._sandbox
        shared = await sandbox.shared_files()
        spares = None if await sandbox.needs_copies() else self._spares  # a copy made in advance would be out of date
        found, spec = await self._prepare(layered=True)
        create = partial(PrestartedInLayer, sandbox, found, spec, self._control.stdin, shared)
        prestarted = (spares.swap(create()) if spares else None) or create()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(prestarted.aclose)
            async with self._watched() as exposure:
                await prestarted.ready()
                layer = prestarted.layer
                exposure.note_layer(layer)
                outcome = await self._begin_and_attend(prestarted, found, [layer])
            await sandbox.uncover(layer, finished=_finished(outcome.ended))
            await layer.gather()
            outcome = _with_notices(outcome, await self._keep_stores(layer, outcome.ended))
            if exposure.cause.done():  # even the names of the files that it wrote could leak a secret
                return outcome
            if self._program.write and _finished(outcome.ended):
                landed = await sandbox.land(layer, found, consent)
                outcome = Outcome(outcome.ended, with_landings(outcome.reply, [landed]))
            else:
                outcome = _with_notices(outcome, self._discard_notice(await layer.changed_names(), outcome.ended))
            if spares:  # the reply does not wait for the layer's removal
                stack.pop_all()
                spares.close_later(prestarted)
        return outcome

    async def _in_live_layer(self, consent: Consent) -> Outcome:
        """Run in a live layer, which may be shared. A private layer holds the program's stores and its view of git."""
        sandbox = self._sandbox
        control = self._control
        await wait_for_exposed_programs()
        async with (
            self._layer_groups.joined(sandbox, Member(consent.unattended(), self.landings)) as group,
            private_layer(self._launcher, sandbox.guard.pool) as layer,
        ):
            live = group.layer
            self.exposure = live.exposure
            found, spec = await sandbox.prepare(layered=True)
            spec = await sandbox.cover(live.cover(spec), found, layer, grants=False)
            spec = await sandbox.completed(spec, group.shared)
            await live.feed()
            with _stopping_on(live.broken, control):
                outcome = await self._start_and_attend(spec, found, layer, live)
            if control.discards or outcome.ended.outgrew:
                live.give_up(outcome.ended.stopped or "its layer has grown too large")
            self.landings.append(await live.land(consent))
            if live.exposure.cause.done():
                self.landings.clear()
            elif live.broken.done() and self._program.write:
                lost = f"What it had not yet landed was thrown away: {live.broken.result()}."
                self.landings.append(Reply(notice=lost, failed=True))
            elif not self._program.write:
                self.landings.append(Reply(notice=self._discard_notice(await live.unlanded(), outcome.ended)))
            await layer.gather()
            outcome = _with_notices(outcome, await self._keep_stores(layer, outcome.ended))
        return Outcome(outcome.ended, with_landings(outcome.reply, self.landings))

    async def _prepare(self, *, layered: bool = False) -> tuple[Found, SandboxSpec]:
        await wait_for_exposed_programs()
        return await self._sandbox.prepare(layered=layered)

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[Exposure]:
        """Stop the program if it is exposed during the block. Enter this right after the survey."""
        self.exposure = exposure = Exposure(self._launcher.watcher, self._sandbox.files)
        try:
            with _stopping_on(exposure.cause, self._control):
                async with exposure.followed():
                    yield exposure
        finally:
            await run_uncancelled(exposure.close())

    async def _start_and_attend(
        self, spec: SandboxSpec, found: Found, layer: PrivateLayer | None, *others: MeasurableLayer
    ) -> Outcome:
        if self._confined:
            require_few_mounts(spec, found)
        if layer:
            await layer.begin()
        stdin = self._invocation.stdin if self._control.stdin is None else self._control.stdin
        async with aclosing(StartedSandbox(spec, self._invocation.argv, stdin, confined=self._confined)) as started:
            return await self._attend(started, spec, found, [layer, *others] if layer else [])

    async def _begin_and_attend(
        self, prestarted: PrestartedSandbox, found: Found, layers: list[MeasurableLayer]
    ) -> Outcome:
        started = prestarted.started
        try:
            await started.begin(self._invocation.argv, self._sandbox.directory, self._invocation.stdin)
            return await self._attend(started, prestarted.spec, found, layers)
        finally:
            await started.sandbox.stop(gently=False)

    async def _attend(
        self, started: StartedSandbox, spec: SandboxSpec, found: Found, layers: list[MeasurableLayer]
    ) -> Outcome:
        invocation = self._invocation
        try:
            ended = await process.wait_for_end(started, invocation.seconds, self._control, layers)
        finally:
            await run_uncancelled(self._empty_home_if_exposed(spec))
        if self.exposure and self.exposure.cause.done():
            notice = f"It was stopped: {self.exposure.cause.result()}. {WITHHELD}"
            if self._program.shared:
                notice += f" What it wrote to {', '.join(self._program.shared)} stays, and the user should check that."
                _log.warning("%s", notice)
            withheld = RunResult(
                code=None, stdout=Stream(), stderr=Stream(), flooded=False, outgrew=False, relay_trouble=[]
            )
            return Outcome(withheld, Reply(notice=notice, failed=True))
        layered = any(root in spec.overlays for root in spec.write)
        context = RunContext(self._rule, self._program, invocation.argv, found, layered, spec.unix_sockets)
        time_limit = f"{invocation.seconds:g} s ({invocation.limit})"
        notice = ending_notice(ended, context, time_limit, self._launcher.policy.document.limits)
        reply = Reply(notice=notice, failed=ended.code is None, exit_code=ended.code)
        return Outcome(ended, with_relay_refusals(reply, ended.relay_trouble, self._rule))

    async def _empty_home_if_exposed(self, spec: SandboxSpec) -> None:
        if self.exposure and await self.exposure.check() and spec.home:
            await self._launcher.history.remove(spec.home)

    async def _keep_stores(self, layer: PrivateLayer, ended: RunResult) -> str:
        """Keep what a program that finished added to its stores, if it has a cache. Return the notices."""
        problem = ""
        if self._program.cache and _finished(ended):
            problem = await layer.keep_stores()
        return lines_of(layer.notice, problem)

    def _discard_notice(self, written: list[str], ended: RunResult) -> str:
        if not (names := some_of(written, 5)):
            return ""
        if not self._program.write:
            return f"Its changes were discarded ({self._rule}.write is not `staged`): {names}."
        why = "did not finish" if ended.code is None else "crashed"
        return f"It {why}, so its changes were discarded: {names}."


@contextmanager
def _stopping_on(trouble: asyncio.Future[str], control: Control) -> Iterator[None]:
    def stop(_: object) -> None:
        control.stop(trouble.result(), discard=True)

    trouble.add_done_callback(stop)
    try:
        yield
    finally:
        trouble.remove_done_callback(stop)


def _finished(ended: RunResult) -> bool:
    return ended.code is not None and ended.code not in _SIGNAL_EXIT_CODES


def _with_notices(outcome: Outcome, *notices: str) -> Outcome:
    return Outcome(outcome.ended, replace(outcome.reply, notice=lines_of(*notices, outcome.reply.notice)))
