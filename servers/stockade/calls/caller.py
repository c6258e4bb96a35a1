"""The client of the call that is running, as far as the call path and the servers need it."""

from contextvars import ContextVar
from typing import Any, Protocol


class Caller(Protocol):
    @property
    def request_id(self) -> str | int | None: ...

    @property
    def trace_id(self) -> str: ...

    @property
    def parent_span(self) -> str: ...

    @property
    def idempotency_key(self) -> object: ...

    @property
    def resumed(self) -> tuple[str, bool] | None:
        """The state of a deferred question, and the person's answer to it."""

    async def ask(self, question: str) -> bool | None:
        """The person's answer, or None if the client cannot ask. May raise `Deferred`, unless the tool `asks`."""

    async def sample(self, params: dict[str, Any]) -> str | None:
        """The model's text, or None if the client gives none."""


class Inner:
    """The caller of a script's own calls: the same client, without the outer call's key or answer."""

    idempotency_key = resumed = None

    def __init__(self, outer: Caller) -> None:
        self.request_id, self.trace_id, self.parent_span = outer.request_id, outer.trace_id, outer.parent_span
        self._outer = outer

    async def ask(self, question: str) -> bool | None:
        return await self._outer.ask(question)

    async def sample(self, params: dict[str, Any]) -> str | None:
        return await self._outer.sample(params)


CALLER = ContextVar[Caller]("caller")
