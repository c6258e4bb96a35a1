"""Each table as a resource, and those of third-party servers. Reading one passes through the gate, like a call."""

from collections.abc import Callable
from typing import Any, Literal

import mcp_types as types
import msgspec
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from stockade.calls.tool import Failure, Reply
from stockade.monitor.gate import Gate
from stockade.monitor.offering import TableService, ThirdPartyService
from stockade.protocol.client import Client
from stockade.protocol.results import error_of
from stockade_policy.policy import Policy

Context = ServerRequestContext[Any]
_JSON = "application/json"


def _no_such_resource(policy: Policy) -> str:
    out_of_service = [name for name in policy.document.servers if name not in policy.server_files]
    sentences = ["There is no such resource."]
    sentences += [f"The server '{name}' is out of service, so none of its own is offered." for name in out_of_service]
    if policy.server_files:
        whose = "Another server's" if out_of_service else "A server's"
        sentences.append(f"{whose} own are offered after `stockade policy pin`.")
    return " ".join(sentences)


class Resources:
    def __init__(self, server: Server[Any], gate: Callable[[], Gate]) -> None:
        self._gate = gate
        server.add_request_handler("resources/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("resources/read", types.ReadResourceRequestParams, self._read)
        server.add_request_handler("resources/templates/list", types.PaginatedRequestParams, self._templates)

    def _postgres(self) -> TableService | None:
        service = self._gate().service(TableService)
        return service if service and service.databases else None

    async def _call(self, context: Context, name: str, arguments: dict[str, Any]) -> Reply:
        gate = self._gate()
        return await gate.call(name, arguments, Client(context), inner=gate.policy.document.tools.mode == "code")

    async def _pinned(self, kind: Literal["resources", "templates"]) -> list[dict[str, Any]]:
        gate = self._gate()
        if not (service := gate.service(ThirdPartyService)):
            return []
        await service.refresh()
        return [resource for reader, resource in service.resources(kind) if not gate.is_denied_by_name(service, reader)]

    async def _templates(self, context: Context, params: object) -> types.ListResourceTemplatesResult:
        templates = await self._pinned("templates")
        return types.ListResourceTemplatesResult.model_validate({"resourceTemplates": templates})

    async def _list(self, context: Context, params: types.PaginatedRequestParams) -> types.ListResourcesResult:
        """List the pinned resources, and then the tables. A cursor is `index of the database:offset`."""
        service = self._postgres()
        pinned = [] if params.cursor else await self._pinned("resources")
        found = list(map(types.Resource.model_validate, pinned))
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
            if reply.notice:  # for this tool, the notice is the next offset
                return types.ListResourcesResult(resources=found, next_cursor=f"{index}:{reply.notice}")
        return types.ListResourcesResult(resources=found)

    async def _read(self, context: Context, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        uri = str(params.uri)
        postgres = self._postgres()
        wrapped = self._gate().service(ThirdPartyService)
        reader = wrapped and wrapped.reader_of(uri)
        try:
            if postgres and (not reader or uri.startswith("postgres://")):  # no third party can pose as a table
                reply = await self._call(context, "resources/read", postgres.resource_arguments(uri))
                contents = [{"uri": uri, "mimeType": _JSON, "text": reply.text}]
            elif reader:
                reply = await self._call(context, reader, {"uri": uri})
                notice = [{"uri": uri, "mimeType": "text/plain", "text": reply.notice}] if reply.notice else []
                contents = [*reply.parts, *notice]
            else:
                raise Failure(_no_such_resource(self._gate().policy))
        except Failure as failure:
            reply = Reply(str(failure), failed=True)
        if reply.failed:
            raise error_of(reply, {"uri": uri[:500]})
        return types.ReadResourceResult.model_validate({"contents": contents})
