"""The prompts of third-party servers. Getting one passes through the gate, like a call."""

from collections.abc import Callable
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from stockade.calls.tool import UnknownTool
from stockade.monitor.gate import Gate
from stockade.monitor.offering import PROMPT, ThirdPartyService
from stockade.protocol.client import Client
from stockade.protocol.results import error_of

Context = ServerRequestContext[Any]


class Prompts:
    def __init__(self, server: Server[Any], gate: Callable[[], Gate]) -> None:
        self._gate = gate
        server.add_request_handler("prompts/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("prompts/get", types.GetPromptRequestParams, self._get)

    async def _list(self, context: Context, params: object) -> types.ListPromptsResult:
        gate = self._gate()
        if not (service := gate.service(ThirdPartyService)):
            return types.ListPromptsResult(prompts=[])
        await service.refresh()
        allowed = [prompt for tool, prompt in service.prompts() if not gate.is_denied_by_name(service, tool)]
        return types.ListPromptsResult.model_validate({"prompts": allowed})

    async def _get(self, context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        try:
            reply = await self._gate().call(PROMPT + params.name, params.arguments or {}, Client(context))
        except UnknownTool:
            raise MCPError(types.INVALID_PARAMS, f"Unknown prompt '{params.name[:100]}'.") from None
        if reply.failed:
            raise error_of(reply)
        messages = list(reply.parts)
        if reply.notice:
            messages.append({"role": "user", "content": {"type": "text", "text": reply.notice}})
        return types.GetPromptResult.model_validate({"description": reply.text or None, "messages": messages})
