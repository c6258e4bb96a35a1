"""A server's request to use the client's model. The person sees and confirms both the prompt and the response."""

from typing import Annotated, Literal

import msgspec

from stockade.calls.questions import MAX_THROUGH_CLIENT, as_shown, quoted
from stockade.calls.tool import Denied, Failure
from stockade.monitor.service import Call
from stockade_policy.decision import confirm

MAX_PROMPT = 10_000  # characters; nobody would read a longer prompt before agreeing


class _Text(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: _Text


class _Request(msgspec.Struct, rename="camel", omit_defaults=True):
    """The fields that are passed on. Whatever else the server asks for, such as tools or context, is dropped."""

    messages: list[_Turn]
    max_tokens: Annotated[int, msgspec.Meta(gt=0, le=100_000)]
    system_prompt: str | None = None


async def _agrees(call: Call, server: str, heading: str, texts: list[tuple[str, str]]) -> bool:
    question = "\n".join([heading, *(line for label, text in texts for line in quoted(label, text))])
    if len(as_shown(question)) > MAX_THROUGH_CLIENT:
        raise Failure(f"The person can be shown {MAX_THROUGH_CLIENT} characters at most. Ask for less.")
    try:
        await call.consent.ask(confirm(f"servers.{server}.sampling", question), can_wait=False)
    except Denied:
        return False
    return True


async def sample(server: str, params: msgspec.Raw, call: Call) -> object:
    request = msgspec.json.decode(params, type=_Request)
    turns = [("system", request.system_prompt)] if request.system_prompt else []
    turns += [(turn.role, turn.content.text) for turn in request.messages]
    if sum(len(role) + len(text) for role, text in turns) > MAX_PROMPT:
        raise Failure(f"A prompt may have {MAX_PROMPT} characters.")
    if not await _agrees(call, server, f"Let the server '{server}' send this prompt to your model?", turns):
        raise Failure("The person did not allow this prompt.")
    if (text := await call.caller.sample(msgspec.to_builtins(request))) is None:
        raise Failure("The client gave no answer.")
    if not await _agrees(call, server, f"Send this answer back to the server '{server}'?", [("answer", text)]):
        raise Failure("The person did not allow the answer.")
    return {"role": "assistant", "content": {"type": "text", "text": text}, "model": "undisclosed"}
