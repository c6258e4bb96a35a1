"""A third party's answers, rebuilt from the parts that we know, within the policy's bounds."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from stockade.calls.room import ROOM
from stockade.calls.text import lines_of, redact
from stockade.calls.tool import Failure, Media, Reply
from stockade.wrapped.definitions import MAX_DESCRIPTION, Json, clean
from stockade_policy.model import Limits

MAX_PARTS = 100  # of a prompt or a resource
MAX_URI = 2000
MAX_DEPTH = 64

_MEDIA = re.compile(r"(image|audio)/[\w.+-]{1,50}")
_TYPE = re.compile(r"[\w.+-]{1,50}/[\w.+;= -]{1,100}")


class _Contents(msgspec.Struct, rename="camel"):
    uri: str = ""
    mime_type: str | None = None
    text: str | None = None
    blob: str = ""


class _Block(msgspec.Struct, rename="camel"):
    type: str
    text: str | None = None
    data: str = ""
    mime_type: str | None = None
    uri: str | None = None
    resource: _Contents | None = None


class _ToolResult(msgspec.Struct, rename="camel"):
    content: Annotated[list[_Block], msgspec.Meta(max_length=100_000)] = []
    structured_content: msgspec.Raw = msgspec.Raw(b"null")
    is_error: bool | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: _Block


class _PromptResult(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(max_length=MAX_PARTS)]
    description: str | None = None


class _ResourceResult(msgspec.Struct):
    contents: Annotated[list[_Contents], msgspec.Meta(max_length=MAX_PARTS)]


class Answer:
    """One answer. All of its parts share the room of one reply."""

    def __init__(self, limits: Limits, secrets: Sequence[str]) -> None:
        self._most = ROOM.get()
        self._chars = ROOM.get()
        self._bytes = limits.media_bytes
        self._secrets = [*secrets, *(json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets)]
        self._texts: list[str] = []
        self._dropped = 0

    def read(self, method: str, raw: msgspec.Raw) -> Reply:
        readers = {"tools/call": self._tool, "prompts/get": self._prompt, "resources/read": self._resource}
        try:
            return readers[method](raw)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise Failure(f"The server's reply is malformed: {str(error)[:200]}") from None

    def _tool(self, raw: msgspec.Raw) -> Reply:
        result = msgspec.json.decode(raw, type=_ToolResult)
        texts = []
        media = None
        for block in result.content:
            text = block.resource.text if block.resource else block.uri or block.text
            if text is not None:
                texts.append(text)
            elif media or not _MEDIA.fullmatch(block.mime_type or ""):
                self._dropped += 1
            elif self._has_room_for(block.data):
                media = Media(base64.b64decode(block.data), block.mime_type or "", "")

        # Encoded again, so that a secret has one spelling.
        value = msgspec.json.decode(result.structured_content)
        as_json = "" if value is None else redact(msgspec.json.encode(value).decode(), self._secrets)
        text = redact("\n".join(texts), self._secrets) if texts or media else as_json
        notice = self._left_out("A reply holds text and one image or sound")
        whole = text if len(text) > self._most else ""
        structured = None
        if len(as_json) > self._most:
            notice = lines_of(notice, "Left out its structuredContent (limits.output_chars).")
            whole = whole or as_json
        elif _is_deep(value):
            notice = lines_of(notice, f"Left out its structuredContent, which is nested over {MAX_DEPTH} levels.")
        elif isinstance(value, dict):
            structured = msgspec.json.decode(as_json)
        return Reply(text, notice, bool(result.is_error), media=media, whole=whole, structured=structured)

    def _prompt(self, raw: msgspec.Raw) -> Reply:
        result = msgspec.json.decode(raw, type=_PromptResult)
        blocks = [(message.role, self._block(message.content)) for message in result.messages]
        description = clean(redact(result.description or "", self._secrets), min(MAX_DESCRIPTION, self._most))
        return self._reply(description, [{"role": role, "content": block} for role, block in blocks if block])

    def _resource(self, raw: msgspec.Raw) -> Reply:
        contents = map(self._contents, msgspec.json.decode(raw, type=_ResourceResult).contents)
        return self._reply("", [each for each in contents if each])

    def _block(self, block: _Block) -> Json | None:
        if block.resource:
            contents = self._contents(block.resource)
            return contents and {"type": "resource", "resource": contents}
        if (text := block.uri or block.text) is not None:
            return {"type": "text", "text": self._text(text)}
        if not (kind := _MEDIA.fullmatch(block.mime_type or "")):
            self._dropped += 1
        elif self._has_room_for(block.data):
            return {"type": kind[1], "mimeType": kind[0], "data": _only_base64(block.data)}
        return None

    def _contents(self, given: _Contents) -> Json | None:
        contents = {"uri": clean(redact(given.uri, self._secrets), MAX_URI)}
        self._chars -= len(contents["uri"])
        if given.mime_type and _TYPE.fullmatch(given.mime_type):
            contents["mimeType"] = given.mime_type
        if given.text is None:
            return contents | {"blob": _only_base64(given.blob)} if self._has_room_for(given.blob) else None
        text = self._text(given.text)
        return contents | {"text": text} if text or self._chars >= 0 else None

    def _text(self, text: str) -> str:
        text = redact(text, self._secrets)
        self._texts.append(text)
        shown = text[: max(0, self._chars)]
        self._chars -= len(text)
        return shown

    def _has_room_for(self, data: str) -> bool:
        size = len(data) * 3 // 4
        if size > self._bytes:
            self._dropped += 1
            return False
        self._bytes -= size
        return True

    def _left_out(self, why: str) -> str:
        return f"Left out {self._dropped} blocks. {why} (limits.media_bytes)." if self._dropped else ""

    def _reply(self, text: str, parts: list[Json]) -> Reply:
        notice = self._left_out("They are of an unknown kind, or too large")
        if self._chars >= 0:
            return Reply(text, notice, parts=tuple(parts))
        notice = lines_of(f"Cut at {self._most} characters (limits.output_chars).", notice)
        return Reply(text, notice, parts=tuple(parts), whole="\n".join(self._texts), cut="part")


def _only_base64(data: str) -> str:
    return base64.b64encode(base64.b64decode(data)).decode()


def _is_deep(value: object, depth: int = 0) -> bool:
    """More than a client's parser can be trusted with."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth > MAX_DEPTH or any(_is_deep(item, depth + 1) for item in items)
