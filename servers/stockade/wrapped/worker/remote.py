"""A remote Streamable HTTP server, made to look like a local one: a message a line, on stdin and stdout."""

import json
import logging
import os
import sys
from typing import Any, NoReturn

import anyio
import httpx2
import mcp_types as types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.message import SessionMessage

CONNECT_SECONDS = 15
MAX_EVENT = 16 << 20


def _end(why: str) -> NoReturn:
    """Exit with a message on stderr. The monitor passes it on, and starts a new connection at the next call."""
    print(why, file=sys.stderr, flush=True)
    os._exit(1)


async def _check_status(response: httpx2.Response) -> None:
    if response.request.method != "POST":
        return
    if response.status_code in (401, 403):
        _end(f"The answer was HTTP {response.status_code}. The user can check the server's `headers`.")
    if response.status_code == 404 and "mcp-session-id" in response.request.headers:
        _end("The remote server has ended the session. Call again.")


async def _send(remote: Any) -> None:
    async for line in anyio.wrap_file(sys.stdin):
        await remote.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))


async def _receive(remote: Any, client: httpx2.AsyncClient) -> None:
    async for item in remote:
        if isinstance(item, Exception):
            _end(f"The remote server's answer is not MCP: {str(item)[:300]}")
        message = item.message
        # The first result answers `initialize`.
        if MCP_PROTOCOL_VERSION_HEADER not in client.headers and isinstance(message, types.JSONRPCResponse):
            client.headers[MCP_PROTOCOL_VERSION_HEADER] = str(message.result.get("protocolVersion"))
        print(message.model_dump_json(by_alias=True, exclude_unset=True), flush=True)
    _end("The connection to the remote server has ended.")


async def _bridge(url: str, headers: dict[str, str]) -> None:
    timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)  # the monitor times each call
    async with (
        httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks={"response": [_check_status]}) as client,
        streamable_http_client(
            url, http_client=client, max_sse_event_size=MAX_EVENT, keep_open_on_network_error=True
        ) as (incoming, outgoing),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(_receive, incoming, client)
        await _send(outgoing)
        tasks.cancel_scope.cancel()  # the SDK then ends the session


def main() -> None:
    logging.disable()
    anyio.run(_bridge, os.environ["REMOTE_URL"], json.loads(os.environ["REMOTE_HEADERS"]))
