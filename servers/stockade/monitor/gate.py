"""The one path of every call: validate, rate, decide, confirm, lock, run under a deadline, bound, audit."""

import asyncio
import copy
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from stockade.calls import roles
from stockade.calls.arguments import Arguments
from stockade.calls.caller import Caller
from stockade.calls.reply_size import ROOM, Size, size_for
from stockade.calls.schema import parse_strings, validate
from stockade.calls.text import encodable, without_passwords
from stockade.calls.tool import Approval, Denied, Failure, Reply, StepFailed, Tool, refused, require
from stockade.history.notes import Notes
from stockade.history.recovery import at_start, changing
from stockade.monitor import checks
from stockade.monitor.asking.asker import Asker
from stockade.monitor.asking.consent import Consent
from stockade.monitor.asking.wording import describe
from stockade.monitor.audit import telemetry
from stockade.monitor.audit.log import AuditLog, Record
from stockade.monitor.bounds import arriving, bound
from stockade.monitor.locks.turns import Turn
from stockade.monitor.queue import Queue
from stockade.monitor.rate import Rate
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Call, Deadline, Plan, Service
from stockade.monitor.state.idempotency import IdempotencyKeys
from stockade.monitor.state.results import Results
from stockade.monitor.state.shared import stays_here
from stockade.programs.in_place import recover
from stockade_policy.decision import Decision, confirm, deny
from stockade_policy.policy import Policy
from stockade_policy.scalars import suggest
from stockade_sandbox import runtime
from stockade_sandbox.diagnose import SandboxError, Upgraded

MAX_LABEL = 200
MAX_REREADS = 3
SomeService = TypeVar("SomeService", bound=Service)

_log = logging.getLogger(__name__)
_NO_LOCK = nullcontext()


class UnknownTool(Exception):
    pass


class _Admitted(NamedTuple):
    """A call that the policy allows, unless the person or the worker says otherwise."""

    service: Service
    tool: Tool
    arguments: Arguments
    plan: Plan
    writes: bool  # to a path among its arguments


