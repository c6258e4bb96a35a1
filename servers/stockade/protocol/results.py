"""A reply as the protocol's result, or as its error."""

import base64

import mcp_types as types
import msgspec
from mcp.shared.exceptions import MCPError

from stockade.calls.blocks import text_block
from stockade.calls.schema import NOTICE_FIELD, Json
from stockade.calls.text import lines_of
from stockade.calls.tool import Media, Reply, ServerError

_RESOURCE_NOT_FOUND = -32002
# The protocol's other codes would let a third party make the client act: open a URL, or speak another version.
_PROTOCOL_CODES = range(-32768, -31999)
_PASSED_CODES = (types.INVALID_PARAMS, types.INTERNAL_ERROR, types.METHOD_NOT_FOUND, _RESOURCE_NOT_FOUND)
_MARKED_AS_ERROR = (
    "The call succeeded, so do not repeat it. It is marked as an error only because it has no structuredContent."
)


def _media_block(media: Media) -> Json:
    family = media.mime_type.partition("/")[0]
    data = base64.b64encode(media.data).decode()
    if family in ("image", "audio"):
        return {"type": family, "data": data, "mimeType": media.mime_type}
    return {"type": "resource", "resource": {"uri": media.uri, "mimeType": media.mime_type, "blob": data}}


def _described(error: ServerError) -> str:
    data = "" if error.data is None else f", with the data {msgspec.json.encode(error.data).decode()}"
    return f"The server's error has the code {error.code}{data}."


def tool_result(reply: Reply, *, repeats_text: bool = False, needs_structure: bool = False) -> Json:
    """Turn a reply into the result of `tools/call`.

    With `repeats_text`, `structuredContent` repeats the text, as our own output schemas require. `needs_structure` says
    that the tool has a third party's output schema.
    """
    failed, notice = reply.failed, reply.notice
    if reply.server_error:
        notice = lines_of(_described(reply.server_error), notice)
    if needs_structure and not failed and reply.structured is None:  # the SDKs would throw the whole result away
        failed, notice = True, lines_of(_MARKED_AS_ERROR, notice)
    if reply.blocks is not None:
        blocks = list(reply.blocks)
    else:
        blocks = [_media_block(reply.media) if reply.media else text_block(reply.text)]
    result: Json = {"content": blocks, "isError": failed}
    if repeats_text and not failed:
        content = blocks[:] if reply.media else reply.text
        result["structuredContent"] = {"content": content} | ({"notice": notice} if notice else {})
    if reply.structured is not None:  # some clients show this in place of the text, so it needs the notice too
        result["structuredContent"] = reply.structured | ({NOTICE_FIELD: notice} if notice else {})
    if reply.media and reply.text:
        blocks.insert(0, text_block(reply.text))
    if notice:
        blocks.append(text_block(notice))
    return result


def error_of(reply: Reply, data: Json | None = None) -> MCPError:
    """Turn a failed reply into an error, for a request whose result cannot fail. `data` is added to our own errors."""
    message = lines_of(reply.text, reply.notice)
    if not (error := reply.server_error):
        return MCPError(types.INVALID_PARAMS, message, data)
    if error.code in _PROTOCOL_CODES and error.code not in _PASSED_CODES:
        return MCPError(types.INTERNAL_ERROR, lines_of(message, _described(error)))
    return MCPError(error.code, message, error.data)
