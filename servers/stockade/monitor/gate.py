"""The one path of every call: validate, rate, decide, confirm, run under a deadline, bound, audit."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from stockade.calls.caller import CALLER, Caller, Inner
from stockade.calls.schema import validate
from stockade.calls.text import encodable
from stockade.calls.tool import Approval, Arguments, Denied, Failure, Reply, Tool, refused, require
from stockade.meta_tools.code import InnerCall
from stockade.meta_tools.plan import SHOWN, MetaTools
from stockade.monitor import telemetry
from stockade.monitor.audit import AuditLog, Record
from stockade.monitor.confirm import Consent, Deferred, Waiting, describe
from stockade.monitor.idempotency import IdempotencyKeys
from stockade.monitor.rate import Rate
from stockade.monitor.service import Service
from stockade_policy.decision import Decision, confirm, decide_tool, deny, first_match
from stockade_policy.policy import Policy
from stockade_policy.scalars import suggest
from stockade_sandbox.diagnose import SandboxError

MAX_NOTICE = 4000

_log = logging.getLogger(__name__)


class UnknownTool(Exception):
    pass


class Gate:
    def __init__(self, policy: Policy, services: Sequence[Service]) -> None:
        self._catalogue = MetaTools(policy, self._reachable, self._inner, stores=_stores(policy, services))
        self.policy = policy
        self.services = sorted([*services, self._catalogue], key=lambda service: service.name == "servers")
        self.tools: dict[str, tuple[Service, Tool]] = {}
        for service in self.services:  # third parties come last, so none can take the name of one of ours
            self.tools |= {name: (service, tool) for name, tool in service.tools.items() if name not in self.tools}
        self._limits = policy.document.limits
        self._rate = Rate(self._limits.calls_per_minute)
        self._audit = AuditLog(policy)
        self._waiting, self._keys = Waiting(), IdempotencyKeys(policy)
        self.running, self._retired = 0, False
        self.successor: Gate | None = None

    def allowed(self) -> list[Tool]:
        rows = [row for row in self.tools.values() if row[0].offers(row[1]) and not _by_name(*row).denied]
        stores = _stores(self.policy, [service for service, _ in rows])
        return [tool for _, tool in rows if stores or tool.name != "read_result"]

    def offered(self) -> list[Tool]:
        """What the client is shown."""
        shown = SHOWN.get(self.policy.document.tools.mode)
        return [self.tools[name][1] for name in shown] if shown else self.allowed()

    async def refresh(self) -> None:
        await asyncio.gather(*(service.refresh() for service in self.services))

    async def _reachable(self) -> list[Tool]:
        await self.refresh()
        return self.allowed()

    def _inner(self) -> InnerCall:
        """For the script of the call that is running."""
        caller = Inner(CALLER.get())
        return lambda name, raw: self._in_force().call(name, raw, caller, inner=True)

    def _in_force(self) -> "Gate":
        return self.successor._in_force() if self.successor else self

    def unwrap(self, name: str, raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """`call_tool` is only another spelling, so every rule meets the real tool."""
        with suppress(Failure):  # the call then fails as an invalid `call_tool`
            while name == "call_tool" and name in self.tools:
                call: Any = validate(self.tools[name][1], raw)
                name, raw = call.name, call.arguments
        return name, raw

    async def call(self, name: str, raw: dict[str, Any], caller: Caller, *, inner: bool = False) -> Reply:
        name, raw = self.unwrap(name, raw)
        record = Record(name, caller.request_id, caller.trace_id, raw, caller.parent_span, inner)
        CALLER.set(caller)
        self.running += 1
        try:
            reply = await self._attempt(record, caller)
        except BaseException:
            self._finish(record, Reply())
            raise
        finally:
            self.running -= 1
        return self._finish(record, reply)

    async def _attempt(self, record: Record, caller: Caller) -> Reply:
        try:
            service, tool, arguments = self._admit(record)
            if tool.mutates and caller.idempotency_key is not None:
                work = partial(self._confirm_and_run, record, caller, service, tool, arguments)
                reply = await self._keys.once(caller.idempotency_key, record, work)
            else:
                reply = await self._confirm_and_run(record, caller, service, tool, arguments)
            record.outcome = "repeated" if record.repeated else "error" if reply.failed else "ok"
        except Denied as denied:
            reply = refused(denied.decision)
        except SandboxError as error:
            reply = refused(deny("sandbox", "no call runs without a sandbox", f"The cause: {error}"))
        except Failure as failure:
            reply = Reply(str(failure), failed=True)
            record.outcome = "invalid" if not record.valid else "timeout" if record.outcome == "timeout" else "error"
        except UnknownTool:
            record.outcome = "invalid"
            raise
        except Deferred:
            record.outcome = "asked"
            raise
        except Exception:
            _log.exception("internal error in %s", record.tool)
            reply = refused(deny("internal-error", "Stockade failed on this call", "Its stderr has the details."))
        if reply.denial:
            record.decision = reply.denial
            record.outcome = "refused" if reply.failed else "partial"
        return self._bound(reply, record)

    def _admit(self, record: Record) -> tuple[Service, Tool, Arguments]:
        rate = self._rate.take()  # a call that is invalid costs as much as any other
        if record.tool not in self.tools:
            hint = suggest(record.tool, [tool.name for tool in self.allowed()[:100]])
            raise UnknownTool(f"Unknown tool '{record.tool[:100]}'. {hint}")
        service, tool = self.tools[record.tool]
        arguments = validate(tool, record.arguments)
        record.valid = True
        record.lap("validate")
        require(rate)
        by_name = require(_by_name(service, tool))
        decision = require(service.decide(tool, arguments))
        record.decision = by_name if by_name.effect == "confirm" else decision
        record.lap("decide")
        return service, tool, arguments

    async def _confirm_and_run(
        self, record: Record, caller: Caller, service: Service, tool: Tool, arguments: Arguments
    ) -> Reply:
        assert record.decision
        consent = Consent(self._waiting, (tool.name, record.arguments), caller.resumed)
        wanted = record.decision.rule if record.decision.effect == "confirm" else ""
        asked_first = bool(wanted) and not tool.previews
        if asked_first:
            await _ask(record, caller, consent, confirm(wanted, describe(tool.name, record.arguments)))
        while True:
            reply = await self._run(record, service, tool, arguments, Approval(consent.agreed, wanted))
            if not reply.question:
                return self._bound(reply, record) if record.key else reply  # a key stores it
            self._keys.release(record)
            if len(consent.agreed) > asked_first:  # they agreed to a question, and this is another
                reason = "things changed after the person agreed, so nothing was done"
                raise Denied(deny(reply.question.rule, reason, "Look at the new state before you call again."))
            await _ask(record, caller, consent, reply.question)

    async def _run(
        self, record: Record, service: Service, tool: Tool, arguments: Arguments, approval: Approval
    ) -> Reply:
        seconds, key = service.deadline(tool, arguments)
        async with service.turn(tool, arguments):
            if self._retired:
                raise Denied(deny("policy", "the policy changed while this call waited", "Call again."))
            if tool.mutates:
                self._audit.write("start", record)
                self._keys.begin(record)
            else:
                self._audit.ensure_open()
            record.lap("wait")
            try:
                async with asyncio.timeout(seconds):
                    return await service.run(tool, arguments, approval)
            except TimeoutError:
                record.outcome = "timeout"
                advice = "Check whether the change was made." if tool.mutates else "Ask for less."
                raise Failure(f"Timed out after {seconds:g} s ({key}). {advice}") from None
            finally:
                record.lap("run")

    def _bound(self, reply: Reply, record: Record) -> Reply:
        """Tools cut their own replies where it makes sense. This holds even if one does not."""
        if not (reply.text.isascii() and reply.notice.isascii()):
            reply = replace(reply, text=encodable(reply.text), notice=encodable(reply.notice))
        most = max(
            self._limits.code.value_chars if record.inner else self._limits.output_chars, MAX_NOTICE * reply.failed
        )
        if len(reply.notice) > MAX_NOTICE + 300:  # what is added below must not be cut the next time
            reply = replace(reply, notice=f"{reply.notice[:MAX_NOTICE]}... (this notice is cut too)")
        if len(reply.text) > most:
            notice = (
                f"Cut at {most} characters (limits.output_chars). {'Ask for less. ' * (not reply.whole)}{reply.notice}"
            )
            reply = replace(reply, text=reply.text[:most], notice=notice.rstrip())
        if reply.whole:
            rest = f'read_result with handle "{self._catalogue.results.keep(reply.whole)}" pages or searches the whole.'
            reply = replace(reply, notice=f"{reply.notice}\n{rest}".lstrip(), whole="")
        return reply

    def _finish(self, record: Record, reply: Reply) -> Reply:
        telemetry.report(record, self._audit.user, known=record.tool in self.tools)
        try:
            self._audit.write("call", record)
        except Denied as denied:
            _log.error("%s", denied)
            if "run" in record.stages and self.tools[record.tool][1].mutates:  # too late to refuse
                return replace(reply, notice=f"{reply.notice} The call ran, but {denied.decision.reason}.".lstrip())
            return refused(denied.decision)
        return reply

    async def explain(self, name: str, raw: dict[str, Any]) -> Decision:
        """The verdict that `call` would reach, with nothing changed and nothing logged."""
        name, raw = self.unwrap(name, raw)
        record = Record(name, None, "", raw)
        try:
            service, tool, arguments = self._admit(record)
        except Denied as denied:
            return denied.decision
        assert record.decision
        try:
            reply = await service.rehearse(tool, arguments)
        except Denied as denied:
            return denied.decision
        return reply.denial or reply.question or record.decision

    async def retire(self) -> None:
        self._retired = True
        while self.running:
            await asyncio.sleep(0.05)
        await self.close()

    async def close(self) -> None:
        for service in self.services:
            await service.close()
        self._audit.close()
        self._keys.close()


async def _ask(record: Record, caller: Caller, consent: Consent, question: Decision) -> None:
    record.decision = question
    answer = await consent.obtain(question.reason, caller.ask)
    record.lap("confirm")
    if answer is None:
        instead = f"The user can do it themselves, or use a client with elicitation. The question: {question.reason}"
        raise Denied(deny(question.rule, "a person must confirm this, and the client cannot ask", instead))
    if not answer:
        raise Denied(deny(question.rule, "the person did not confirm this", "Ask them what they want."))


def _by_name(service: Service, tool: Tool) -> Decision:
    user = service.rules.document.http.users.get(service.rules.user or "")
    if (
        user
        and user.tools is not None
        and not isinstance(service, MetaTools)
        and not first_match(user.tools, tool.name, tool.same_as or tool.name)
    ):
        return deny(
            f"http.users.{service.rules.user}.tools", f"this user may not use {tool.name}", "Use a listed tool."
        )
    return decide_tool(service.rules.document.tools, tool.name, tool.same_as or tool.name)


def _stores(policy: Policy, services: Sequence[Service]) -> bool:
    """Whether a reply could carry a handle for `read_result`."""
    return policy.document.tools.mode == "code" or any(service.name in ("command", "servers") for service in services)
