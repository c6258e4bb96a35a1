"""What third-party servers suggest for an argument of a prompt or a template. It passes through the gate."""

from collections.abc import Callable
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from stockade.monitor.gate import Gate
from stockade.monitor.offering import ThirdPartyService
from stockade.protocol.client import Client
from stockade.protocol.results import error_of

Context = ServerRequestContext[Any]


class Completions:
    def __init__(self, server: Server[Any], gate: Callable[[], Gate]) -> None:
        self._gate = gate
        server.add_request_handler("completion/complete", types.CompleteRequestParams, self._complete)

    async def _complete(self, context: Context, params: types.CompleteRequestParams) -> types.CompleteResult:
        gate = self._gate()
        service = gate.service(ThirdPartyService)
        if isinstance(params.ref, types.PromptReference):
            name = params.ref.name
            row = service and service.completer_of("prompts", name)
        else:
            name = params.ref.uri
            row = service and service.completer_of("templates", name)
        if not row:
            raise MCPError(types.INVALID_PARAMS, f"Unknown prompt or resource template '{name[:100]}'.")
        arguments = params.model_dump(include={"argument", "context"}, exclude_none=True) | {"of": name}
        reply = await gate.call(row, arguments, Client(context))
        if reply.failed:
            raise error_of(reply)
        return types.CompleteResult.model_validate({"completion": reply.parts[0]})
