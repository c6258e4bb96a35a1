"""The worker of one live layer. It brings the grants' changes in, and lands the programs' changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stockade.calls.arguments import Packed
from stockade.calls.frames import Order, pack, unpack
from stockade.calls.tool import Failure, Reply, table
from stockade.guards.facts import with_facts
from stockade.guards.worker.survey import Survey
from stockade.history.steps import LAND, MEASURE, Layer, LayerLanding
from stockade.history.worker.store import History
from stockade.programs.steps import COLLECT, FEED, HOLD_BACK, LANDED, PENDING, UNLANDED, Feeding, LiveSetup
from stockade.programs.worker import staged
from stockade.programs.worker.collecting import Collector
from stockade.programs.worker.feeding import Feeder
from stockade.programs.worker.ledger import Ledger
from stockade.worker import loop


class Context(NamedTuple):
    setup: LiveSetup
    survey: Survey
    history: History
    feeder: Feeder
    collector: Collector


def _feed(context: Context, arguments: Packed) -> Reply:
    files = with_facts(context.setup.files, context.survey.facts)
    return Reply(data=pack(context.feeder.feed(files, unpack(arguments.data, Feeding))))


def _unlanded(context: Context, arguments: Packed) -> Reply:
    paths = sorted(change.path for change in context.collector.changes())
    return Reply(data=pack(staged.names_for_reply(context.setup.layer, paths)))


HANDLERS: dict[str, loop.Handler] = {
    FEED.name: _feed,
    PENDING.name: lambda context, _: Reply(data=pack(context.collector.pending_bytes())),
    MEASURE.name: lambda context, _: Reply(data=pack(context.collector.own_bytes())),
    UNLANDED.name: _unlanded,
    HOLD_BACK.name: lambda context, _: Reply(data=pack(context.collector.hold_back_open_files())),
    COLLECT.name: lambda context, asked: Reply(data=pack(context.collector.collect(unpack(asked.data, Layer)))),
    LAND.name: lambda context, asked: staged.land(context.survey, context.history, unpack(asked.data, LayerLanding)),
    LANDED.name: lambda context, _: Reply(data=pack(context.collector.landed())),
}


def _start(setup: LiveSetup) -> loop.Opener:
    ledger = Ledger(setup.layer)
    changes = setup.changes
    collector = Collector(ledger, has_history=bool(changes.history.settings))
    context = Context(setup, Survey(changes.guards), History(changes.history), Feeder(setup, ledger), collector)

    @contextmanager
    def opened(order: Order) -> Iterator[Context]:
        try:
            yield context
        except OSError as error:
            raise Failure(f"its layer cannot be used: {error.strerror}") from None

    return opened


def main() -> None:
    loop.serve(table(FEED, PENDING, MEASURE, UNLANDED, HOLD_BACK, COLLECT, LAND, LANDED), HANDLERS, LiveSetup, _start)
