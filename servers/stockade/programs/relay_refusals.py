"""Telling the model and the log what the relay refused a program."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stockade.calls.text import lines_of
from stockade.calls.tool import Reply, Unreached
from stockade_policy import scalars
from stockade_sandbox.network_access import ungranted

_LOCAL_URL = re.compile(r"\w+://(localhost|127\.0\.0\.1):(\d{1,5})\b")


def localhost_refusals(values: Iterable[object], network: Sequence[str]) -> list[str]:
    """Return a refusal for the first localhost URL among `values` whose port is not granted.

    The relay never sees such a connection, since the program tries it on its sandbox's own loopback.
    """
    granted = {port for text in network for host, port in scalars.endpoints(text) if host in ("localhost", "127.0.0.1")}
    for value in values:
        url = _LOCAL_URL.match(value) if isinstance(value, str) else None
        if url and int(url[2]) not in granted:
            return [f"{url[1]}:{url[2]} is not granted"]
    return []


def with_relay_refusals(reply: Reply, trouble: Sequence[str], owner: str) -> Reply:
    """Return `reply` with a notice of the relay's refusals. `owner` is the policy key that holds `network`."""
    if not trouble:
        return reply
    rule = f"{owner}.network"
    key = f" ({rule})" if any("granted" in line for line in trouble) else ""
    notice = lines_of(reply.notice, f"The network relay refused: {'; '.join(trouble)}{key}.")
    endpoints = ungranted(trouble)
    return replace(reply, notice=notice, unreached=Unreached(rule, endpoints) if endpoints else None)
