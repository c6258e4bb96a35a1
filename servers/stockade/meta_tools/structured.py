"""A third party's `structuredContent` in the text that a script gets."""

import json

from stockade.calls.text import lines_of
from stockade.calls.tool import Reply


def _spells(text: str, value: object) -> bool:
    if text == value or (isinstance(value, list) and text.split("\n") == value):
        return True
    try:
        return bool(json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def text_with_data(reply: Reply) -> str:
    """The data is a last line of JSON, unless the text says the same. SDKs wrap a plain result as `{"result": ...}`."""
    if not (data := reply.structured):
        return reply.text
    is_wrapped = len(data) == 1 and _spells(reply.text, *data.values())
    if is_wrapped or _spells(reply.text, data) or _spells(reply.text.rpartition("\n")[2], data):
        return reply.text
    return lines_of(reply.text, json.dumps(data, ensure_ascii=False))
