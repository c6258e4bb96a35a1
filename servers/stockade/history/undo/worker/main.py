"""The worker behind `stockade changes` and `stockade undo`. It also recovers from a change that was cut off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stockade.calls.arguments import Packed
from stockade.calls.frames import Request, pack, unpack
from stockade.calls.tool import Failure, Reply, table
from stockade.guards.facts import POINTERS
from stockade.guards.worker.survey import git_pointers
from stockade.history.steps import RECOVER, Setup
from stockade.history.undo.steps import LIST, PATCH, UNDO, Query, Undo
from stockade.history.undo.worker import listing, patch, recovery, undo
from stockade.history.worker.store import History
from stockade.worker import loop


class Context(NamedTuple):
    setup: Setup
    history: History


def _list(context: Context, arguments: Packed) -> Reply:
    return Reply(data=pack(listing.listing(context.history, unpack(arguments.data, Query))))


def _patch(context: Context, arguments: Packed) -> Reply:
    return Reply(data=pack(patch.patch(context.history, context.setup.guards.git, unpack(arguments.data, list[str]))))


def _undo(context: Context, arguments: Packed) -> Reply:
    return Reply(data=pack(undo.undo(context.setup, context.history, unpack(arguments.data, Undo))))


HANDLERS: dict[str, loop.Handler] = {
    POINTERS.name: lambda context, _: git_pointers(context.setup.guards.files.roots),
    LIST.name: _list,
    PATCH.name: _patch,
    UNDO.name: _undo,
    RECOVER.name: lambda context, _: Reply(data=pack(recovery.recover(*context))),
}


def _start(setup: Setup) -> loop.Opener:
    context = Context(setup, History(setup.history))

    @contextmanager
    def opened(request: Request) -> Iterator[Context]:
        try:
            yield context
        except OSError as error:
            raise Failure(f"{error.filename or 'A file'} cannot be used: {error.strerror}.") from None

    return opened


def main() -> None:
    loop.serve(table(POINTERS, LIST, PATCH, UNDO, RECOVER), HANDLERS, Setup, _start)
