"""The size of a reply. A client cuts or replaces one that is too large for it, and the notice is lost with the rest."""

from contextvars import ContextVar
from typing import NamedTuple

import msgspec

from stockade_policy.model import Limits
from stockade_policy.policy import Policy

# The characters that the reply to the running call may have, in the monitor and in a worker.
ROOM = ContextVar[int]("room", default=Limits().output_chars)


class Size(NamedTuple):
    chars: int
    weight: int | None = None  # the most that the client takes whole


# By the name that the client gives. `chars` leaves room for the escapes of ordinary text.
_CLIENTS = {
    "claude-code": Size(40_000, 49_000),
    "codex-mcp-client": Size(9_000, 11_500),
    "gemini-cli-mcp-client": Size(30_000, 39_000),
}


def size_for(policy: Policy, client: str) -> Size:
    own = Size(policy.document.limits.output_chars)
    fitted = own if policy.sets_output_chars else _CLIENTS.get(client, own)
    return fitted if fitted.chars <= own.chars else Size(own.chars, fitted.weight)  # a ceiling may have lowered it


def weight(value: object) -> int:
    """Its bytes as JSON, which is how clients show `structuredContent`."""
    return len(msgspec.json.encode(value))


def fitting(text: str, most_weight: int) -> int:
    """About how many characters from the start of the text stay within a weight."""
    chars = len(text)
    while chars and (found := weight(text[:chars])) > most_weight:
        chars = chars * most_weight // found
    return chars
