"""The client of one request: its trace, its progress reports, and questions to it."""

import asyncio
import itertools
import os
import re
from typing import Any, TypeVar

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from stockade.monitor.confirm import PATIENCE_SECONDS, Deferred
from stockade.protocol.conversation import Conversation

PROGRESS_SECONDS = 1.0
Answer = TypeVar("Answer", types.ElicitResult, types.CreateMessageResult)

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16}-[0-9a-f]{2})")


class InputRequired(Exception):
    """The stateless protocol cannot ask in mid-call: the call ends, and comes again with the answer."""

    def __init__(self, key: str, request: types.InputRequest, state: str | None = None) -> None:
        result = types.InputRequiredResult(input_requests={key: request}, request_state=state)
        self.result = result.model_dump(mode="json", by_alias=True, exclude_none=True)


def elicitation(question: str) -> types.ElicitRequest:
    form = {"type": "object", "properties": {}}  # accepting is the answer
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=question, requested_schema=form))


class Client:
    def __init__(
        self, context: ServerRequestContext[Any], answers: types.InputResponses | None = None, state: str | None = None
    ) -> None:
        self.state = state
        self.conversation: Conversation | None = None
        self._context, self.answers = context, answers or {}
        self._meta: dict[str, Any] = dict(context.meta or {})
        self.request_id = context.request_id
        headers = context.request.headers if context.request else {}
        parent = _TRACEPARENT.match(str(self._meta.get("traceparent") or headers.get("traceparent", "")))
        self.trace_id, self.parent_span = parent.groups() if parent else (os.urandom(16).hex(), "")
        self.idempotency_key = self._meta.get("stockade/idempotency-key")

    @property
    def stateless(self) -> bool:
        return self._context.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def roots(self) -> list[str]:
        session = self._context.session
        if not session.client_capabilities or session.client_capabilities.roots is None:
            return []
        answer = self.answers.get("roots")
        if not self.stateless:
            answer = await session.send_request(types.ListRootsRequest(), types.ListRootsResult, 10)
        if not isinstance(answer, types.ListRootsResult):
            raise InputRequired("roots", types.ListRootsRequest())
        return [str(root.uri) for root in answer.roots]

    @property
    def resumed(self) -> tuple[str, bool] | None:
        answer = self.answers.get("confirm")
        if self.state and isinstance(answer, types.ElicitResult):
            return self.state, answer.action == "accept"
        return None

    async def ask(self, question: str) -> bool | None:
        session = self._context.session
        able = session.client_capabilities and session.client_capabilities.elicitation
        if not able or (able.url is not None and able.form is None):
            return None
        if self.stateless and not self.conversation:
            raise Deferred(question)
        answer = await self._request(elicitation(question), types.ElicitResult)
        return bool(answer and answer.action == "accept")

    async def sample(self, params: dict[str, Any]) -> str | None:
        able = self._context.session.client_capabilities
        if not able or able.sampling is None:
            return None
        request = types.CreateMessageRequest(params=types.CreateMessageRequestParams.model_validate(params))
        answer = await self._request(request, types.CreateMessageResult)
        return answer.content.text if answer and isinstance(answer.content, types.TextContent) else None

    async def _request(
        self, request: types.ElicitRequest | types.CreateMessageRequest, kind: type[Answer]
    ) -> Answer | None:
        if self.conversation:
            return answer if isinstance(answer := await self.conversation.put(request), kind) else None
        related = ServerMessageMetadata(related_request_id=self.request_id)
        try:
            return await self._context.session.send_request(request, kind, PATIENCE_SECONDS, related)
        except (MCPError, ValueError, TimeoutError):
            return None

    def start_progress(self) -> asyncio.Task[None] | None:
        """Report each second that the call still runs, if the client asked for that."""
        return asyncio.create_task(self._report()) if "progress_token" in self._meta else None

    async def _report(self) -> None:
        for beat in itertools.count(1):
            await asyncio.sleep(PROGRESS_SECONDS)
            await self._context.session.report_progress(beat, None, f"Running for {beat} s")
