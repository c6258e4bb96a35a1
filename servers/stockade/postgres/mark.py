"""The comment that marks a role as made by `stockade role`, and the names that the command gives to roles.

The comment is `_WORDS` and a `Mark` as JSON. In format 1 it is `_WORDS` alone. Roles of formats 1 and 2 have views for
hidden columns as well as for row filters.
"""

import hashlib
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stockade_policy.tables import Matched

Fetch = Callable[..., list[Any]]  # runs SQL with its parameters, and returns the rows

FORMAT: Literal[3] = 3
_MAX_NAME_BYTES = 63
_WORDS = "Made by stockade role."
_ROLE = "SELECT coalesce(shobj_description(oid, 'pg_authid'), '') AS comment FROM pg_roles WHERE rolname = $1"


class Mark(Struct, frozen=True):
    format: Literal[1, 2, 3] = FORMAT
    matched: Matched = {}  # what the rules matched then, which tells a later migration from a misspelt rule
    left_out: list[int] = []  # the relations that the administrator could not grant

    @property
    def has_views_for_hidden_columns(self) -> bool:
        return self.format in (1, 2)

    @property
    def comment(self) -> str:
        return f"{_WORDS} {msgspec.json.encode(self).decode()}"


def exists(fetch: Fetch, role: str) -> bool:
    return bool(fetch(_ROLE, role))


def of_role(fetch: Fetch, role: str) -> Mark | None:
    comment = "".join(row["comment"] for row in fetch(_ROLE, role))
    if comment == _WORDS:
        return Mark(format=1)
    if not comment.startswith(_WORDS):
        return None
    try:
        return msgspec.json.decode(comment.removeprefix(_WORDS), type=Mark)
    except msgspec.DecodeError:
        return None


def shortened(name: str) -> str:
    """Return a name within PostgreSQL's limit, ending in a hash if cut. Two long names could otherwise become one."""
    data = name.encode()
    if len(data) <= _MAX_NAME_BYTES:
        return name
    return f"{data[:50].decode(errors='ignore')}_{hashlib.sha256(data).hexdigest()[:12]}"


def routing_suffix(given: str, role: str) -> str:
    """Return what a pooler strips from the `given` user name to get `role`, such as Supabase's `.PROJECT`."""
    return given.removeprefix(role) if given.startswith(role) else ""


def usual_name(database: str) -> str:
    return shortened(f"stockade_{database}")
