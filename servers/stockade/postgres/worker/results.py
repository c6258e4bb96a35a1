"""PostgreSQL's text to JSON, with nothing rounded or shifted."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

from msgspec import Raw, defstruct
from msgspec.json import encode
from psycopg.pq.abc import PGresult

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import fit
from stockade.postgres.sql import oid_array
from stockade.postgres.worker import type_oids as types
from stockade.postgres.worker.session import Session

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


def _boolean(data: bytes) -> bool:
    return data == b"t"


# By the type's oid.
_SCALARS: dict[int, Convert] = {
    types.BOOL: _boolean,
    types.TIMESTAMP: _timestamp,
    types.TIMESTAMPTZ: _timestamptz,
    **dict.fromkeys((types.FLOAT4, types.FLOAT8), _float),
    **dict.fromkeys((types.INT2, types.INT4, types.OID, types.JSON, types.JSONB), Raw),
    # Common types that stay text. Listing them saves a look-up.
    **dict.fromkeys((types.NAME, types.TEXT, types.BPCHAR, types.VARCHAR, types.BYTEA, types.UUID), bytes.decode),
    **dict.fromkeys((types.INT8, types.NUMERIC, types.DATE, types.TIME, types.INTERVAL), bytes.decode),
}


def _converter(row: dict[str, Any]) -> Convert:
    """Return the converter for the type that a row of `TYPES` describes."""
    if row["element"] is None:
        return bytes.decode
    element = _SCALARS.get(row["element"], bytes.decode)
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


def _distinct(names: Sequence[str]) -> Iterator[str]:
    """Yield the names without repeats: a second `id` becomes `id_2`, a third `id_3`, and so on."""
    taken = set(names)
    seen: dict[str, int] = {}
    for name in names:
        if name not in seen:
            seen[name] = 1
            yield name
            continue
        other = name
        while other in taken:
            seen[name] += 1
            other = f"{name}_{seen[name]}"
        taken.add(other)
        yield other


def names_of(session: Session, result: PGresult, columns: Iterable[int]) -> list[str]:
    codec = session.connection.codec
    return list(_distinct([(result.fname(column) or b"").decode(codec) for column in columns]))


@lru_cache(maxsize=100)
def _row_type(names: tuple[str, ...]) -> Callable[..., object]:
    """Return a constructor for rows. A Struct is made and encoded several times faster than a dictionary."""
    if any(re.search(r'["\\\x00-\x1f]', name) for name in names):  # a Struct's field cannot have such a name
        return lambda *values: dict(zip(names, values, strict=True))
    fields = {f"c{number}": name for number, name in enumerate(names)}
    return defstruct("Row", list(fields), rename=fields, gc=False)


def converters(session: Session, oids: Sequence[int]) -> list[Convert]:
    if unknown := set(oids) - _SCALARS.keys() - session.types.keys():
        session.types |= {row["oid"]: _converter(row) for row in session.fetch(TYPES, oid_array(unknown))}
    return [_SCALARS.get(oid) or session.types.get(oid, bytes.decode) for oid in oids]


def _lines(session: Session, result: PGresult, rows: range, ours: Collection[int]) -> list[bytes]:
    numbers = [number for number in range(result.nfields) if number not in ours]
    last = result.nfields - 1
    kept: Sequence[int] = rows
    if ours and rows and result.get_value(rows[-1], last) is None:  # the cap's column is NULL in rows that it emptied
        kept = [row for row in rows if result.get_value(row, last) is not None]
    names = names_of(session, result, numbers)
    codec = session.connection.codec
    columns = []
    for number, convert in zip(numbers, converters(session, list(map(result.ftype, numbers))), strict=True):
        texts: Iterable[bytes | None] = map(result.get_value, kept, repeat(number))
        if codec != "utf-8":
            texts = (text and text.decode(codec).encode() for text in texts)
        columns.append([None if text is None else convert(text) for text in texts])
    if not columns:
        return [b"{}"] * len(kept)
    return list(map(encode, map(_row_type(tuple(names)), *columns)))


def as_json(
    session: Session, result: PGresult, rows: range, ours: Collection[int], *, spare: int = 0
) -> tuple[str, int]:
    """Return as many rows as a reply holds, as JSON, and their number.

    `ours` are the columns that Stockade added, which are left out. If there are any, the last is the size cap's.
    """
    room = MAX_REPLY_CHARS.get() - spare - len("[]")
    lines = _lines(session, result, rows, ours)
    text = b",\n".join(lines).decode()
    if len(text) > room:
        shown, _ = fit((f"{line.decode()}," for line in lines), room)
        lines = lines[: len(shown)]
        text = b",\n".join(lines).decode()
    return f"[{text}]", len(lines)
