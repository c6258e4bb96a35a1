"""The comment on a role that `stockade role` has made, and the names that it gives.

The comment is `_WORDS` and a `Mark` as JSON. In format 1 it is `_WORDS` alone. Roles of formats 1 and 2 have views for
hidden columns as well as for row filters.
"""

import hashlib
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stockade_policy.tables import Matched

Ask = Callable[..., list[Any]]  # SQL and its parameters, to rows

FORMAT: Literal[3] = 3
_WORDS = "Made by stockade role."
_ROLE = "SELECT coalesce(shobj_description(oid, 'pg_authid'), '') AS comment FROM pg_roles WHERE rolname = $1"


class Mark(Struct, frozen=True):
    format: Literal[1, 2, 3] = FORMAT
    matched: Matched = {}  # by these, a migration is told from a misspelt rule
    left_out: list[int] = []  # the relations that the administrator could not grant

    @property
    def has_views_for_hidden_columns(self) -> bool:
        return self.format in (1, 2)

    @property
    def comment(self) -> str:
        return f"{_WORDS} {msgspec.json.encode(self).decode()}"


def exists(ask: Ask, role: str) -> bool:
    return bool(ask(_ROLE, role))


def of_role(ask: Ask, role: str) -> Mark | None:
    comment = "".join(row["comment"] for row in ask(_ROLE, role))
    if comment == _WORDS:
        return Mark(format=1)
    if not comment.startswith(_WORDS):
        return None
    try:
        return msgspec.json.decode(comment.removeprefix(_WORDS), type=Mark)
    except msgspec.DecodeError:
        return None


def shortened(name: str) -> str:
    """PostgreSQL would cut a long name, and two could then become one."""
    data = name.encode()
    if len(data) < 64:
        return name
    return f"{data[:50].decode(errors='ignore')}_{hashlib.sha256(data).hexdigest()[:12]}"


def routing_suffix(given: str, role: str) -> str:
    """What a pooler takes off the user's name, such as Supabase's `.PROJECT`. `role` is the name that arrives."""
    return given.removeprefix(role) if given.startswith(role) else ""


def usual_name(database: str) -> str:
    return shortened(f"stockade_{database}")
