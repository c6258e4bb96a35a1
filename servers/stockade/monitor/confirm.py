"""Asking the person. An answer holds for one question about one call, once."""

import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from stockade.calls.text import one_line, printable

PATIENCE_SECONDS = 600.0
MAX_WAITING = 1000
MAX_SHOWN = 2000  # of one argument


def describe(tool: str, arguments: dict[str, Any]) -> str:
    lines = [f"Allow this call of {tool}?"]
    for name, value in arguments.items():
        text = msgspec.json.encode(value).decode()
        more = f"... and {len(text) - MAX_SHOWN} more characters, not shown" * (len(text) > MAX_SHOWN)
        lines.append(one_line(f"{name}: {text[:MAX_SHOWN]}{more}"))
    return "\n".join(lines)


class Deferred(Exception):
    """The stateless protocol cannot ask in mid-call: the call ends, and comes again with `state` and the answer."""

    def __init__(self, question: str, state: str = "") -> None:
        self.question, self.state = question, state


class Waiting:
    """Deferred questions. The state that a client holds is only a random key to this table."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[bytes, float, list[str]]] = {}

    def put(self, call: object, questions: list[str]) -> str:
        if len(self._entries) >= MAX_WAITING:
            del self._entries[next(iter(self._entries))]
        state = secrets.token_urlsafe(24)
        self._entries[state] = digest(call), time.monotonic() + PATIENCE_SECONDS, questions
        return state

    def take(self, call: object, state: str) -> list[str]:
        """What was asked about this very call. Nothing, if the state is forged, used or old."""
        known, deadline, questions = self._entries.pop(state, (b"", 0.0, []))
        return questions if known == digest(call) and time.monotonic() < deadline else []


def digest(call: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(call, order="sorted")).digest()


class Consent:
    """What the person has answered during one call."""

    def __init__(self, waiting: Waiting, call: object, resumed: tuple[str, bool] | None) -> None:
        self._waiting, self._call = waiting, call
        self.answers: dict[str, bool] = {}
        if resumed and (asked := waiting.take(call, resumed[0])):
            self.answers = dict.fromkeys(asked[:-1], True) | {asked[-1]: resumed[1]}

    @property
    def agreed(self) -> tuple[str, ...]:
        return tuple(question for question, yes in self.answers.items() if yes)

    async def obtain(self, question: str, ask: Callable[[str], Awaitable[bool | None]]) -> bool | None:
        """None if the client cannot ask."""
        if question not in self.answers:
            try:
                answer = await ask(printable(question))
            except Deferred as deferred:
                deferred.state = self._waiting.put(self._call, [*self.agreed, question])
                raise
            if answer is None:
                return None
            self.answers[question] = answer
        return self.answers[question]