class Gate:
    def __init__(
        self, policy: Policy, launcher: Launcher, services: Sequence[Service], shown: Sequence[str] = ()
    ) -> None:
        """Of two tools with one name, the earlier service's counts. If `shown` names tools, only those are listed."""
        self.policy = policy
        self.services = services
        self.tools: dict[str, tuple[Service, Tool]] = {}
        for service in services:
            for name, tool in service.tools.items():
                self.tools.setdefault(name, (service, tool))
        self.results = Results(stays_here(policy, "Results"))
        self.running = 0
        self.successor: Gate | None = None
        self.stopped = ""  # why every call is refused
        self._launcher = launcher
        self._shown = shown
        self._limits = policy.document.limits
        self._rate = Rate(self._limits.calls_per_minute)
        self._audit = AuditLog(policy)
        self._asker = Asker(policy, self._audit)
        self._keys = IdempotencyKeys(policy)
        self._notes = Notes(policy)
        self._queues = {service.name: Queue(service.long_calls) for service in services}
        self._retired = False

    def service(self, kind: type[SomeService]) -> SomeService | None:
        return next((service for service in self.services if isinstance(service, kind)), None)

    def _by_name(self, service: Service, tool: Tool) -> Decision:
        return checks.by_name(self.policy, tool, for_every_user=service.for_every_user)

    def turns_off(self, service: Service, tool: Tool) -> bool:
        return self._by_name(service, tool).denied

    def allows(self, service: Service, tool: Tool) -> bool:
        return service.offers(tool) and not self.turns_off(service, tool)

    def allowed(self) -> list[Tool]:
        return [tool for service, tool in self.tools.values() if self.allows(service, tool)]

    def offered(self) -> list[Tool]:
        """What the client is shown."""
        return [self.tools[name][1] for name in self._shown] or self.allowed()

    def may_ask(self, name: str) -> bool:
        if name not in self.tools:
            return False
        service, tool = self.tools[name]
        return tool.mutates or tool.asks or self._by_name(service, tool).effect == "confirm"

    async def recover(self) -> None:
        """Before the first call."""
        await at_start(self._launcher)

    async def tidy(self) -> None:
        """Beside the first calls."""
        with suppress(OSError):  # another server is doing the same
            await self._launcher.history.remove_abandoned()

    async def refresh(self) -> None:
        await asyncio.gather(*(service.refresh() for service in self.services))

    def hand_over(self, successor: "Gate") -> None:
        self.successor = successor
        by_name = {service.name: service for service in successor.services}
        for service in self.services:
            service.hand_over(by_name.get(service.name))

    def in_force(self) -> "Gate":
        return self.successor.in_force() if self.successor else self

    def unwrap(self, name: str, raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """A tool that forwards is only another spelling, so every rule meets the real tool."""
        with suppress(Failure):  # the call then fails as an invalid one of the outer tool
            while name in self.tools and self.tools[name][1].forwards:
                tool = self.tools[name][1]
                forwarded: Any = validate(tool, parse_strings(tool, raw))
                name = forwarded.name
                raw = forwarded.arguments
        return name, raw

    async def call(self, name: str, raw: dict[str, Any], caller: Caller, *, inner: bool = False) -> Reply:
        name, raw = self.unwrap(name, raw)
        record = Record(name, caller.request_id, caller.trace_id, raw, caller.parent_span, inner)
        record.client = encodable(caller.name[:100])
        record.connection = caller.connection
        outer_room = ROOM.set(self._size(record, caller).chars)
        self.running += 1
        try:
            reply = await self._attempt(record, caller)
        except BaseException:
            self._finish(record, Reply())
            raise
        finally:
            self.running -= 1
            ROOM.reset(outer_room)
        return self._finish(record, reply)

    async def _attempt(self, record: Record, caller: Caller) -> Reply:
        try:
            admitted = self._admit(record)
            if admitted.tool.mutates:  # it must not get half way with the workers that are already there
                runtime.require_same_installation()
            if admitted.tool.mutates and caller.idempotency_key is not None:
                work = partial(self._confirm_and_run, record, caller, admitted)
                reply = await self._keys.once(caller.idempotency_key, record, work)
            else:
                reply = await self._confirm_and_run(record, caller, admitted)
            record.replied(reply)
        except Denied as denied:
            reply = _refuse(record, denied.decision)
        except Upgraded as upgraded:
            reply = Reply(str(upgraded), failed=True)
            record.failed()
        except SandboxError as error:
            reply = _refuse(record, deny("sandbox", "no call runs without a sandbox", f"The cause: {error}"))
        except Failure as failure:
            reply = Reply(str(failure), failed=True)
            record.failed()
        except UnknownTool:
            record.failed()
            raise
        except Exception:
            _log.exception("internal error in %s", record.tool)
            advice = str(Upgraded()) if runtime.is_upgraded() else "Its stderr has the details."
            decision = deny("internal-error", "Stockade failed on this call", advice)
            reply = _refuse(record, decision)
        return self._bound(reply, record, caller)

    def _admit(self, record: Record) -> _Admitted:
        rate = self._rate.take()  # a call that is invalid costs as much as any other
        if record.tool not in self.tools:
            hint = suggest(record.tool, [tool.name for tool in self.allowed()[:100]])
            raise UnknownTool(f"Unknown tool '{record.tool[:100]}'. {hint}")
        service, tool = self.tools[record.tool]
        record.arguments = parse_strings(tool, record.arguments)
        arguments = validate(tool, record.arguments)
        record.content = roles.content_names(tool)
        record.whole = tool.logged_whole
        record.third_party = tool.schema is not None
        record.lap("validate")
        require(rate)
        if self.stopped:
            runtime.require_same_installation()
            raise Denied(deny("ceiling", "the policy no longer loads under this machine's ceiling", self.stopped))
        by_name = require(self._by_name(service, tool))
        plan = service.plan(tool, arguments)
        paths = roles.paths(tool, arguments)
        by_paths = checks.by_paths(self.policy.files, paths)
        decisions = [require(decision) for decision in (plan.decision, by_paths) if decision]
        if not decisions:
            raise Denied(deny("default", f"no rule allows {tool.name}"))
        record.decision = by_name if by_name.effect == "confirm" else decisions[0]
        record.lap("decide")
        return _Admitted(service, tool, arguments, plan, any(access == "write" for _, access in paths))

    async def _confirm_and_run(self, record: Record, caller: Caller, admitted: _Admitted) -> Reply:
        assert record.decision
        tool = admitted.tool
        ask = partial(self._asker.ask, record, caller)
        wanted = record.decision.rule if record.decision.effect == "confirm" else ""
        if wanted and not tool.previews:
            await ask(confirm(wanted, describe(tool.name, record.arguments)), is_monitors=True)
        approval = Approval((), wanted)
        if tool.mutates:
            label = without_passwords(" ".join(roles.words(tool, admitted.arguments))[:MAX_LABEL])
            approval = Approval((), wanted, os.urandom(4).hex(), tool.name, label)

        async def attempt(approval: Approval) -> Reply:
            call = Call(Consent(approval, ask), caller, partial(self._log_ending, record))
            reply = await self._run(record, admitted, call)
            if reply.question:  # nothing was done, and no lock is held while the person decides
                await self._keys.release(record)
            return reply

        reply = await Consent(approval, ask).run(attempt)
        if record.key:  # the reply is stored under it
            return self._bound(reply, record, caller)
        if tool.mutates or admitted.service.keeps_results:
            return reply
        return await self._fitted(reply, self._size(record, caller), partial(attempt, approval))

    async def _fitted(self, reply: Reply, size: Size, read: Callable[[], Awaitable[Reply]]) -> Reply:
        """Text with many escapes or wide characters is read again in less room, so that its notice is right."""
        for _ in range(MAX_REREADS):
            chars = arriving(reply, size)
            if chars == len(reply.text):
                break
            ROOM.set(max(100, chars * 9 // 10))
            reply = await read()
        return reply

    def _log_ending(self, record: Record, reply: Reply) -> None:
        ending = copy.copy(record)
        ending.stages = {}
        ending.replied(reply)
        ending.lap("job")
        try:
            self.in_force()._audit.write("call", ending, outcome=ending.outcome)
        except Denied as denied:
            _log.error("%s", denied)

    def _hold(self, turn: Turn | None) -> AbstractAsyncContextManager[None]:
        return self._launcher.locks.hold(turn) if turn and turn.folders else _NO_LOCK

    async def _run(self, record: Record, admitted: _Admitted, call: Call) -> Reply:
        plan = admitted.plan
        queue = self._queues[admitted.service.name] if admitted.tool.tier == "long" else _NO_LOCK
        if admitted.writes or admitted.service.uses_grants(admitted.tool):
            await self._launcher.unlanded.land(self.policy.files.roots)
        async with queue, self._hold(plan.program_turn):
            if plan.program_turn or admitted.writes:
                await recover(self._launcher)
            async with (
                changing(self._launcher) if admitted.writes and not plan.change_turn else self._hold(plan.change_turn)
            ):
                if self._retired:
                    raise Denied(deny("policy", "the policy changed while this call waited", "Call again."))
                if admitted.tool.mutates:
                    self._audit.write("start", record, outcome="started")
                    await self._keys.begin(record)
                else:
                    self._audit.ensure_open()
                record.lap("wait")
                if plan.unrecorded:
                    return await self._run_noted(record, admitted, call)
                return await self._run_in_time(record, admitted, call)

    async def _run_noted(self, record: Record, admitted: _Admitted, call: Call) -> Reply:
        self._notes.add(call.approval, admitted.plan.unrecorded)
        try:
            reply = await self._run_in_time(record, admitted, call)
        except (Denied, SandboxError):
            self._notes.withdraw(call.approval)
            raise
        if reply.denial or reply.question:
            self._notes.withdraw(call.approval)
        return reply

    async def _run_in_time(self, record: Record, admitted: _Admitted, call: Call) -> Reply:
        tier = admitted.tool.tier
        deadline = admitted.plan.deadline or Deadline(getattr(self._limits.timeouts, tier), f"limits.timeouts.{tier}")
        try:
            async with asyncio.timeout(deadline.seconds):
                return await admitted.service.run(admitted.tool, admitted.arguments, call)
        except StepFailed as failed:
            return failed.reply
        except TimeoutError:
            record.outcome = "timeout"
            advice = "Check whether the change was made." if admitted.tool.mutates else "Ask for less."
            raise Failure(f"Timed out after {deadline.seconds:g} s ({deadline.key}). {advice}") from None
        finally:
            record.lap("run")
            if admitted.tool.mutates:
                self._launcher.watcher.catch_up()

    def _size(self, record: Record, caller: Caller) -> Size:
        return Size(self._limits.code.value_chars) if record.inner else size_for(self.policy, caller.name)

    def _bound(self, reply: Reply, record: Record, caller: Caller) -> Reply:
        keep = record.tool in self.tools and self.tools[record.tool][0].keeps_results
        return bound(reply, self._size(record, caller), self.results, keep=keep)

    def _finish(self, record: Record, reply: Reply) -> Reply:
        telemetry.report(record, self._audit.user, known=record.tool in self.tools)
        try:
            self._audit.write("call", record, outcome=record.outcome)
        except Denied as denied:
            _log.error("%s", denied)
            if "run" in record.stages and self.tools[record.tool][1].mutates:  # too late to refuse
                return replace(reply, notice=f"{reply.notice} The call ran, but {denied.decision.reason}.".lstrip())
            if denied.decision.rule == "audit.syslog" and record.outcome != "refused":
                # The file has the line all the same, and must not say that the reply was given.
                return self._finish(record, _refuse(record, denied.decision))
            return refused(denied.decision)
        return reply

    async def explain(self, name: str, raw: dict[str, Any]) -> tuple[Decision, str]:
        """The verdict that `call` would reach, and what only a real call can tell. Nothing is changed or logged."""
        name, raw = self.unwrap(name, raw)
        record = Record(name, None, "", raw)
        try:
            admitted = self._admit(record)
            reply = await admitted.service.rehearse(admitted.tool, admitted.arguments)
        except Denied as denied:
            return denied.decision, ""
        except StepFailed as failed:
            reply = failed.reply
        assert record.decision
        return reply.denial or reply.question or record.decision, reply.unknown

    def stop(self, why: str) -> None:
        """Jobs end too, since the rules that they started under may be gone."""
        self.stopped = why
        self._retired = True
        for service in self.services:
            service.hand_over(None)

    async def retire(self) -> None:
        self._retired = True
        while self.running:
            await asyncio.sleep(0.05)
        await self.close()

    async def rest(self) -> None:
        """Stop the sandboxes and close the files, unless a call comes. The next call opens them again."""
        for service in self.services:
            if not self.running:
                await service.close()
        if not self.running:
            self._close_files()

    async def close(self) -> None:
        for service in self.services:
            await service.close()
        self._close_files()

    def _close_files(self) -> None:
        self._keys.close()
        self._notes.close()
        self._launcher.history.close()


def _refuse(record: Record, decision: Decision) -> Reply:
    own_rule = record.decision.rule if record.decision and record.worker_question else decision.rule
    record.decision = replace(decision, rule=own_rule)
    record.outcome = "refused"
    return refused(decision)
