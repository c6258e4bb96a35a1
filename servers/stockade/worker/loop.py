"""The loop inside every worker: one set-up frame, then one call at a time."""

import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from msgspec import msgpack
from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import HEADER, SURVEY, Order, frame
from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.requests import AnyRequest, FromWorker, Request, Response
from stockade.calls.step import HandledStep
from stockade.calls.text import encodable, one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply, StepFailed, Tool, refused

A = TypeVar("A")
Setup = TypeVar("Setup")
Handler = Callable[[Any, Any], Reply | Effect]
Opener = Callable[[Order], AbstractContextManager[Any]]  # gives what one call's handler works with

_request_lock = threading.Lock()  # a handler's other threads may send requests too
_decode_order = msgpack.Decoder(Order).decode
_after_reply: list[Callable[[], object]] = []


def _run_handler(handler: Handler, arguments: Arguments, opener: Opener, order: Order) -> Reply:
    try:
        with opener(order) as context:
            result = handler(context, arguments)
            if isinstance(result, Reply):
                return result
            return result() if order.act else Reply()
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
    """Read one frame from the monitor. Exit if the monitor has closed the pipe."""
    length = int.from_bytes(sys.stdin.buffer.read(HEADER))
    body = sys.stdin.buffer.read(length)
    if not body:
        sys.exit()
    return body


def _send(message: FromWorker) -> None:
    sys.stdout.buffer.write(frame(message))
    sys.stdout.buffer.flush()


def _send_reply(reply: Reply) -> None:
    if not (reply.text.isascii() and reply.notice.isascii()):
        reply = replace(reply, text=encodable(reply.text), notice=encodable(reply.notice))
    _send(FromWorker(reply))


def after_reply(work: Callable[[], object]) -> None:
    """Do short work once this call's reply has been sent. The next call waits for it, and so does SIGTERM."""
    _after_reply.append(work)


def _terminate(*_: object) -> None:
    """Unwind rather than die, which removes a half-written temporary file."""
    if _after_reply:
        _after_reply.append(_exit_as_terminated)
    else:
        _exit_as_terminated()


def _exit_as_terminated() -> None:
    sys.exit(128 + signal.SIGTERM)


def serve(
    setup_type: type[Setup],
    start: Callable[[Setup], Opener],
    *,
    tools: Mapping[str, Tool] = {},
    handlers: Mapping[str, Handler] = {},
    steps: Sequence[HandledStep] = (),
) -> None:
    """Handle the monitor's calls until it closes the pipe.

    `handlers` has a handler for each of the `tools`, by name.
    """
    tools = {**tools, **{step.tool.name: step.tool for step in steps}}
    handlers = {**handlers, **{step.tool.name: step.handler for step in steps}}
    signal.signal(signal.SIGTERM, _terminate)
    opener = start(msgpack.decode(_receive(), type=setup_type))
    _send_reply(Reply())  # tells the monitor that the worker is ready
    while True:
        order = _decode_order(_receive())
        MAX_REPLY_CHARS.set(order.room)
        if order.survey:
            SURVEY.set(order.survey)
        arguments = msgpack.decode(order.arguments, type=tools[order.tool].arguments)
        _send_reply(_run_handler(handlers[order.tool], arguments, opener, order))
        while _after_reply:
            _after_reply[0]()
            del _after_reply[0]


def ask_monitor(request: Request[A]) -> A:
    """Send a request to the monitor, and return its value.

    A refusal raises `Denied`, and a problem raises `Failure`.
    """
    with _request_lock:
        _send(FromWorker(request=cast(AnyRequest, request)))
        answer = msgpack.decode(_receive(), type=Response)
    if answer.refusal:
        raise Denied(answer.refusal)
    if answer.problem is not None:
        raise Failure(answer.problem)
    return cast(A, answer.value)
