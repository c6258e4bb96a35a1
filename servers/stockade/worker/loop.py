"""The loop inside every worker: one set-up frame, then one call at a time.

A frame is a four-byte length and then MessagePack.
"""

import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from stockade.calls.text import encodable, one_line
from stockade.calls.tool import Arguments, Denied, Failure, Reply, Tool, Unconfirmed, refused

HEADER = 4
Setup = TypeVar("Setup")


class Request(msgspec.Struct, frozen=True):
    tool: str
    arguments: msgspec.Raw
    job: msgspec.Raw  # what the front found out for this call
    act: bool


def frame(value: object) -> bytes:
    body = msgpack.encode(value)
    return len(body).to_bytes(HEADER) + body


def perform(tool: Tool, arguments: Arguments, context: AbstractContextManager[Any], *, act: bool = True) -> Reply:
    """Run a handler and turn its errors into a reply. With `act` off, nothing is changed."""
    assert tool.handler
    try:
        with context as entered:
            result = tool.handler(entered, arguments)
            return result if isinstance(result, Reply) else result() if act else Reply()
    except Denied as denied:
        return refused(replace(denied.decision, reason=one_line(denied.decision.reason)))
    except Unconfirmed as unconfirmed:
        return Reply(question=replace(unconfirmed.decision, reason=encodable(unconfirmed.decision.reason)))
    except Failure as failure:
        return Reply(str(failure), failed=True)
    except MemoryError:
        return Reply("The call ran out of memory. Ask for less, or raise limits.memory.", failed=True)


def serve(
    tools: Mapping[str, Tool],
    setup_type: type[Setup],
    context: Callable[[Setup, Any], AbstractContextManager[Any]],
) -> None:
    # Unwinding, rather than dying, removes a half-written temporary file.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    source, sink = sys.stdin.buffer, sys.stdout.buffer

    def receive() -> bytes:
        return source.read(int.from_bytes(source.read(HEADER))) or sys.exit()

    def send(reply: Reply) -> None:
        if not (reply.text.isascii() and reply.notice.isascii()):
            reply = replace(reply, text=encodable(reply.text), notice=encodable(reply.notice))
        sink.write(frame(reply))
        sink.flush()

    setup = msgpack.decode(receive(), type=setup_type)
    send(Reply())
    while True:
        request = msgpack.decode(receive(), type=Request)
        tool = tools[request.tool]
        arguments = msgpack.decode(request.arguments, type=tool.arguments)
        send(perform(tool, arguments, context(setup, request.job), act=request.act))
