"""What the person is asked about a call."""

import hashlib
from typing import Any

import msgspec

from stockade.calls.text import one_line

PATIENCE_SECONDS = 600.0
MAX_SHOWN = 2000  # of one argument


def describe(tool: str, arguments: dict[str, Any]) -> str:
    lines = [f"Allow this call of {tool}?"]
    for name, value in arguments.items():
        text = msgspec.json.encode(value).decode()
        if len(text) > MAX_SHOWN:
            text = f"{text[:MAX_SHOWN]}... and {len(text) - MAX_SHOWN} more characters, not shown"
        lines.append(one_line(f"{name}: {text}"))
    return "\n".join(lines)


def digest(call: object) -> bytes:
    """Binds an answer, or an idempotency key, to one call."""
    return hashlib.sha256(msgspec.json.encode(call, order="sorted")).digest()
