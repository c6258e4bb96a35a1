"""Putting a question to the person: through the client, or else by leaving it for `stockade approve`."""

import shlex
from typing import NoReturn

from msgspec.structs import replace

from stockade.calls.caller import Caller
from stockade.calls.questions import MAX_QUESTION, MAX_THROUGH_CLIENT, as_shown
from stockade.calls.tool import Denied
from stockade.monitor.asking.waiting import Questions
from stockade.monitor.audit.log import AuditLog, Record
from stockade_policy.decision import Decision, deny
from stockade_policy.policy import Policy

MAX_QUOTED_CHARS = 2000  # characters of a question that a refusal repeats to the model


class Asker:
    def __init__(self, policy: Policy, audit: AuditLog) -> None:
        self._audit = audit
        self._questions = Questions(policy)
        if policy.user:
            self._how_to_approve = "The server's operator can run `stockade approve`"
        else:
            option = f" --policy {shlex.quote(policy.source)}" if policy.source else ""
            self._how_to_approve = f"The user can run `stockade approve{option}` in a terminal"

    async def ask(
        self, record: Record, caller: Caller, question: Decision, *, can_wait: bool = True, from_monitor: bool = False
    ) -> None:
        """Return if the person agrees, and raise `Denied` otherwise.

        A question that `can_wait` is left for `stockade approve` if the client gives no answer. Unless the question is
        `from_monitor`, its rule comes from a sandbox, and is logged apart from the monitor's own. One that cannot
        wait is about a part of the call, such as sampling, so the call's line does not give it as the decision.
        """
        if can_wait and not from_monitor:
            record.note_question_of_worker(question)
        question = _in_shown_form(question)
        if can_wait and await self._questions.take_approval(record.tool, record.arguments, question):
            record.approved.append(question)
            return
        if why_not := await self._ask_client(record, caller, question):
            if can_wait:
                await self._leave_for_approval(record, question, why_not)
            raise Denied(deny(question.rule, why_not))

    async def _ask_client(self, record: Record, caller: Caller, question: Decision) -> str:
        """Return an empty string for a yes, or the reason why no answer came. Raise `Denied` for a no."""
        if not caller.can_ask:
            return "a person must confirm this, and the client cannot ask"
        if len(question.reason) > MAX_THROUGH_CLIENT:
            return "a person must confirm this, and it is too long for the client to show"
        if caller.stateless:  # this request ends here, and the answer may never come
            self._audit.write("call", record, outcome="asked")
        agreed = await caller.ask(question.reason)
        record.lap("confirm")
        if agreed is None:
            return "the person did not confirm this, and may not have been asked"
        if not agreed:
            raise Denied(deny(question.rule, "the person did not confirm this", "Ask them what they want."))
        return ""

    async def _leave_for_approval(self, record: Record, question: Decision, why: str) -> NoReturn:
        # This attempt has used up its earlier answers, so the person gets all of the call's questions together.
        for each in (*record.approved, question):
            await self._questions.leave(record.tool, record.arguments, each)
        quote = question.reason[:MAX_QUOTED_CHARS]
        if len(question.reason) > MAX_QUOTED_CHARS:
            quote += "... (the person is shown all of it)"
        instead = f"{self._how_to_approve}. Then make the same call again within ten minutes. The question: {quote}"
        raise Denied(deny(question.rule, f"{why}, so the call waits for `stockade approve`", instead))


def _in_shown_form(question: Decision) -> Decision:
    """Return the question as the person will see it. Refuse one that is too long, since a yes must cover all of it."""
    if len(question.reason) <= MAX_QUESTION:
        return replace(question, reason=as_shown(question.reason))
    reason = f"a person must confirm this, and showing all of it would take over {MAX_QUESTION:,} characters"
    raise Denied(deny(question.rule, reason, "Split it into smaller calls, or ask the user to do it."))
