"""Questions in the middle of a call, for a stateless client: the call waits here while its request ends and returns."""

import asyncio
import secrets
from collections.abc import Coroutine
from typing import Any

import mcp_types as types

from stockade.calls.tool import Reply
from stockade.monitor.confirm import PATIENCE_SECONDS, digest

PREFIX = "paused-"
MAX_PAUSED = 64


class Paused(Exception):
    def __init__(self, request: types.InputRequest, state: str) -> None:
        self.request, self.state = request, state


class Conversation:
    def __init__(self, call: object) -> None:
        self.digest, self._one_at_a_time = digest(call), asyncio.Lock()
        self.question, self.answer = asyncio.Future[types.InputRequest](), asyncio.Future[object]()
        self.task: asyncio.Task[Reply]

    async def put(self, request: types.InputRequest) -> object:
        async with self._one_at_a_time:
            self.answer = asyncio.Future()
            if self.question.done():  # an earlier one was given up before it was sent
                self.question = asyncio.Future()
            self.question.set_result(request)
            done, _ = await asyncio.wait([self.answer], timeout=PATIENCE_SECONDS)
            return self.answer.result() if done else None


class Conversations:
    def __init__(self) -> None:
        self._paused: dict[str, tuple[Conversation, asyncio.Future[object]]] = {}

    async def begin(self, conversation: Conversation, work: Coroutine[Any, Any, Reply]) -> Reply:
        conversation.task = asyncio.create_task(work)
        return await self._follow(conversation)

    async def resume(self, call: object, state: str, answer: object) -> Reply:
        conversation, waiting = self._paused.get(state, (None, None))
        if not conversation or waiting is None or conversation.digest != digest(call):
            return Reply("No call waits for this answer. Check what had been done before you call again.", failed=True)
        del self._paused[state]
        waiting.set_result(answer)
        return await self._follow(conversation)

    async def _follow(self, conversation: Conversation) -> Reply:
        endings: list[asyncio.Future[Any]] = [conversation.task, conversation.question]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            conversation.task.cancel()
            raise
        if conversation.task.done():
            return conversation.task.result()
        if len(self._paused) >= MAX_PAUSED:
            self._paused.pop(next(iter(self._paused)))[0].task.cancel()
        request, conversation.question = conversation.question.result(), asyncio.Future()
        self._paused[state := PREFIX + secrets.token_urlsafe(24)] = conversation, conversation.answer
        raise Paused(request, state)

    async def close(self) -> None:
        tasks = [conversation.task for conversation, _ in self._paused.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
