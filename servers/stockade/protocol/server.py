"""The SDK's low-level server, in front of a gate."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any
from urllib.parse import unquote, urlsplit

import mcp_types as types
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ListenHandler,
    PromptsListChanged,
    ResourcesListChanged,
    ToolsListChanged,
)
from mcp.shared.exceptions import MCPError

from stockade import __version__
from stockade.calls.schema import Json, definition
from stockade.calls.tool import Denied, Reply, UnknownTool, refused
from stockade.monitor.gate import Gate
from stockade.monitor.offering import ThirdPartyService
from stockade.monitor.reload import ForRoots, ReloadingGate
from stockade.monitor.state.shared import replica_hint
from stockade.protocol.client import Client
from stockade.protocol.conversation import MIDWAY_KEY, MIDWAY_STATE_PREFIX, Conversation, Conversations, KnownAnswers
from stockade.protocol.dispatch import Dispatcher
from stockade.protocol.results import tool_result

Context = ServerRequestContext[Any]

# By command. Each class adds its handlers to the SDK's server, and is imported only for a command that has it.
_RESOURCES = "stockade.protocol.resources:Resources"
_EXTRA_HANDLERS = {
    "postgres": (_RESOURCES,),
    "serve": (_RESOURCES, "stockade.protocol.prompts:Prompts", "stockade.protocol.completions:Completions"),
}
_PLAIN_CALL_KEYS = {"name", "arguments", "_meta"}
_EMPTY_TOOL_LIST = types.ListToolsResult(tools=[]).model_dump(mode="json", by_alias=True, exclude_none=True)
_NO_WAITING_CALL = "No call waits for this answer. Check what had been done before you call again."


def import_handlers(command: str) -> list[Callable[[Server[Any], Callable[[], Gate]], object]]:
    return [resolve_name(name) for name in _EXTRA_HANDLERS.get(command, ())]


class Front:
    def __init__(self, name: str, reloading: ReloadingGate, for_roots: ForRoots | None = None) -> None:
        """`for_roots` makes a gate from the client's directories. It is given only for `--trust-roots`."""
        self._reloading = reloading
        self._for_roots = for_roots
        self._granted: tuple[list[str], Gate] = [], reloading.gate  # the roots that were last granted, and their gate
        self.conversations = Conversations()
        # Until the roots are known, list what any of them would allow.
        self._listed = for_roots(None).offered() if for_roots else None
        self.server: Server[Any] = Server(f"stockade-{name}", version=__version__)
        self._server_info = {types.SERVER_INFO_META_KEY: self.server.server_info_stamp}
        self.server.middleware[:] = [self._fast_path]  # in place of the SDK's tracing
        self.server.add_request_handler("tools/list", types.PaginatedRequestParams, self._list_tools)
        self.server.add_request_handler("tools/call", types.CallToolRequestParams, self._call_tool)
        self.server.get_tool_input_schema = lambda name: None  # no argument travels in an HTTP header
        self._bus = InMemorySubscriptionBus()
        listen = ListenHandler(self._bus, max_subscriptions=64)
        self.server.add_request_handler("subscriptions/listen", types.SubscriptionsListenRequestParams, listen)
        for handlers in import_handlers(name):
            handlers(self.server, lambda: reloading.gate)

    async def tools_changed(self) -> None:
        await self._bus.publish(ToolsListChanged())
        await self._bus.publish(PromptsListChanged())
        await self._bus.publish(ResourcesListChanged())

    async def serve_stdio(self) -> None:
        dispatcher = Dispatcher(self.server, self._reloading.gate.policy.document.limits.request_bytes)

        async def changed() -> None:
            await self.tools_changed()
            for kind in ("tools", "prompts", "resources"):
                if self.server.get_request_handler(f"{kind}/list"):
                    await dispatcher.announce(f"notifications/{kind}/list_changed")

        await self._reloading.gate.recover()
        tidying = asyncio.create_task(self._reloading.gate.remove_abandoned())
        serving = asyncio.create_task(dispatcher.run())
        watching = asyncio.create_task(self._reloading.watch(changed))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving
        watching.cancel()
        tidying.cancel()
        await asyncio.wait([tidying])
        await self.conversations.close()
        await self._reloading.close()

    async def _list_tools(self, context: Context, params: types.PaginatedRequestParams) -> Json:
        if self._reloading.gate.policy.document.tools.mode == "direct":
            await self._reloading.gate.refresh()
        tools = self._listed or self._reloading.gate.offered()
        # The SDK checks the result against the client's protocol version, so no model is built for each tool here.
        return _EMPTY_TOOL_LIST | {"tools": [definition(tool) for tool in tools]}

    async def _add_instructions(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Add the third-party servers' instructions to the greeting, as the policy that is in force allows."""
        result = await call_next(ctx)
        gate = self._reloading.gate
        service = gate.service(ThirdPartyService)
        text = service and service.instructions(partial(gate.is_denied_by_name, service))
        return {**result, "instructions": text} if text and isinstance(result, dict) else result

    async def _fast_path(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Send a plain tool call straight to the gate, which checks the arguments itself.

        This is middleware. It spares the call the SDK's three passes through its models.
        """
        if ctx.method in ("initialize", "server/discover"):
            return await self._add_instructions(ctx, call_next)
        params = ctx.params or {}
        client = Client(ctx)
        name = params.get("name")
        arguments = params.get("arguments", {})
        plain = isinstance(name, str) and isinstance(arguments, dict) and params.keys() <= _PLAIN_CALL_KEYS
        if ctx.method != "tools/call" or not plain or not (client.stateless or ctx.session.client_params):
            return await call_next(ctx)
        result = await self._call(str(name), arguments, client)
        if client.stateless:
            return {"resultType": "complete", **result, "_meta": self._server_info}
        return result

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> Json:
        client = Client(context, params.input_responses, params.request_state)
        return {"resultType": "complete"} | await self._call(params.name, params.arguments or {}, client)

    async def _call(self, name: str, arguments: Json, client: Client) -> Json:
        gate = self._reloading.gate
        name, arguments = gate.unwrap(name, arguments)
        third_party = name in gate.tools and isinstance(gate.tools[name].service, ThirdPartyService)
        client.start_progress(third_party=third_party)
        try:
            return await self._start_or_resume(name, arguments, client)
        except Denied as denied:  # the roots are refused, or the replicas' database is out of reach
            return tool_result(refused(denied.decision))
        except UnknownTool as unknown:
            raise MCPError(types.INVALID_PARAMS, str(unknown)) from None
        finally:
            client.stop_progress()

    async def _start_or_resume(self, name: str, arguments: Json, client: Client) -> Json:
        """Resume the call if it waits for an answer, and otherwise start it."""
        gate = self._reloading.gate
        if name in gate.tools and gate.tools[name].tool.asks:
            client.question_key = MIDWAY_KEY
        given: KnownAnswers = {}
        if client.state:
            result, given = await self.conversations.resume(
                gate.policy, (name, arguments), client.state, client.answers
            )
            if result:
                return result
            if client.state.startswith(
                MIDWAY_STATE_PREFIX
            ):  # any other call has changed nothing yet, so it can start over
                return tool_result(Reply(_NO_WAITING_CALL + replica_hint(gate.policy, "Calls under way"), failed=True))
        work = self._run(name, arguments, client)
        if client.stateless and (self._for_roots or gate.may_ask(name)):
            client.conversation = Conversation((name, arguments), client.idempotency_key, gate.policy, given)
            return await self.conversations.begin(client.conversation, work)
        if gate.policy.user:  # only an HTTP server's policies have a user
            return await _cancelled_once(work)
        return await work

    async def _run(self, name: str, arguments: Json, client: Client) -> Json:
        if self._for_roots:
            await self._grant_roots(client, self._for_roots)
        gate = self._reloading.gate
        reply = await gate.call(name, arguments, client)
        # A client checks `structuredContent` against the schema of the tool that it called. In the other modes, that
        # was a meta tool.
        if gate.policy.document.tools.mode != "direct":
            return tool_result(reply)
        _, tool = gate.tools[name]
        return tool_result(reply, repeats_text=tool.output != "plain", needs_structure=bool(tool.output_schema))

    async def _grant_roots(self, client: Client, for_roots: ForRoots) -> None:
        uris = [urlsplit(uri) for uri in await client.roots()]
        roots = [unquote(uri.path) for uri in uris if uri.scheme == "file" and uri.netloc in ("", "localhost")]
        if (roots, self._reloading.gate) != self._granted and not self._reloading.gate.stop_reason:
            self._reloading.replace(for_roots(roots))
            self._granted = roots, self._reloading.gate


async def _cancelled_once(work: Coroutine[Any, Any, Json]) -> Json:
    """Run `work` so that it is cancelled only once.

    Over HTTP the SDK cancels again at every await, which would cut a call's clean-up short.
    """
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        task.cancel()
