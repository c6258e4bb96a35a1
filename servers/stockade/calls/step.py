"""Work that the monitor asks of a worker. A step is in no server's table of tools, so no client can call it."""

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

from stockade.calls.arguments import Packed
from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Reply, StepFailed, Tool

Takes = TypeVar("Takes")
Gives = TypeVar("Gives")
NOTHING = type(None)


class HandledStep(NamedTuple):
    tool: Tool
    handler: Callable[[Any, Packed], Reply]


class Step(Generic[Takes, Gives]):
    """A typed request from the monitor to a worker.

    If `gives` is `Reply`, the reply is passed on even if it is a failure or a question.
    """

    def __init__(
        self,
        name: str,
        takes: type[Takes],
        gives: type[Gives],
        effect: Literal["reads", "destroys"],
        *,
        needs_survey: bool = False,
    ) -> None:
        self.tool = Tool(name, "", Packed, effect, needs_survey=needs_survey)
        self._takes = takes
        self._gives = gives

    def arguments(self, value: Takes) -> Packed:
        return Packed(data=pack(value))

    def result(self, reply: Reply) -> Gives:
        """Return the step's value from the worker's reply.

        Raise `StepFailed` if the worker refused, failed or needs a yes first.
        """
        if self._gives is Reply:
            return cast(Gives, reply)
        if reply.is_unfinished:
            raise StepFailed(reply)
        return unpack(reply.data, self._gives)

    def handled_by(self, work: Callable[[Any, Takes], Gives]) -> HandledStep:
        """Pair the step with its handler, in a worker.

        `work` gets the worker's usual context, and then the step's value.
        """

        def handler(context: Any, arguments: Packed) -> Reply:
            result = work(context, unpack(arguments.data, self._takes))
            return result if isinstance(result, Reply) else Reply(data=pack(result))

        return HandledStep(self.tool, handler)
