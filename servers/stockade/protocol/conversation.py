"""Questions to a stateless client. Its request ends with the question, and the call waits here for the next one."""

import asyncio
import secrets
from collections.abc import Coroutine
from typing import Any, NamedTuple

import mcp_types as types

from stockade.calls.schema import Json
from stockade.monitor.confirm import PATIENCE_SECONDS, digest

MAX_PAUSED = 64
MIDWAY = "question"  # the key of a question from a call that may have changed things already
PREFIX = "paused-"  # of such a call's state


class Question(NamedTuple):
    key: str  # under which the answer comes
    request: types.InputRequest
    answer: asyncio.Future[object]


class Conversation:
    """One call, for as long as it may ask."""

    task: asyncio.Task[Json]

    def __init__(self, call: object, idempotency_key: object) -> None:
        self.call = call
        self.idempotency_key = idempotency_key
        self.question = asyncio.Future[Question]()
        self._one_at_a_time = asyncio.Lock()

    async def put(self, key: str, request: types.InputRequest) -> object:
        """The answer, or None if none comes."""
        async with self._one_at_a_time:
            answer = asyncio.Future[object]()
            if self.question.done():  # an earlier one was given up before it was sent
                self.question = asyncio.Future()
            self.question.set_result(Question(key, request, answer))
            await asyncio.wait([answer], timeout=PATIENCE_SECONDS)
            return answer.result() if answer.done() else None


class Conversations:
    """The state that a client holds is only a random key to this table. It is good for one call, once."""

    def __init__(self) -> None:
        self._paused: dict[str, tuple[Conversation, Question]] = {}

    async def begin(self, conversation: Conversation, work: Coroutine[Any, Any, Json]) -> Json:
        for state, (other, _) in list(self._paused.items()):
            # The client has started over. The earlier call holds the key that this one would wait for.
            if other.task.done() or (other.idempotency_key and other.idempotency_key == conversation.idempotency_key):
                self._drop(state)
        conversation.task = asyncio.create_task(work)
        return await self._follow(conversation)

    async def resume(self, call: object, state: str, answers: types.InputResponses) -> Json | None:
        """None if no question about this very call waits under that state."""
        if state not in self._paused:
            return None
        conversation, question = self._paused[state]
        if digest(conversation.call) != digest(call):
            return None
        del self._paused[state]
        question.answer.set_result(answers.get(question.key))
        return await self._follow(conversation)

    async def _follow(self, conversation: Conversation) -> Json:
        """The call's result, or else its next question."""
        endings: list[asyncio.Future[Any]] = [conversation.task, conversation.question]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            conversation.task.cancel()
            raise
        if conversation.task.done():
            return conversation.task.result()
        if len(self._paused) >= MAX_PAUSED:
            self._drop(next(iter(self._paused)))
        question = conversation.question.result()
        conversation.question = asyncio.Future()
        state = secrets.token_urlsafe(24)
        if question.key == MIDWAY:
            state = PREFIX + state
        self._paused[state] = conversation, question
        result = types.InputRequiredResult(input_requests={question.key: question.request}, request_state=state)
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)

    def drop_unstarted(self) -> None:
        """Before a shutdown. These have changed nothing, and their answers can start them anew elsewhere."""
        for state in list(self._paused):
            if not state.startswith(PREFIX):
                self._drop(state)

    def _drop(self, state: str) -> None:
        conversation, _ = self._paused.pop(state)
        conversation.task.cancel()

    async def close(self) -> None:
        tasks = [conversation.task for conversation, _ in self._paused.values()]
        for state in list(self._paused):
            self._drop(state)
        await asyncio.gather(*tasks, return_exceptions=True)
