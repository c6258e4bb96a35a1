"""What the person is asked about a call."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from stockade.calls.questions import MAX_QUESTION, quoted, unambiguous

ANSWER_SECONDS = 600.0  # how long the person has to answer through the client, and how long a yes stays good


def describe(tool: str, arguments: dict[str, Any]) -> str:
    """Return a question that shows every argument in full. It is cut only once it is too long to be asked at all."""
    lines = [f"Allow this call of {tool}?"]
    length = 0
    for line in (line for name, value in arguments.items() for line in _lines(_label(name), value)):
        lines.append(line)
        length += len(line) + 1
        if length > MAX_QUESTION:
            break
    return "\n".join(lines)


def _label(name: str) -> str:
    """Quote an unusual name. A third party's argument can have any name, including one that poses as our text."""
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name)


def _is_one_line(value: object) -> bool:
    return not isinstance(value, dict | list) and not (isinstance(value, str) and "\n" in value)


def _lines(label: str, value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from quoted(label, value)
    elif isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _lines(f"{label}.{_label(name)}", item)
    elif isinstance(value, list) and not all(map(_is_one_line, value)):
        for index, item in enumerate(value):
            yield from _lines(f"{label}[{index}]", item)
    else:
        yield f"{label}: {unambiguous(json.dumps(value, ensure_ascii=False))}"


def digest(call: object) -> bytes:
    """Return a hash that binds an answer, or an idempotency key, to one call."""
    return hashlib.sha256(msgspec.json.encode(call, order="sorted")).digest()
