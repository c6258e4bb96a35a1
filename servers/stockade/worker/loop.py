"""The loop inside every worker: one set-up frame, then one call at a time."""

import signal
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import HEADER, SURVEY, Request, frame
from stockade.calls.reply_size import ROOM
from stockade.calls.text import encodable, one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply, StepFailed, Tool, refused

Setup = TypeVar("Setup")
Handler = Callable[[Any, Any], Reply | Effect]
Opener = Callable[[Request], AbstractContextManager[Any]]  # gives what one call's handler works with

_talking = threading.Lock()  # a handler's thread may ask the monitor too


def _perform(handler: Handler, arguments: Arguments, opener: Opener, request: Request) -> Reply:
    try:
        with opener(request) as context:
            result = handler(context, arguments)
            if isinstance(result, Reply):
                return result
            return result() if request.act else Reply()
    except Denied as denied:
        decision = replace(
            denied.decision, rule=encodable(denied.decision.rule), instead=encodable(denied.decision.instead)
        )
        if decision.effect == "confirm":
            return Reply(question=replace(decision, reason=encodable(decision.reason)))
        return refused(replace(decision, reason=one_line(decision.reason)))
    except StepFailed as failed:
        return failed.reply
    except Failure as failure:
        return Reply(str(failure), failed=True)
    except MemoryError:
        return Reply("The call ran out of memory. Ask for less, or raise limits.memory.", failed=True)


def _receive() -> bytes:
    length = int.from_bytes(sys.stdin.buffer.read(HEADER))
    return sys.stdin.buffer.read(length) or sys.exit()


def _send(reply: Reply) -> None:
    if not (reply.text.isascii() and reply.notice.isascii()):
        reply = replace(reply, text=encodable(reply.text), notice=encodable(reply.notice))
    sys.stdout.buffer.write(frame(reply))
    sys.stdout.buffer.flush()


def serve(
    tools: Mapping[str, Tool],
    handlers: Mapping[str, Handler],
    setup_type: type[Setup],
    start: Callable[[Setup], Opener],
) -> None:
    # Unwinding, rather than dying, removes a half-written temporary file.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    opener = start(msgpack.decode(_receive(), type=setup_type))
    _send(Reply())
    while True:
        request = msgpack.decode(_receive(), type=Request)
        ROOM.set(request.room)
        if request.survey:
            SURVEY.set(request.survey)
        arguments = msgpack.decode(request.arguments, type=tools[request.tool].arguments)
        _send(_perform(handlers[request.tool], arguments, opener, request))


def have_renamed(source: str, target: str) -> bool:
    """Between a grant and the history, which are two mounts here. The monitor has a sandbox in which they are one."""
    with _talking:
        _send(Reply(carry=(source, target)))
        return msgpack.decode(_receive(), type=bool)


def ask_monitor(request: bytes) -> bytes:
    """Only in a call that the monitor has started with an answer for it."""
    with _talking:
        _send(Reply(request=request))
        return msgpack.decode(_receive(), type=bytes)
