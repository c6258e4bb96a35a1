"""The worker of one live layer. It brings the grants' changes in, and lands the programs' changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stockade.calls.frames import Order
from stockade.calls.tool import Failure
from stockade.guards.facts import with_facts
from stockade.guards.worker.survey import Survey
from stockade.history.steps import DISCARD, LAND
from stockade.history.worker import layer as layers
from stockade.history.worker.store import History
from stockade.programs.steps import (
    COLLECT,
    FEED,
    HOLD_BACK,
    LANDED,
    OWN_BYTES,
    PENDING_BYTES,
    PENDING_NAMES,
    Fed,
    Feeding,
    LiveSetup,
)
from stockade.programs.worker import staged
from stockade.programs.worker.collecting import Collector
from stockade.programs.worker.feeding import Feeder
from stockade.programs.worker.sync_state import SyncState
from stockade.worker import loop


class Context(NamedTuple):
    setup: LiveSetup
    survey: Survey
    history: History
    feeder: Feeder
    collector: Collector


def _feed(context: Context, feeding: Feeding) -> Fed:
    files = with_facts(context.setup.files, context.survey.facts)
    return context.feeder.feed(files, feeding)


def _pending_names(context: Context, _: None) -> list[str]:
    paths = sorted(change.path for change in context.collector.changes())
    return staged.names_for_reply(context.setup.layer, paths)


STEPS = (
    FEED.handled_by(_feed),
    OWN_BYTES.handled_by(lambda context, _: context.collector.own_bytes()),
    PENDING_BYTES.handled_by(lambda context, _: context.collector.pending_bytes()),
    PENDING_NAMES.handled_by(_pending_names),
    HOLD_BACK.handled_by(lambda context, _: context.collector.hold_back_open_files()),
    COLLECT.handled_by(lambda context, layer: context.collector.collect(layer)),
    LAND.handled_by(lambda context, landing: staged.land(context.survey, context.history, landing)),
    DISCARD.handled_by(lambda _, layer: layers.remove(layer)),
    LANDED.handled_by(lambda context, _: context.collector.landed()),
)


def _start(setup: LiveSetup) -> loop.Opener:
    sync_state = SyncState(setup.layer)
    changes = setup.changes
    collector = Collector(sync_state, has_history=bool(changes.history.settings))
    context = Context(setup, Survey(changes.guards), History(changes.history), Feeder(setup, sync_state), collector)

    @contextmanager
    def opened(order: Order) -> Iterator[Context]:
        try:
            yield context
        except OSError as error:
            raise Failure(f"its layer cannot be used: {error.strerror}") from None

    return opened


def main() -> None:
    loop.serve(LiveSetup, _start, steps=STEPS)
