"""The client of one request: its trace, its progress reports, and questions to it."""

import asyncio
import hashlib
import itertools
import math
import os
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, TypeVar

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from stockade.calls.caller import Progress
from stockade.monitor.asking.wording import ANSWER_SECONDS
from stockade.protocol.asked import is_yes
from stockade.protocol.conversation import CONFIRMATION_KEY, Conversation

PROGRESS_SECONDS = 1.0
SMALL_PROGRESS_STEP = 1e-6  # a progress report must be above the last, and a third party's first one may be 0.01
ROOTS_SECONDS = 10.0
Answer = TypeVar("Answer", types.ElicitResult, types.CreateMessageResult, types.ListRootsResult)

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16}-[0-9a-f]{2})")


# These clients decline without asking the person when they run unattended. Other clients cancel.
_DECLINE_UNASKED = ("codex-mcp-client",)
# The field is required, because some clients accept a form by themselves if it requires nothing.
_FORM = {
    "type": "object",
    "properties": {"allow": {"type": "boolean", "title": "Allow", "description": "Choose yes to allow this once."}},
    "required": ["allow"],
}


@lru_cache(maxsize=1024)
def _connection_id(name: str | None) -> str:
    """Return a keyed hash of a session's id, so that reading the log is of no use in taking the session over."""
    return hashlib.blake2b(str(name).encode(), digest_size=8, key=_process_key()).hexdigest()


@cache
def _process_key() -> bytes:
    return os.urandom(16)


class Client:
    def __init__(
        self, context: ServerRequestContext[Any], answers: types.InputResponses | None = None, state: str | None = None
    ) -> None:
        self.state = state
        self.answers = answers or {}
        self.conversation: Conversation | None = None
        self.question_key = CONFIRMATION_KEY
        self.request_id = context.request_id
        self._context = context
        self.stateless = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        self._meta: Mapping[str, Any] = context.meta or {}
        headers = context.request.headers if context.request else {}
        traceparent = self._meta.get("traceparent") or headers.get("traceparent")
        parent = _TRACEPARENT.match(str(traceparent)) if traceparent else None
        self.trace_id, self.parent_span = parent.groups() if parent else (os.urandom(16).hex(), "")
        self.idempotency_key = self._meta.get("stockade/idempotency-key")
        self._heartbeat: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._reported = -math.inf

    @property
    def name(self) -> str:
        hello = self._context.session.client_params
        return hello.client_info.name if hello else ""

    @property
    def connection(self) -> str:
        request = self._context.request
        return _connection_id(request and (request.headers.get("mcp-session-id") or str(request.client)))

    @property
    def _capabilities(self) -> types.ClientCapabilities:
        return self._context.session.client_capabilities or types.ClientCapabilities()

    @property
    def can_ask(self) -> bool:
        elicitation = self._capabilities.elicitation
        if not elicitation or (elicitation.url is not None and elicitation.form is None):
            return False
        return not self.stateless or self.conversation is not None

    async def roots(self) -> list[str]:
        if self._capabilities.roots is None:
            return []
        answer = self.answers.get("roots")
        if not isinstance(answer, types.ListRootsResult):
            answer = await self._request("roots", types.ListRootsRequest(), types.ListRootsResult, ROOTS_SECONDS)
        return [str(root.uri) for root in answer.roots] if answer else []

    async def ask(self, question: str) -> bool | None:
        if not self.can_ask:
            return False
        request = types.ElicitRequest(params=types.ElicitRequestFormParams(message=question, requested_schema=_FORM))
        answer = await self._request(self.question_key, request, types.ElicitResult)
        if answer is None:
            return False
        if answer.action == "cancel" or (answer.action == "decline" and self.name in _DECLINE_UNASKED):
            return None
        return is_yes(answer)

    async def sample(self, params: dict[str, Any]) -> str | None:
        if self._capabilities.sampling is None:
            return None
        request = types.CreateMessageRequest(params=types.CreateMessageRequestParams.model_validate(params))
        answer = await self._request(self.question_key, request, types.CreateMessageResult)
        return answer.content.text if answer and isinstance(answer.content, types.TextContent) else None

    async def _request(
        self, key: str, request: types.InputRequest, kind: type[Answer], seconds: float = ANSWER_SECONDS
    ) -> Answer | None:
        """Send a request to the client and return its answer, or None. Every request to a client goes through here."""
        if self.conversation:
            answer = await self.conversation.put(key, request)
            return answer if isinstance(answer, kind) else None
        related = ServerMessageMetadata(related_request_id=self.request_id)
        try:
            return await self._context.session.send_request(request, kind, seconds, related)
        except (MCPError, ValueError, TimeoutError):
            return None

    def start_progress(self, *, third_party: bool) -> None:
        """Report each second that the call still runs, if the client asked for that, until a third party reports."""
        if "progress_token" in self._meta:
            step = SMALL_PROGRESS_STEP if third_party else 1
            # Most calls end within the first second, and need no task.
            self._heartbeat = asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._start_reporting, step)

    def stop_progress(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()

    def _start_reporting(self, step: float) -> None:
        self._heartbeat = asyncio.create_task(self._report_each_second(step))

    async def _report_each_second(self, step: float) -> None:
        for beat in itertools.count(1):
            self._reported = beat * step
            await self._context.session.report_progress(self._reported, None, f"Running for {beat} s")
            await asyncio.sleep(PROGRESS_SECONDS)

    @property
    def progress(self) -> Progress | None:
        return self._pass_progress if "progress_token" in self._meta else None

    async def _pass_progress(self, progress: float, total: float | None, message: str | None) -> None:
        self.stop_progress()
        if self.conversation and self.conversation.has_paused:  # the request that gave the token has been answered
            return
        self._reported = progress if progress > self._reported else self._reported + SMALL_PROGRESS_STEP
        await self._context.session.report_progress(self._reported, total, message)
