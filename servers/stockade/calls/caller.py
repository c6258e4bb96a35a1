"""The client of the call that is running, as far as the gate and the servers need it."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

Progress = Callable[[float, float | None, str | None], Awaitable[None]]  # how far, of what total, and a message


class Caller(Protocol):
    @property
    def name(self) -> str:
        """The name that the client gives itself. It is not authenticated."""

    @property
    def connection(self) -> str:
        """An id that all calls of one session or connection share. It cannot be used to take over the session."""

    @property
    def request_id(self) -> str | int | None: ...

    @property
    def trace_id(self) -> str: ...

    @property
    def parent_span(self) -> str: ...

    @property
    def idempotency_key(self) -> object: ...

    @property
    def can_ask(self) -> bool: ...

    @property
    def stateless(self) -> bool:
        """Whether a question ends the client's request, which then comes again with the answer."""

    @property
    def progress(self) -> Progress | None:
        """The callback for a third party's progress reports on this call, if the client wants them."""

    async def ask(self, question: str) -> bool | None:
        """Ask the person and wait.

        Return True only for an explicit yes, and None if the client may have answered by itself.
        """

    async def sample(self, params: dict[str, Any]) -> str | None:
        """Ask the client's model for text. Return None if the client gives none."""


class ScriptCaller:
    """The caller of a script's own calls: the same client, without the outer call's idempotency key."""

    idempotency_key = None
    progress = None

    def __init__(self, outer: Caller) -> None:
        self._outer = outer
        self.name = outer.name
        self.connection = outer.connection
        self.request_id = outer.request_id
        self.trace_id = outer.trace_id
        self.parent_span = outer.parent_span
        self.can_ask = outer.can_ask
        self.stateless = outer.stateless

    async def ask(self, question: str) -> bool | None:
        return await self._outer.ask(question)

    async def sample(self, params: dict[str, Any]) -> str | None:
        return await self._outer.sample(params)
