"""A server's request to use the client's model. The person sees all that goes each way."""

from typing import Annotated, Literal

import msgspec

from stockade.calls.caller import Caller
from stockade.calls.text import printable
from stockade.calls.tool import Failure

MAX_PROMPT = 10_000  # more than this, nobody reads


class _Text(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: _Text


class _Request(msgspec.Struct, rename="camel", omit_defaults=True):
    """Whatever else it asks for, such as tools or the client's context, is dropped."""

    messages: list[_Turn]
    max_tokens: Annotated[int, msgspec.Meta(gt=0, le=100_000)]
    system_prompt: str | None = None


async def sample(server: str, params: msgspec.Raw, caller: Caller) -> object:
    request = msgspec.json.decode(params, type=_Request)
    turns = [f"system: {request.system_prompt}"] if request.system_prompt else []
    prompt = "\n".join([*turns, *(f"{turn.role}: {turn.content.text}" for turn in request.messages)])
    if len(prompt) > MAX_PROMPT:
        raise Failure(f"A prompt may have {MAX_PROMPT} characters.")
    if not await caller.ask(printable(f"Let the server '{server}' send this prompt to your model?\n\n{prompt}")):
        raise Failure("The person did not allow this prompt.")
    if (text := await caller.sample(msgspec.to_builtins(request))) is None:
        raise Failure("The client gave no answer.")
    if not await caller.ask(printable(f"Send this answer back to the server '{server}'?\n\n{text}")):
        raise Failure("The person did not allow the answer.")
    return {"role": "assistant", "content": {"type": "text", "text": text}, "model": "undisclosed"}
