"""Telling the model and the log what the relay refused a program."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stockade.calls.text import lines_of
from stockade.calls.tool import Reply, Unreached
from stockade_policy import scalars
from stockade_sandbox.network_access import ungranted

_LOCAL_URL = re.compile(r"\w+://(localhost|127\.0\.0\.1):(\d{1,5})\b")


def local_trouble(values: Iterable[object], network: Sequence[str]) -> list[str]:
    """The relay never hears of these: a program looks for them on its sandbox's own loopback."""
    granted = {port for text in network for host, port in scalars.endpoints(text) if host in ("localhost", "127.0.0.1")}
    urls = filter(None, (_LOCAL_URL.match(value) for value in values if isinstance(value, str)))
    return [f"{url[1]}:{url[2]} is not granted" for url in urls if int(url[2]) not in granted][:1]


def with_trouble(reply: Reply, trouble: Sequence[str], owner: str) -> Reply:
    """`owner` is the policy's key that holds `network`."""
    if not trouble:
        return reply
    rule = f"{owner}.network"
    key = f" ({rule})" if any("granted" in line for line in trouble) else ""
    notice = lines_of(reply.notice, f"The network relay refused: {'; '.join(trouble)}{key}.")
    endpoints = ungranted(trouble)
    return replace(reply, notice=notice, unreached=Unreached(rule, endpoints) if endpoints else None)
