"""The one path of every call: validate, rate, decide, confirm, lock, run under a deadline, bound, audit.

The methods of `Gate` stand in that order, starting at `call`. After them come the dry run and the gate's own life
cycle.
"""

import asyncio
import copy
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls import roles
from stockade.calls.arguments import Arguments
from stockade.calls.caller import Caller
from stockade.calls.reply_size import MAX_REPLY_CHARS, Size, size_for
from stockade.calls.schema import parse_strings, validate
from stockade.calls.text import encodable, without_passwords
from stockade.calls.tool import Approval, Denied, Failure, Reply, StepFailed, Tool, UnknownTool, refused, require
from stockade.history.notes import Notes
from stockade.history.recovery import recover_at_start, turn_for_changes
from stockade.monitor import checks
from stockade.monitor.asking.asker import Asker
from stockade.monitor.asking.consent import Consent
from stockade.monitor.asking.wording import describe
from stockade.monitor.audit import telemetry
from stockade.monitor.audit.log import AuditLog, Record
from stockade.monitor.bounds import bound, chars_that_fit
from stockade.monitor.catalogue import Catalogue
from stockade.monitor.locks.turns import Turn
from stockade.monitor.queue import Queue
from stockade.monitor.rate import Rate
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Call, Deadline, Plan, Service
from stockade.monitor.state.idempotency import IdempotencyKeys
from stockade.monitor.state.results import Results
from stockade.monitor.state.shared import replica_hint
from stockade.programs import in_place
from stockade_policy.decision import Decision, confirm, deny
from stockade_policy.policy import Policy
from stockade_policy.scalars import suggest
from stockade_sandbox import runtime
from stockade_sandbox.diagnose import SandboxError, Upgraded

MAX_LABEL_CHARS = 200  # of the words that label a change in the history
MAX_REREADS = 3

_log = logging.getLogger(__name__)
_NO_LOCK = nullcontext()


class _Admitted(Struct, frozen=True):
    """A call that the policy allows. The person or the worker may still refuse it."""

    service: Service
    tool: Tool
    arguments: Arguments
    plan: Plan
    writes_to_a_path: bool  # whether the call changes a path that is among its arguments


