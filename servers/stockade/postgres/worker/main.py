"""The PostgreSQL worker. The handlers are listed here, so that the monitor does not import the SQL parser."""

import resource
import sys
from contextlib import nullcontext, suppress
from functools import cache

from msgspec import msgpack

from stockade.calls.frames import Order
from stockade.postgres.arguments import Job, Setup
from stockade.postgres.history.records import TAKE_BACK
from stockade.postgres.tools import TOOLS
from stockade.postgres.worker import diagnose, export, queries, schema
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.writes import execute, undo
from stockade.worker import loop

_HANDLERS: dict[str, loop.Handler] = {
    "query": queries.query,
    "execute": execute.execute,
    "export_query": export.export_query,
    "diagnose": diagnose.diagnose,
    "list_tables": schema.list_tables,
    "describe_table": schema.describe_table,
    "resources/list": schema.list_resources,
    "resources/read": schema.read_resource,
}


def _start(setup: Setup) -> loop.Opener:
    session = cache(lambda: Session(setup))
    decode = msgpack.Decoder(Job).decode

    def open_call(order: Order) -> nullcontext[queries.Call]:
        return nullcontext(queries.Call(session(), decode(order.job), order.act))

    return open_call


def main() -> None:
    # The parser recurses without a check of its own. This much holds the deepest statement of `MAX_SQL` characters.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_STACK, (100 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    sys.setrecursionlimit(10_000)
    loop.serve(Setup, _start, tools=TOOLS, handlers=_HANDLERS, steps=[TAKE_BACK.handled_by(undo.take_back)])
