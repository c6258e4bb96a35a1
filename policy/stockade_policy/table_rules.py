"""How table rules are written, which is all that the monitor needs of them. Workers apply them with `tables.py`."""

import re
from functools import cache

from stockade_policy.model import Database
from stockade_policy.scalars import BadValue

_PART = r'"(?:[^"]|"")+"|[^."]+'


@cache
def parts(pattern: str, count: int) -> tuple[str, ...]:
    """Split a dotted name into `count` parts, or one fewer if the schema is left out."""
    found = tuple(re.findall(_PART, pattern))
    if ".".join(found) != pattern or len(found) not in (count - 1, count):
        example = "public.users.email" if count == 3 else "public.users"
        raise BadValue(f"'{pattern}' is not a name of {count} parts", f"Write it like {example}; * matches any part.")
    return found


def has_rules(database: Database) -> bool:
    return database.tables is not None or bool(database.hide_tables or database.hide_columns or database.row_filters)
