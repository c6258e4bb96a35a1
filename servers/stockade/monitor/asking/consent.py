"""The one way to get the person's yes. The gate makes a `Consent` for each call, and hands it down."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from stockade.calls.tool import Approval, Denied, Reply
from stockade.history.steps import FULL_RULE, part_of
from stockade_policy.decision import Decision, deny


class Ask(Protocol):
    async def __call__(self, question: Decision, *, can_wait: bool = True) -> None:
        """Raises `Denied` unless the person agrees. Only a question that `can_wait` goes to `stockade approve`."""


async def nobody_to_ask(question: Decision, *, can_wait: bool = True) -> None:
    reason = "a person must confirm this, and a program that runs in the background cannot ask"
    instead = "Run it without `background`."
    if question.rule == FULL_RULE:
        instead = "The user can make room with `stockade forget`, or raise history.max_bytes."
    raise Denied(deny(question.rule, reason, f"{instead} The question: {question.reason}"))


class Consent(NamedTuple):
    approval: Approval = Approval()  # what the person has agreed to so far
    ask: Ask = nobody_to_ask

    async def run(self, work: Callable[[Approval], Awaitable[Reply]], *, rounds: int = 1) -> Reply:
        """Run `work`. While it replies with a question, ask the person and run it again with their yes.

        Work that replies with a question has done nothing. A further question means that what the person agreed to has
        changed. They are asked at most `rounds` times about the work itself, and as often about a full history.
        """
        approval = self.approval
        topics: list[str] = []
        reply = await work(approval)
        while question := reply.question:
            topic = "full history" if question.rule == FULL_RULE else "the work"
            if topics.count(topic) == rounds:
                reason = "things changed after the person agreed, so nothing was done"
                raise Denied(deny(question.rule, reason, "Look at the new state before you call again."))
            await self.ask(question)
            topics.append(topic)
            approval = replace(approval, questions=(*approval.questions, question.reason))
            reply = await work(approval)
        return reply

    def for_a_part(self) -> "Consent":
        """Return the consent for one of several changes that a call makes."""
        return Consent(part_of(self.approval), self.ask)

    def unattended(self) -> "Consent":
        """Return a consent that cannot ask, for work that goes on after the call's reply."""
        return Consent(self.approval)
