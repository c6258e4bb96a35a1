"""The PostgreSQL worker. The handlers are listed here, so that the front does not import the SQL parser."""

import resource
import sys
from contextlib import nullcontext, suppress

from msgspec import msgpack
from msgspec.structs import replace

from stockade.postgres.arguments import Setup, Values
from stockade.postgres.tools import TOOLS
from stockade.postgres.worker import queries, schema, writes
from stockade.postgres.worker.session import Session
from stockade.worker import loop

_HANDLERS = {
    "query": queries.query,
    "execute": writes.execute,
    "list_tables": schema.list_tables,
    "describe_table": schema.describe_table,
    "resources/list": schema.list_resources,
    "resources/read": schema.read_resource,
}


def main() -> None:
    # The parser recurses without a check of its own. This much holds the deepest statement of `MAX_SQL` characters.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_STACK, (100 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    sys.setrecursionlimit(10_000)
    sessions: list[Session] = []
    decode = msgpack.Decoder(Values).decode

    def context(setup: Setup, job: bytes) -> nullcontext[queries.Call]:
        if not sessions:
            sessions.append(Session(setup))
        return nullcontext(queries.Call(sessions[0], decode(job)))

    loop.serve({name: replace(tool, handler=_HANDLERS[name]) for name, tool in TOOLS.items()}, Setup, context)
