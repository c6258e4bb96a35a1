"""Limits on the size of a reply.

A client cuts or replaces a reply that is too large for it, and our notice is lost too.
"""

from contextvars import ContextVar

import msgspec
from msgspec import Struct

from stockade_policy.model import Limits
from stockade_policy.policy import Policy

# The characters that the reply to the running call may have, in the monitor and in a worker.
MAX_REPLY_CHARS = ContextVar[int]("room", default=Limits().output_chars)

_MAX_ESCAPE_BYTES = 6  # no character takes more in JSON


class Size(Struct, frozen=True):
    chars: int
    weight: int | None = None  # the most bytes of JSON that the client accepts without cutting


# By the name that the client gives. `chars` leaves room for the escapes of ordinary text.
_CLIENTS = {
    "claude-code": Size(40_000, 49_000),
    "codex-mcp-client": Size(9_000, 11_500),
    "gemini-cli-mcp-client": Size(30_000, 39_000),
}


def size_for(policy: Policy, client: str) -> Size:
    from_policy = Size(policy.document.limits.output_chars)
    fitted = from_policy if policy.sets_output_chars else _CLIENTS.get(client, from_policy)
    if fitted.chars > from_policy.chars:  # a ceiling may have lowered the policy's default
        return Size(from_policy.chars, fitted.weight)
    return fitted


def json_bytes(value: object) -> int:
    """Return the value's size in bytes as JSON, which is how clients show `structuredContent`."""
    return len(msgspec.json.encode(value))


def fitting_chars(text: str, most_weight: int) -> int:
    """Return roughly how many leading characters of the text fit into `most_weight` bytes of JSON."""
    chars = len(text)
    if _MAX_ESCAPE_BYTES * chars + len('""') <= most_weight:
        return chars
    while chars and (found := json_bytes(text[:chars])) > most_weight:
        chars = chars * most_weight // found
    return chars
