"""One line from the client to a JSON-RPC message, or to the error that answers it."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from itertools import accumulate
from typing import Any, Literal

import mcp_types as types
import msgspec

BATCH_VERSION = "2025-03-26"
MAX_BATCH = 64
MAX_DEPTH = 64
MAX_VALUES = 100_000  # parsed, each costs far more memory than its bytes
EDGE_BYTES = 300  # bytes at each end of a rejected line that are searched for its id

_ID = rb'"id"\s*:\s*(-?\d{1,18}|"[\w .:/-]{0,100}")\s*'
_OTHERS = rb'"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:%b,\s*)*%b," % (_OTHERS, _ID))
_ID_LAST = re.compile(rb",\s*%b(?:,\s*%b)*\}\s*$" % (_ID, _OTHERS))
_BATCH = re.compile(rb"\s*\[")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


Id = str | int


class Message(msgspec.Struct):
    """A request, a notification or a response. The SDK checks what is inside."""

    jsonrpc: Literal["2.0"]
    id: Id | msgspec.UnsetType = msgspec.UNSET
    method: str = ""
    params: dict[str, Any] | None = None
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(Message).decode


class Rejected(Exception):
    def __init__(self, code: int, message: str, request_id: Id | None) -> None:
        self.reply: dict[str, object] = {"id": request_id, "error": {"code": code, "message": message}}


def reject(code: int, message: str, line: bytes) -> Rejected:
    """Return a rejection with the request's id, if that is near either end of the line, where clients put it.

    Without the id, the client would wait for ever.
    """
    found = _ID_FIRST.match(line[:EDGE_BYTES]) or _ID_LAST.search(line[-EDGE_BYTES:])
    request_id = None
    if found:
        with suppress(msgspec.DecodeError):
            request_id = msgspec.json.decode(found[1])
    return Rejected(code, message, request_id)


def is_batch(line: bytes) -> bool:
    return bool(_BATCH.match(line))


def split(line: bytes, version: str) -> list[bytes]:
    """Return the messages of a batch."""
    if version != BATCH_VERSION:
        raise Rejected(types.INVALID_REQUEST, f"Only protocol version {BATCH_VERSION} has batches.", None)
    if problem := _too_complex(line):
        raise Rejected(types.INVALID_REQUEST, problem, None)
    try:
        members = msgspec.json.decode(line, type=list[msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Rejected(types.PARSE_ERROR, f"The message is not JSON in UTF-8: {error}", None) from None
    if not 0 < len(members) <= MAX_BATCH:
        raise Rejected(types.INVALID_REQUEST, f"A batch has 1 to {MAX_BATCH} messages.", None)
    return [bytes(member) for member in members]


def parse_member(line: bytes) -> Message:
    message = parse(line)
    if message.method == "initialize":
        raise reject(types.INVALID_REQUEST, "`initialize` cannot be part of a batch.", line)
    return message


def parse(line: bytes) -> Message:
    if problem := _too_complex(line):
        raise reject(types.INVALID_REQUEST, problem, line)
    try:
        message = _decode(line.removeprefix(BOM_UTF8))
    except msgspec.ValidationError as error:
        raise reject(types.INVALID_REQUEST, f"The message is not JSON-RPC 2.0: {str(error)[:200]}", line) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise reject(types.PARSE_ERROR, f"The message is not JSON in UTF-8: {error}", line) from None
    if not message.method and message.result is None and message.error is None:
        raise reject(types.INVALID_REQUEST, "The message has no method, result or error.", line)
    return message


def _too_complex(line: bytes) -> str | None:
    """Return why the line must not be parsed, or None. Only its punctuation is looked at, which costs little memory."""
    if line.count(b"[") + line.count(b"{") <= MAX_DEPTH and line.count(b",") <= MAX_VALUES:
        return None
    too_many = f"The message has over {MAX_VALUES} values."
    unescaped = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # a key and its value have two quotes each
        return too_many
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(None, _NOT_BRACKETS)
    depths = accumulate(1 if byte in b"[{" else -1 for byte in brackets[: 2 * MAX_VALUES])
    if max(depths, default=0) > MAX_DEPTH:
        return f"The message is nested over {MAX_DEPTH} levels deep."
    if outside_strings.count(b",") > MAX_VALUES or len(brackets) > 2 * MAX_VALUES:
        return too_many
    return None
