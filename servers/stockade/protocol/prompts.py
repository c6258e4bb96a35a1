"""The prompts of third-party servers. Getting one passes through the gate, like a call."""

from collections.abc import Callable
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from stockade.calls.tool import Tool
from stockade.monitor.gate import Gate, UnknownTool
from stockade.protocol.client import Client
from stockade.protocol.results import error_of
from stockade.wrapped.definitions import Pin
from stockade.wrapped.offers import PROMPT
from stockade.wrapped.plan import Wrapped

Context = ServerRequestContext[Any]


def _prompt(tool: Tool, pin: Pin) -> types.Prompt:
    arguments = [
        types.PromptArgument(
            name=name,
            title=pin.details.get("argumentTitles", {}).get(name),
            description=about["description"] or None,
            required=name in pin.schema["required"],
        )
        for name, about in pin.schema["properties"].items()
    ]
    return types.Prompt(
        name=tool.name.removeprefix(PROMPT),
        title=pin.details.get("title"),
        description=pin.description or None,
        arguments=arguments or None,
    )


class Prompts:
    def __init__(self, server: Server[Any], gate: Callable[[], Gate]) -> None:
        self._gate = gate
        server.add_request_handler("prompts/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("prompts/get", types.GetPromptRequestParams, self._get)

    async def _list(self, context: Context, params: object) -> types.ListPromptsResult:
        gate = self._gate()
        if not (service := gate.service(Wrapped)):
            return types.ListPromptsResult(prompts=[])
        await service.refresh()
        allowed = [_prompt(tool, pin) for tool, pin in service.prompts() if not gate.turns_off(service, tool)]
        return types.ListPromptsResult(prompts=allowed)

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
