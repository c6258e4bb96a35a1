"""The client of one request: its trace, its progress reports, and questions to it."""

import asyncio
import itertools
import os
import re
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

PROGRESS_SECONDS = 1.0

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class InputRequired(Exception):
    """The stateless protocol cannot ask in mid-call: the call ends, and comes again with the answer."""

    def __init__(self, key: str, request: types.InputRequest) -> None:
        self.result = types.InputRequiredResult(input_requests={key: request})


class Client:
    def __init__(self, context: ServerRequestContext[Any], answers: types.InputResponses | None = None) -> None:
        self._context, self._answers = context, answers or {}
        self._meta: dict[str, Any] = dict(context.meta or {})
        self.request_id = context.request_id
        parent = _TRACEPARENT.match(str(self._meta.get("traceparent", "")))
        self.trace_id = parent[1] if parent else os.urandom(16).hex()

    @property
    def stateless(self) -> bool:
        return self._context.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def roots(self) -> list[str]:
        session = self._context.session
        if not session.client_capabilities or session.client_capabilities.roots is None:
            return []
        answer = self._answers.get("roots")
        if not self.stateless:
            answer = await session.send_request(types.ListRootsRequest(), types.ListRootsResult, 10)
        if not isinstance(answer, types.ListRootsResult):
            raise InputRequired("roots", types.ListRootsRequest())
        return [str(root.uri) for root in answer.roots]

    def start_progress(self) -> asyncio.Task[None] | None:
        """Report each second that the call still runs, if the client asked for that."""
        return asyncio.create_task(self._report()) if "progress_token" in self._meta else None

    async def _report(self) -> None:
        for beat in itertools.count(1):
            await asyncio.sleep(PROGRESS_SECONDS)
            await self._context.session.report_progress(beat, None, f"Running for {beat} s")
