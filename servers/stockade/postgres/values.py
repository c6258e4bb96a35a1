"""PostgreSQL's text to JSON, with nothing rounded or shifted."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from stockade.calls.tool import Failure

Convert = Callable[[bytes], Any]

TYPES = """
SELECT t.oid::int8, CASE WHEN t.typcategory = 'A' THEN coalesce(nullif(e.typbasetype, 0), e.oid)::int8 END AS element,
    e.typdelim AS delimiter
FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem WHERE t.oid = ANY ($1::oid[])
"""


def _float(data: bytes) -> object:
    return Raw(data) if data[-1:].isdigit() else data.decode()


def _timestamp(data: bytes) -> str:
    return data.decode().replace(" ", "T", 1)


def _timestamptz(data: bytes) -> str:
    text = data.decode().replace(" ", "T", 1)
    return f"{text}:00" if text[-3] in "+-" else text


SCALARS: dict[int, Convert] = {
    16: b"t".__eq__, 21: Raw, 23: Raw, 26: Raw, 700: _float, 701: _float, 114: Raw, 3802: Raw,
    1114: _timestamp, 1184: _timestamptz,
    **dict.fromkeys((17, 19, 20, 25, 1042, 1043, 1082, 1083, 1186, 1700, 2950), bytes.decode),
}  # fmt: skip


def converter(row: dict[str, Any]) -> Convert:
    """For a row of `TYPES`."""
    if row["element"] is None:
        return bytes.decode
    element = SCALARS.get(row["element"], bytes.decode)
    tokens = re.compile(rb'"((?:[^"\\]|\\.)*)"|([{}])|([^{}%b]+)' % re.escape(row["delimiter"].encode()), re.DOTALL)

    def array(data: bytes) -> object:
        if not data.startswith(b"{"):  # it has bounds of its own, which JSON would lose
            return data.decode()
        stack: list[list[object]] = [[]]
        for quoted, bracket, plain in tokens.findall(data):
            if bracket == b"{":
                stack.append([])
            elif bracket:
                done = stack.pop()
                stack[-1].append(done)
            else:
                text = plain or re.sub(rb"\\(.)", rb"\1", quoted, flags=re.DOTALL)
                stack[-1].append(None if plain == b"NULL" else element(text))
        return stack[0][0]

    return array


def distinct(names: Sequence[str]) -> Iterator[str]:
    """A repeated column becomes `id_2`, `id_3` and so on."""
    taken, seen = set(names), dict[str, int]()
    for name in names:
        if name not in seen:
            seen[name] = 1
            yield name
            continue
        while (other := f"{name}_{seen[name] + 1}") in taken:
            seen[name] += 1
        taken.add(other)
        yield other


def as_text(value: object, nested: bool = False) -> str | None:
    """A parameter. A list becomes an array, and an object JSON."""
    if isinstance(value, list):
        return "{" + ",".join(as_text(item, nested=True) or "NULL" for item in value) + "}"
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if "\0" in text:
        raise Failure("PostgreSQL cannot take a NUL character in a parameter.")
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"' if nested else text


def lines(names: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    return [encode(dict(zip(names, row))).decode() for row in rows]  # noqa: B905 (the keyword doubles its time)
