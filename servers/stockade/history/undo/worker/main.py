"""The worker behind `stockade changes`, `undo` and `forget`. It also recovers from a change that was cut off."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stockade.calls.arguments import Packed
from stockade.calls.frames import Order, pack, unpack
from stockade.calls.requests import ShowProgress
from stockade.calls.text import one_line, some_of
from stockade.calls.tool import Failure, Reply, table
from stockade.guards.facts import POINTERS
from stockade.guards.worker.survey import git_pointers
from stockade.history.steps import RECOVER, Setup
from stockade.history.undo.steps import CHECK, FORGET, LIST, PATCH, UNDO, Forget, Query, Undo
from stockade.history.undo.worker import listing, patch, recovery, undo, upkeep
from stockade.history.worker import progress
from stockade.history.worker.database import SPARE, SPARE_BYTES
from stockade.history.worker.store import History
from stockade.worker import loop
from stockade_policy.paths import join


class Context(NamedTuple):
    setup: Setup
    history: History


def _list(context: Context, arguments: Packed) -> Reply:
    return Reply(data=pack(listing.listing(context.history, unpack(arguments.data, Query))))


def _patch(context: Context, arguments: Packed) -> Reply:
    return Reply(data=pack(patch.patch(context.history, context.setup.guards.git, unpack(arguments.data, list[int]))))


def _undo(context: Context, arguments: Packed) -> Reply:
    listening = progress.LISTENER.set(lambda text: loop.ask_monitor(ShowProgress(text)))
    try:
        return Reply(data=pack(undo.undo(context.setup, context.history, unpack(arguments.data, Undo))))
    finally:
        progress.LISTENER.reset(listening)


def _forget(context: Context, arguments: Packed) -> Reply:
    return Reply(data=pack(upkeep.forget(context.history, unpack(arguments.data, Forget))))


HANDLERS: dict[str, loop.Handler] = {
    POINTERS.name: lambda context, _: git_pointers(context.setup.guards.files.roots),
    LIST.name: _list,
    PATCH.name: _patch,
    UNDO.name: _undo,
    FORGET.name: _forget,
    CHECK.name: lambda context, _: Reply(data=pack(upkeep.check(context.history))),
    RECOVER.name: lambda context, _: Reply(data=pack(recovery.recover(context.history))),
}


def _use_spare_room(history: History) -> None:
    room = os.statvfs(history.folder)
    if room.f_bavail * room.f_frsize < SPARE_BYTES and os.path.exists(spare := join(history.folder, SPARE)):
        os.unlink(spare)


def _start(setup: Setup) -> loop.Opener:
    context = Context(setup, History(setup.history))

    @contextmanager
    def opened(order: Order) -> Iterator[Context]:
        try:
            _use_spare_room(context.history)
            context.history.database.notice_damage()
            yield context
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                disks = one_line(some_of([*setup.history.roots, setup.history.folder]))
                raise Failure(f"A disk is full. Free space for {disks}, and try again.") from None
            raise Failure(f"{one_line(str(error.filename or 'A file'))} cannot be used: {error.strerror}.") from None

    return opened


def main() -> None:
    loop.serve(table(POINTERS, LIST, PATCH, UNDO, FORGET, CHECK, RECOVER), HANDLERS, Setup, _start)
