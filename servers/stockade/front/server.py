"""The SDK's low-level server, in front of a gate."""

import asyncio
import base64
import signal
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from stockade import __version__
from stockade.core.tool import Media, Reply, Tool
from stockade.front.client import Client, InputRequired
from stockade.front.gate import Gate, UnknownTool
from stockade.front.schema import Json, definition
from stockade.front.stdio import Stdio

Context = ServerRequestContext[Any]


class Front:
    def __init__(self, name: str, gate: Gate, for_roots: Callable[[Sequence[str]], Gate] | None = None) -> None:
        """`for_roots` makes a gate from the client's directories. It is given only for `--trust-roots`."""
        self._gate, self._for_roots = gate, for_roots
        self._roots: list[str] = []
        # Until the roots are known, list what any of them would allow.
        self._listed = for_roots(["/usr"]).offered() if for_roots else None
        self.server: Server[Any] = Server(name, version=__version__)
        self.server.middleware.clear()  # the SDK's tracing costs a tenth of a small call
        self.server.add_request_handler("tools/list", types.PaginatedRequestParams, self._list_tools)
        self.server.add_request_handler("tools/call", types.CallToolRequestParams, self._call_tool)

    async def serve_stdio(self) -> None:
        with anyio.CancelScope() as scope:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, scope.cancel)
            await Stdio(self._gate.policy.document.limits.request_bytes).serve(self.server)
        await self._gate.close()

    async def _list_tools(self, context: Context, params: types.PaginatedRequestParams) -> types.ListToolsResult:
        tools = self._listed or self._gate.offered()
        return types.ListToolsResult(tools=[types.Tool.model_validate(definition(tool)) for tool in tools])

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> Json | types.Result:
        client = Client(context, params)
        try:
            if self._for_roots:
                await self._follow_roots(client, self._for_roots)
            gate = self._gate
            with client.progress():
                reply = await gate.call(params.name, params.arguments or {}, client)
        except UnknownTool as unknown:
            raise MCPError(types.INVALID_PARAMS, str(unknown)) from None
        except InputRequired as required:
            return required.result
        return _result(gate.tools[params.name][1], reply)

    async def _follow_roots(self, client: Client, for_roots: Callable[[Sequence[str]], Gate]) -> None:
        uris = [urlsplit(uri) for uri in await client.roots()]
        roots = [unquote(uri.path) for uri in uris if uri.scheme == "file" and uri.netloc in ("", "localhost")]
        if roots != self._roots:
            old, self._gate, self._roots = self._gate, for_roots(roots), roots
            await old.close()


def _media_block(media: Media) -> Json:
    family, data = media.mime_type.partition("/")[0], base64.b64encode(media.data).decode()
    if family in ("image", "audio"):
        return {"type": family, "data": data, "mimeType": media.mime_type}
    return {"type": "resource", "resource": {"uri": media.uri, "mimeType": media.mime_type, "blob": data}}


def _result(tool: Tool, reply: Reply) -> Json:
    blocks = [_media_block(reply.media) if reply.media else {"type": "text", "text": reply.text}]
    result: Json = {"content": blocks, "isError": reply.failed, "resultType": "complete"}
    notice = {"notice": reply.notice} if reply.notice else {}
    if tool.output != "plain" and not reply.failed:
        result["structuredContent"] = {"content": blocks[:] if reply.media else reply.text, **notice}
    if reply.notice:
        blocks.append({"type": "text", "text": reply.notice})
    return result
