"""The worker behind `stockade changes`, `undo` and `forget`. It also recovers from a change that was cut off."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stockade.calls.frames import Order
from stockade.calls.requests import ShowProgress
from stockade.calls.text import one_line, some_of
from stockade.calls.tool import Failure
from stockade.guards.facts import POINTERS
from stockade.guards.worker.survey import git_pointers
from stockade.history.steps import RECOVER, Setup
from stockade.history.undo.steps import CHECK, FORGET, LIST, PATCH, UNDO, Outcome, Undo
from stockade.history.undo.worker import listing, patch, recovery, undo, upkeep
from stockade.history.worker import progress
from stockade.history.worker.database import SPARE_BYTES, SPARE_FILE
from stockade.history.worker.store import History
from stockade.worker import loop
from stockade_policy.paths import join


class Context(NamedTuple):
    setup: Setup
    history: History


def _undo(context: Context, request: Undo) -> Outcome:
    listening = progress.LISTENER.set(lambda text: loop.ask_monitor(ShowProgress(text)))
    try:
        return undo.undo(context.setup, context.history, request)
    finally:
        progress.LISTENER.reset(listening)


STEPS = (
    POINTERS.handled_by(lambda context, _: git_pointers(context.setup.guards.files.roots)),
    LIST.handled_by(lambda context, query: listing.listing(context.history, query)),
    PATCH.handled_by(lambda context, numbers: patch.patch(context.history, context.setup.guards.git, numbers)),
    UNDO.handled_by(_undo),
    FORGET.handled_by(lambda context, request: upkeep.forget(context.history, request)),
    CHECK.handled_by(lambda context, _: upkeep.check(context.history)),
    RECOVER.handled_by(lambda context, _: recovery.recover(context.history)),
)


def _use_spare_room(history: History) -> None:
    """If the disk is nearly full, remove the spare file, so that `stockade forget` can still write the database."""
    room = os.statvfs(history.folder)
    if room.f_bavail * room.f_frsize < SPARE_BYTES and os.path.exists(spare := join(history.folder, SPARE_FILE)):
        os.unlink(spare)


def _start(setup: Setup) -> loop.Opener:
    context = Context(setup, History(setup.history))

    @contextmanager
    def opened(order: Order) -> Iterator[Context]:
        try:
            _use_spare_room(context.history)
            context.history.database.check_for_outside_changes()
            yield context
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                disks = one_line(some_of([*setup.history.roots, setup.history.folder]))
                raise Failure(f"A disk is full. Free space for {disks}, and try again.") from None
            raise Failure(f"{one_line(str(error.filename or 'A file'))} cannot be used: {error.strerror}.") from None

    return opened


def main() -> None:
    loop.serve(Setup, _start, steps=STEPS)
