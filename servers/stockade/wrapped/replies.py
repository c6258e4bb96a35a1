"""A third party's replies, rebuilt from the parts that we know, within the policy's bounds."""

import base64
import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from stockade.calls.blocks import is_binary
from stockade.calls.reply_size import MAX_REPLY_CHARS, json_bytes
from stockade.calls.text import lines_of
from stockade.calls.tool import Failure, Reply, ServerError
from stockade.monitor.sandboxes.peer import Rejected
from stockade.wrapped.blanking import blanked, blanked_bytes, redact
from stockade.wrapped.cleaning import MAX_DESCRIPTION, MAX_TEXT, Json, clean
from stockade.wrapped.definitions import Annotations
from stockade_policy.model import Limits

MAX_PARTS = 1000  # of a prompt or a resource
MAX_DEPTH = 64
MAX_COMPLETIONS = 100  # the protocol's own limit

_MIME_TYPE = re.compile(r"[\w.+-]{1,50}/[ -~]{1,150}")
_TIME = re.compile(r"[\d:.TZ+ -]{1,40}")
_TASK_KEY = "io.modelcontextprotocol/related-task"


class _Annotations(Annotations, rename="camel"):
    last_modified: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    meta: dict[str, msgspec.Raw] | None = msgspec.field(default=None, name="_meta")


class _Contents(_Part):
    uri: str = ""
    mime_type: str | None = None
    text: str | None = None
    blob: str = ""


class _Block(_Part):
    type: str = ""
    text: str | None = None
    data: str = ""
    mime_type: str | None = None
    resource: _Contents | None = None
    annotations: _Annotations | None = None
    # The fields of a `resource_link`.
    uri: str | None = None
    name: str | None = None
    title: str | None = None
    description: str | None = None
    size: int | None = None
    icons: list[msgspec.Raw] | None = None


class _ToolResult(_Part):
    content: Annotated[list[_Block], msgspec.Meta(max_length=100_000)] | None = None
    structured_content: Any = None
    is_error: bool | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: _Block


class _PromptResult(_Part, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(max_length=MAX_PARTS)]
    description: str | None = None


class _ResourceResult(_Part, kw_only=True):
    contents: Annotated[list[_Contents], msgspec.Meta(max_length=MAX_PARTS)]


class _Completion(msgspec.Struct, rename="camel"):
    values: list[str]
    total: int | None = None
    has_more: bool | None = None


class _CompletionResult(msgspec.Struct):
    completion: _Completion


