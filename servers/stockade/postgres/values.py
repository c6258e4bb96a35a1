"""A JSON value as the text of a statement's parameter."""

import json

from stockade.calls.tool import Failure


def as_text(value: object, nested: bool = False) -> str | None:
    """Return the value as a parameter's text. A list becomes an array, and an object becomes JSON."""
    if isinstance(value, list):
        return "{" + ",".join(as_text(item, nested=True) or "NULL" for item in value) + "}"
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if "\0" in text:
        raise Failure("PostgreSQL cannot take a NUL character in a parameter.")
    if nested:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return text
