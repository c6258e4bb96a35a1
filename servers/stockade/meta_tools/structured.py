"""A third party's `structuredContent` in the text that a script gets."""

import json

from stockade.calls.text import lines_of
from stockade.calls.tool import Reply


def _says_the_same(text: str, value: object) -> bool:
    if text == value or (isinstance(value, list) and text.split("\n") == value):
        return True
    try:
        return bool(json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def text_with_data(reply: Reply) -> str:
    """Return the text, with the data as a last line of JSON unless the text already says the same.

    SDKs wrap a plain result as `{"result": ...}`, so a lone value is compared too.
    """
    if not (data := reply.structured):
        return reply.text
    is_wrapped = len(data) == 1 and _says_the_same(reply.text, *data.values())
    if is_wrapped or _says_the_same(reply.text, data) or _says_the_same(reply.text.rpartition("\n")[2], data):
        return reply.text
    return lines_of(reply.text, json.dumps(data, ensure_ascii=False))
