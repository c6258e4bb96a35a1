"""Each table as a resource. Both requests pass through the gate, like calls."""

from collections.abc import Callable
from typing import Any

import mcp_types as types
import msgspec
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from stockade.calls.tool import Failure, Reply
from stockade.monitor.gate import Gate
from stockade.postgres.plan import Postgres
from stockade.protocol.client import Client

Context = ServerRequestContext[Any]
_JSON = "application/json"


class Resources:
    def __init__(self, server: Server[Any], gate_for: Callable[[Context], Gate]) -> None:
        self._gate_for = gate_for
        server.add_request_handler("resources/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("resources/read", types.ReadResourceRequestParams, self._read)
        server.add_request_handler("resources/templates/list", types.PaginatedRequestParams, self._templates)

    def _service(self, context: Context) -> Postgres | None:
        return next((s for s in self._gate_for(context).services if isinstance(s, Postgres) and s.databases), None)

    async def _call(self, context: Context, name: str, arguments: dict[str, Any]) -> Reply:
        gate = self._gate_for(context)
        return await gate.call(name, arguments, Client(context), inner=gate.policy.document.tools.mode == "code")

    async def _templates(self, context: Context, params: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=[])

    async def _list(self, context: Context, params: types.PaginatedRequestParams) -> types.ListResourcesResult:
        service = self._service(context)
        found: list[types.Resource] = []
        names = list(service.databases) if service else []
        try:
            first, offset = map(int, (params.cursor or "0:0").split(":"))
        except ValueError:
            raise MCPError(types.INVALID_PARAMS, "That cursor was not given by this server.") from None
        for index in range(max(0, first), len(names)):
            assert service
            reply = await self._call(context, "resources/list", {"database": names[index], "offset": offset})
            offset = 0
            if reply.failed:  # some clients drop a server whose list fails; each tool call says what is wrong
                continue
            for table in msgspec.json.decode(reply.text, type=list[str]):
                uri = service.resource_uri(names[index], table)
                found.append(types.Resource(uri=uri, name=f'"{table}" database schema', mime_type=_JSON))
            if reply.notice:
                return types.ListResourcesResult(resources=found, next_cursor=f"{index}:{reply.notice}")
        return types.ListResourcesResult(resources=found)

    async def _read(self, context: Context, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        try:
            if not (service := self._service(context)):
                raise Failure("There are no resources.")
            reply = await self._call(context, "resources/read", service.resource_arguments(str(params.uri)))
        except Failure as failure:
            reply = Reply(str(failure), failed=True)
        if reply.failed:
            raise MCPError(types.INVALID_PARAMS, reply.text, {"uri": str(params.uri)[:500]})
        content = types.TextResourceContents(uri=params.uri, mime_type=_JSON, text=reply.text)
        return types.ReadResourceResult(contents=[content])