class Gate(Catalogue):
    def __init__(
        self, policy: Policy, launcher: Launcher, services: Sequence[Service], shown: Sequence[str] = ()
    ) -> None:
        super().__init__(policy, services, shown)
        self.results = Results(replica_hint(policy, "Results"))
        self.running_calls = 0
        self.successor: Gate | None = None  # the gate that replaced this one when the policy changed
        self.stop_reason = ""  # if set, every call is refused for this reason
        self._launcher = launcher
        self._limits = policy.document.limits
        self._deadlines = {
            "quick": Deadline(self._limits.timeouts.quick, "limits.timeouts.quick"),
            "long": Deadline(self._limits.timeouts.long, "limits.timeouts.long"),
        }
        self._rate = Rate(self._limits.calls_per_minute)
        self._audit = AuditLog(policy)
        self._asker = Asker(policy, self._audit)
        self._keys = IdempotencyKeys(policy)
        self._notes = Notes(policy)
        self._queues = {service.name: Queue(service.long_calls) for service in services}
        self._retired = False

    async def call(self, name: str, raw: dict[str, Any], caller: Caller, *, inner: bool = False) -> Reply:
        """Run one call, and log it however it ends. An `inner` call gets code mode's limit on the size of a value."""
        name, raw = self.unwrap(name, raw)
        record = Record(name, caller.request_id, caller.trace_id, raw, caller.parent_span, inner)
        client = caller.name
        record.client = encodable(client[:100])
        record.connection = caller.connection
        size = Size(self._limits.code.value_chars) if inner else size_for(self.policy, client)
        outer_room = MAX_REPLY_CHARS.set(size.chars)
        self.running_calls += 1
        try:
            reply = await self._attempt(record, caller, size)
        except BaseException:
            self._audit_and_reply(record, Reply())
            raise
        finally:
            self.running_calls -= 1
            MAX_REPLY_CHARS.reset(outer_room)
        return self._audit_and_reply(record, reply)

    async def _attempt(self, record: Record, caller: Caller, size: Size) -> Reply:
        """Admit and run the call. Every error except `UnknownTool` and a cancellation becomes a reply."""
        try:
            admitted = self._admit(record)
            if admitted.tool.mutates:
                # After an upgrade no new worker can start, so a change could stop half way with those already running.
                runtime.require_same_installation()
            if admitted.tool.mutates and caller.idempotency_key is not None:
                work = partial(self._confirm_and_run, record, caller, admitted, size)
                reply = await self._keys.once(caller.idempotency_key, record, work)
            else:
                reply = await self._confirm_and_run(record, caller, admitted, size)
            record.note_reply(reply)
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
        return self._bound(reply, record, size)

    def _admit(self, record: Record) -> _Admitted:
        """Validate the arguments, check the rate and ask the policy. Raise unless the call may go on."""
        rate = self._rate.take()  # taken first, so that an invalid call counts against the rate too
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
        if self.stop_reason:
            runtime.require_same_installation()
            raise Denied(deny("ceiling", "the policy no longer loads under this machine's ceiling", self.stop_reason))
        by_name = require(self.decisions_by_name[record.tool])
        plan = service.plan(tool, arguments)
        paths = roles.paths(tool, arguments)
        by_paths = checks.decide_by_paths(self.policy.files, paths)
        decision = plan.decision or by_paths
        if not decision:
            raise Denied(deny("default", f"no rule allows {tool.name}"))
        require(decision)
        if by_paths:
            require(by_paths)
        record.decision = by_name if by_name.effect == "confirm" else decision
        record.lap("decide")
        writes_to_a_path = tool.mutates and any(access == "write" for _, access in paths)
        return _Admitted(service, tool, arguments, plan, writes_to_a_path)

    async def _confirm_and_run(self, record: Record, caller: Caller, admitted: _Admitted, size: Size) -> Reply:
        """Ask the person if the policy says so, and run the call. If a worker then has a question, ask and rerun."""
        assert record.decision
        tool = admitted.tool
        ask = partial(self._asker.ask, record, caller)
        confirming_rule = record.decision.rule if record.decision.effect == "confirm" else ""
        if confirming_rule and not tool.previews:  # a tool that previews words the question itself
            await ask(confirm(confirming_rule, describe(tool.name, record.arguments)), from_monitor=True)
        if tool.mutates:
            label = without_passwords(" ".join(roles.words(tool, admitted.arguments))[:MAX_LABEL_CHARS])
            approval = Approval(wanted=confirming_rule, change=os.urandom(4).hex(), tool=tool.name, label=label)
        else:
            approval = Approval(wanted=confirming_rule)

        async def run_once(approval: Approval) -> Reply:
            call = Call(Consent(approval, ask), caller, partial(self._log_ending, record))
            reply = await self._lock_and_run(record, admitted, call)
            if reply.question:  # nothing was done, so the idempotency key must not be held while the person decides
                await self._keys.release(record)
            return reply

        reply = await Consent(approval, ask).run(run_once)
        if record.key:  # bounded now, since the reply is about to be stored under its idempotency key
            return self._bound(reply, record, size)
        if tool.mutates or admitted.service.keeps_results:  # such a call cannot be repeated
            return reply
        if size.weight is None:  # the tool itself has counted the characters
            return reply
        return await self._reread_until_it_fits(reply, size, partial(run_once, approval))

    async def _lock_and_run(self, record: Record, admitted: _Admitted, call: Call) -> Reply:
        """Wait for the call's turns, log that a change is starting, and run the call."""
        plan = admitted.plan
        queue = self._queues[admitted.service.name] if admitted.tool.tier == "long" else _NO_LOCK
        if admitted.writes_to_a_path or admitted.service.uses_grants(admitted.tool):
            # The call must see what running jobs have written.
            await self._launcher.unlanded.land(self.policy.files.roots)
        async with queue, self._hold(plan.program_turn):
            if plan.program_turn or admitted.writes_to_a_path:
                # Quarantine what a program that wrote in place left behind when Stockade was killed.
                await in_place.recover(self._launcher)
            async with self._change_turn(admitted):
                if self._retired:
                    raise Denied(deny("policy", "the policy changed while this call waited", "Call again."))
                if admitted.tool.mutates:
                    # No change starts unless its log line and its idempotency key have been written.
                    self._audit.write("start", record, outcome="started")
                    await self._keys.begin(record)
                else:
                    self._audit.ensure_open()
                record.lap("wait")
                if plan.unrecorded:
                    return await self._run_unrecorded(record, admitted, call)
                return await self._run_under_deadline(record, admitted, call)

    def _hold(self, turn: Turn | None) -> AbstractAsyncContextManager[None]:
        return self._launcher.locks.hold(turn) if turn and turn.folders else _NO_LOCK

    def _change_turn(self, admitted: _Admitted) -> AbstractAsyncContextManager[None]:
        """Return the turn that the plan names. By default, a call that writes gets the write grants to itself."""
        if admitted.writes_to_a_path and not admitted.plan.change_turn:
            return turn_for_changes(self._launcher)
        return self._hold(admitted.plan.change_turn)

    async def _run_unrecorded(self, record: Record, admitted: _Admitted, call: Call) -> Reply:
        """Run a call whose changes the history cannot record. Leave a note there, unless the call did nothing."""
        self._notes.add(call.approval, admitted.plan.unrecorded)
        try:
            reply = await self._run_under_deadline(record, admitted, call)
        except (Denied, SandboxError):
            self._notes.withdraw(call.approval)
            raise
        if reply.denial or reply.question:
            self._notes.withdraw(call.approval)
        return reply

    async def _run_under_deadline(self, record: Record, admitted: _Admitted, call: Call) -> Reply:
        deadline = admitted.plan.deadline or self._deadlines[admitted.tool.tier]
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

    async def _reread_until_it_fits(self, reply: Reply, size: Size, read: Callable[[], Awaitable[Reply]]) -> Reply:
        """Repeat a read with less room while its text is too large for the client.

        That happens with many escapes or wide characters. If the gate cut the text instead, the tool's notice of where
        to continue would be wrong.
        """
        for _ in range(MAX_REREADS):
            chars = chars_that_fit(reply, size)
            if chars == len(reply.text):
                break
            MAX_REPLY_CHARS.set(max(100, chars * 9 // 10))
            reply = await read()
        return reply

    def _bound(self, reply: Reply, record: Record, size: Size) -> Reply:
        keep = record.tool in self.tools and self.tools[record.tool].service.keeps_results
        return bound(reply, size, self.results, keep=keep)

    def _audit_and_reply(self, record: Record, reply: Reply) -> Reply:
        """Log the call and return its reply. If logging fails, refuse instead, unless a change has already run."""
        telemetry.report(record, self._audit.user, known=record.tool in self.tools)
        try:
            self._audit.write("call", record, outcome=record.outcome)
        except Denied as denied:
            _log.error("%s", denied)
            if "run" in record.stages and self.tools[record.tool].tool.mutates:  # too late to refuse
                return replace(reply, notice=f"{reply.notice} The call ran, but {denied.decision.reason}.".lstrip())
            if denied.decision.rule == "audit.syslog" and record.outcome != "refused":
                # Only syslog failed, so the file has a line that says the reply was given. Log the refusal too.
                return self._audit_and_reply(record, _refuse(record, denied.decision))
            return refused(denied.decision)
        return reply

    def _log_ending(self, record: Record, reply: Reply) -> None:
        """Write a second log line for work that went on after its call's reply, such as a job."""
        ending = copy.copy(record)
        ending.stages = {}
        ending.note_reply(reply)
        ending.lap("job")
        try:
            self.in_force()._audit.write("call", ending, outcome=ending.outcome)
        except Denied as denied:
            _log.error("%s", denied)

    # The dry run.

    async def explain(self, name: str, raw: dict[str, Any]) -> tuple[Decision, str]:
        """Return the verdict that `call` would reach, and what only a real call can tell. Change and log nothing."""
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

    # The gate's life cycle.

    async def recover(self) -> None:
        """Deal with the changes that a crash interrupted. This runs before the first call."""
        await recover_at_start(self._launcher)

    async def remove_abandoned(self) -> None:
        """Remove expired histories, and the layers of killed servers. This runs beside the first calls."""
        with suppress(OSError):  # another server is removing them too
            await self._launcher.history.remove_abandoned()

    def hand_over(self, successor: "Gate") -> None:
        """Let each service pass what outlasts a call, such as its jobs, to its counterpart under the new policy."""
        self.successor = successor
        by_name = {service.name: service for service in successor.services}
        for service in self.services:
            service.hand_over(by_name.get(service.name))

    def in_force(self) -> "Gate":
        """Return the gate of the newest policy."""
        return self.successor.in_force() if self.successor else self

    def stop(self, why: str) -> None:
        """Refuse every call from now on. Jobs end too, since the rules that they started under may be gone."""
        self.stop_reason = why
        self._retired = True
        for service in self.services:
            service.hand_over(None)

    async def retire(self) -> None:
        """Refuse the calls that still wait for a turn, let the running ones finish, and close."""
        self._retired = True
        while self.running_calls:
            await asyncio.sleep(0.05)
        await self.close()

    async def suspend(self) -> None:
        """Stop the sandboxes and close the files, unless a call is running. The next call opens them again."""
        for service in self.services:
            if not self.running_calls:
                await service.close()
        if not self.running_calls:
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
    """Note the refusal in the record. If a worker had the person asked, the record keeps the monitor's own rule."""
    own_rule = record.decision.rule if record.decision and record.worker_question else decision.rule
    record.decision = replace(decision, rule=own_rule)
    record.outcome = "refused"
    return refused(decision)
