"""Questions to a stateless client. Its request ends with the question, and the call waits here for the next one."""

import asyncio
import secrets
from collections.abc import Coroutine
from typing import Any, NamedTuple

import mcp_types as types

from stockade.calls.schema import Json
from stockade.monitor.asking.wording import ANSWER_SECONDS, digest
from stockade.protocol import asked
from stockade_policy.policy import Policy

MAX_PAUSED = 64
CONFIRMATION_KEY = "confirm"
MIDWAY_KEY = "question"  # the key of a question from a call that may have changed things already
MIDWAY_STATE_PREFIX = "paused-"  # starts the `requestState` of such a call

KnownAnswers = dict[str, object]  # answers that are known already, by the digest of their question
_YES = types.ElicitResult(action="accept", content={"allow": True})


class Question(NamedTuple):
    key: str  # the key under which the client sends the answer
    request: types.InputRequest
    answer: asyncio.Future[object]


class Conversation:
    """One call that may put questions to a stateless client, from its start to its result."""

    task: asyncio.Task[Json]

    def __init__(self, call: object, idempotency_key: object, policy: Policy, given: KnownAnswers) -> None:
        self.call = call
        self.policy = policy
        self.agreed: list[str] = []  # the questions so far to which the answer was yes
        self._given = given
        self.idempotency_key = idempotency_key
        self.question = asyncio.Future[Question]()
        self._one_at_a_time = asyncio.Lock()
        self.has_paused = False

    async def put(self, key: str, request: types.InputRequest) -> object:
        """Put a request to the client. Return its answer, or None if none comes."""
        name = asked.name_of(request)
        async with self._one_at_a_time:
            answer = self._given.pop(name) if name in self._given else await self._wait(key, request)
        if asked.is_yes(answer):
            self.agreed.append(name)
        return answer

    async def _wait(self, key: str, request: types.InputRequest) -> object:
        self.has_paused = True
        answer = asyncio.Future[object]()
        if self.question.done():  # an earlier question was given up before it was sent
            self.question = asyncio.Future()
        self.question.set_result(Question(key, request, answer))
        await asyncio.wait([answer], timeout=ANSWER_SECONDS)
        return answer.result() if answer.done() else None


class Conversations:
    """The calls that wait for an answer. A client's `requestState` is only a random key to them, good for one use."""

    def __init__(self) -> None:
        self._paused: dict[str, tuple[Conversation, Question]] = {}

    async def begin(self, conversation: Conversation, work: Coroutine[Any, Any, Json]) -> Json:
        for state, (other, _) in list(self._paused.items()):
            # With the same idempotency key, the client has started over. The earlier call holds the key, and would
            # block this one.
            if other.task.done() or (other.idempotency_key and other.idempotency_key == conversation.idempotency_key):
                self._drop(state)
        conversation.task = asyncio.create_task(work)
        return await self._result_or_question(conversation)

    async def resume(
        self, policy: Policy, call: object, state: str, answers: types.InputResponses
    ) -> tuple[Json | None, KnownAnswers]:
        """Pass the answers to the call that waits under `state`, and return its result or its next question.

        If this very call does not wait here, return None and the answers with which to start it anew.
        """
        given: KnownAnswers = {}
        is_shared = policy.document.http.state is not None and not state.startswith(MIDWAY_STATE_PREFIX)
        if is_shared:
            found = await asked.take(policy, call, state)
            if found:
                given = dict.fromkeys(found.agreed, _YES) | {found.question: answers.get(CONFIRMATION_KEY)}
        if state not in self._paused or digest(self._paused[state][0].call) != digest(call):
            return None, given
        if is_shared and not given:  # another replica has had the answer
            self._drop(state)
            return None, given
        conversation, question = self._paused.pop(state)
        question.answer.set_result(answers.get(question.key))
        return await self._result_or_question(conversation), {}

    async def _result_or_question(self, conversation: Conversation) -> Json:
        """Wait for the call's result or its next question, and return that as MCP's result."""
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
        if question.key == MIDWAY_KEY:
            state = MIDWAY_STATE_PREFIX + state
        self._paused[state] = conversation, question
        if question.key == CONFIRMATION_KEY:
            open_question = asked.Asked(asked.name_of(question.request), conversation.agreed)
            await asked.add(conversation.policy, conversation.call, state, open_question)
        result = types.InputRequiredResult(input_requests={question.key: question.request}, request_state=state)
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)

    def drop_unstarted(self) -> None:
        """Before a shutdown, cancel the waiting calls that have changed nothing. Their answers can restart them."""
        for state in list(self._paused):
            if not state.startswith(MIDWAY_STATE_PREFIX):
                self._drop(state)

    def _drop(self, state: str) -> None:
        conversation, _ = self._paused.pop(state)
        conversation.task.cancel()

    async def close(self) -> None:
        tasks = [conversation.task for conversation, _ in self._paused.values()]
        for state in list(self._paused):
            self._drop(state)
        await asyncio.gather(*tasks, return_exceptions=True)