class ReplyBuilder:
    """Rebuilds one reply of a server. All of its parts share the limits of one reply."""

    def __init__(self, limits: Limits, secrets: Sequence[str]) -> None:
        self._max_chars = MAX_REPLY_CHARS.get()
        self._chars_left = MAX_REPLY_CHARS.get()
        self._media_bytes_left = limits.media_bytes
        self._secrets = secrets
        self._texts: list[str] = []
        self._dropped: Counter[str] = Counter()  # how many blocks were left out, by the reason
        self.links: list[str] = []  # the URIs that the reply links to
        # fields that are not passed on, since they are for the client and not the model
        self.dropped_fields: set[str] = set()

    def read(self, method: str, raw: msgspec.Raw) -> Reply:
        readers = {
            "tools/call": self._tool,
            "prompts/get": self._prompt,
            "resources/read": self._resource,
            "completion/complete": self._completion,
        }
        try:
            return readers[method](raw)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            why = redact(str(error), self._secrets)[:200]
            raise Failure(f"The server's reply is malformed: {why}") from None

    def error(self, rejected: Rejected) -> Reply:
        data, notice = self._blanked_or_dropped(rejected.data, "the error's data")
        error = ServerError(rejected.code, data)
        return Reply(redact(str(rejected), self._secrets), notice, failed=True, server_error=error)

    def _blanked_or_dropped(self, value: Any, what: str) -> tuple[Any, str]:
        """Return the value without secrets and no notice, or else None and a notice of why it is left out."""
        if _is_too_deep(value):
            return None, f"Left out {what}, which is nested over {MAX_DEPTH} levels."
        value = blanked(value, self._secrets)
        if value is not None and len(_as_json(value)) > self._max_chars:
            return None, f"Left out {what} (limits.output_chars)."
        return value, ""

    def _tool(self, raw: msgspec.Raw) -> Reply:
        """Rebuild a tool's result. Its text is left whole, for the gate to cut."""
        result = msgspec.json.decode(raw, type=_ToolResult)
        self._note_meta(result)
        blocks = [block for given in result.content or () if (block := self._block(given))]
        text = "\n".join(_as_text(block) for block in blocks if not is_binary(block))
        given = result.structured_content
        structured, notice = self._blanked_or_dropped(given, "its structuredContent")
        if not isinstance(structured, dict | None):
            structured, notice = None, "Left out its structuredContent, which is not an object."
        as_json = ""
        if given is not None and (notice or not blocks):
            as_json = _as_json(blanked(given, self._secrets))
        whole = lines_of(text, as_json) if blocks and as_json else ""
        is_only_text = blocks == [{"type": "text", "text": text}] or (as_json and not blocks)
        return Reply(
            text=text if blocks else as_json,
            notice=lines_of(self._dropped_notice(), notice),
            failed=bool(result.is_error),
            whole=text if len(text) > self._max_chars else whole,
            blocks=None if is_only_text else tuple(blocks),
            structured=structured,
        )

    def _prompt(self, raw: msgspec.Raw) -> Reply:
        result = msgspec.json.decode(raw, type=_PromptResult)
        self._note_meta(result)
        messages = []
        for message in result.messages:
            block = self._block(message.content)
            if block and self._cut_to_room(block.get("resource", block)):
                messages.append({"role": message.role, "content": block})
        description = clean(redact(result.description or "", self._secrets), min(MAX_DESCRIPTION, self._max_chars))
        return self._reply(description, messages)

    def _resource(self, raw: msgspec.Raw) -> Reply:
        result = msgspec.json.decode(raw, type=_ResourceResult)
        self._note_meta(result)
        return self._reply(
            "", [each for each in map(self._contents, result.contents) if each and self._cut_to_room(each)]
        )

    def _completion(self, raw: msgspec.Raw) -> Reply:
        given = msgspec.json.decode(raw, type=_CompletionResult).completion
        values = [value for value in given.values if clean(redact(value, self._secrets), MAX_TEXT) == value]
        values = values[:MAX_COMPLETIONS]
        has_more = len(values) < len(given.values) or given.has_more
        return Reply(parts=(_without_none(values=values, total=given.total, hasMore=has_more),))

    def _note_meta(self, part: _Part) -> None:
        if part.meta and part.meta.keys() != {_TASK_KEY}:
            self.dropped_fields.add("_meta")

    def _block(self, given: _Block) -> Json | None:
        self._note_meta(given)
        block: Json | None = None
        if given.type == "text" and given.text is not None:
            block = {"text": redact(given.text, self._secrets)}
        elif given.type == "resource" and given.resource:
            contents = self._contents(given.resource)
            block = contents and {"resource": contents}
        elif given.type == "resource_link" and given.uri:
            block = self._link(given)
        elif given.type in ("image", "audio") and (mime_type := self._checked_mime_type(given.mime_type)):
            block = self._with_data({"mimeType": mime_type}, "data", given.data)
        else:
            self._dropped["of an unknown kind"] += 1
        if block and (notes := given.annotations):
            time = notes.last_modified if _TIME.fullmatch(notes.last_modified or "") else None
            block["annotations"] = _without_none(**notes.shown(), lastModified=time)
        return block and {"type": given.type, **block}

    def _link(self, given: _Block) -> Json:
        if given.icons:
            self.dropped_fields.add("icons")
        words = _without_none(
            uri=given.uri, name=given.name or given.uri, title=given.title, description=given.description
        )
        link: Json = blanked(words, self._secrets) | _without_none(
            mimeType=self._checked_mime_type(given.mime_type), size=given.size
        )
        self.links.append(link["uri"])
        return link

    def _contents(self, given: _Contents) -> Json | None:
        self._note_meta(given)
        contents = _without_none(
            uri=redact(given.uri, self._secrets), mimeType=self._checked_mime_type(given.mime_type)
        )
        if given.text is None:
            return self._with_data(contents, "blob", given.blob)
        return contents | {"text": redact(given.text, self._secrets)}

    def _checked_mime_type(self, given: str | None) -> str | None:
        if given and not _MIME_TYPE.fullmatch(given):
            self.dropped_fields.add("a malformed mimeType")
            return None
        return given and redact(given, self._secrets)

    def _with_data(self, part: Json, key: str, encoded: str) -> Json | None:
        data = blanked_bytes(base64.b64decode(encoded), self._secrets)
        if len(data) > self._media_bytes_left:
            self._dropped["that did not fit (limits.media_bytes)"] += 1
            return None
        if (chars := json_bytes(part)) > self._chars_left:
            self._dropped["that did not fit (limits.output_chars)"] += 1
            return None
        self._media_bytes_left -= len(data)
        self._chars_left -= chars
        return part | {key: base64.b64encode(data).decode()}

    def _cut_to_room(self, part: Json) -> bool:
        """Cut a part of a prompt or a resource, in place, to the room that is left. Return False if there is none."""
        if "blob" in part or "data" in part:
            return True
        text = part.get("text", "")
        self._texts.append(text if "text" in part else _as_text(part))
        self._chars_left -= sum(len(str(value)) for key, value in part.items() if key not in ("text", "type"))
        room = self._chars_left
        self._chars_left -= len(text)
        if "text" in part:
            part["text"] = text[: max(0, room)]
        return room > 0 or self._chars_left >= 0

    def _dropped_notice(self) -> str:
        return lines_of(*(f"Left out {count} blocks {why}." for why, count in self._dropped.items()))

    def _reply(self, text: str, parts: list[Json]) -> Reply:
        if self._chars_left >= 0:
            return Reply(text, self._dropped_notice(), parts=tuple(parts))
        notice = lines_of(f"Cut at {self._max_chars} characters (limits.output_chars).", self._dropped_notice())
        return Reply(text, notice, parts=tuple(parts), whole="\n".join(self._texts), cut="part")


def _without_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _as_text(block: Json) -> str:
    """Return a block as plain text, for a script and for a reply that is cut."""
    if block["type"] == "resource_link":
        name = block["name"] if block["name"] != block["uri"] else ""
        return " - ".join(filter(None, (block["uri"], block.get("title") or name, block.get("description"))))
    return str(block.get("resource", block)["text"])


def _is_too_deep(value: object, depth: int = 0) -> bool:
    """Return whether the value is nested more deeply than a client's parser can be trusted with."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth > MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)
