"""What the person is asked about a write. Its words stand for one effect, so a yes holds for no other.

Some new values, such as a sequence's or the time, differ on each run. The question names their columns instead.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.postgres.history import records
from stockade.postgres.history.records import VERSION, Layout, Record, Row

SHOWN_ROWS = 10
MAX_LINE = 2000

_VARYING = "New values that differ on each run, and are not shown: "
_MINUTE = len("2024-01-31 10:00")


def _new_values(record: Record) -> dict[str, Counter[str | None]]:
    found: dict[str, Counter[str | None]] = {}
    for row in record.rows.rows:
        layout = record.rows.layouts[row.table]
        old = layout.values(row.before) if row.before else {}
        for column, value in layout.values(row.after).items() if row.after else ():
            if column not in old or old[column] != value:
                found.setdefault(f"{layout}.{column}", Counter())[value] += 1
    return found


def varying(first: Record, second: Record, now: str) -> list[str]:
    """By two trials. A time in whole seconds may be the same in both, and differ later."""
    earlier = _new_values(first)
    return sorted(
        column
        for column, values in _new_values(second).items()
        if values != earlier.get(column) or any((value or "").startswith(now[:_MINUTE]) for value in values)
    )


def varying_in(questions: Sequence[str]) -> list[str]:
    lines = (line for question in questions for line in question.split("\n") if line.startswith(_VARYING))
    return [column for line in lines for column in json.loads(line.removeprefix(_VARYING))]


def _steady(layout: Layout, row: Row, varies: Collection[str]) -> Row:
    if row.after is None:
        return row
    pairs = zip(layout.columns, row.after, strict=True)
    return replace(row, after=tuple("?" if c == VERSION or f"{layout}.{c}" in varies else value for c, value in pairs))


def _cut(text: str) -> str:
    more = len(text) - MAX_LINE
    return one_line(text if more <= 0 else f"{text[:MAX_LINE]}... and {more} more characters, not shown")


def _lines(database: str, record: Record, varies: list[str]) -> Iterator[str]:
    summary = record.summary
    yield _cut(f"Allow this write to the database {database}?")
    yield _cut(f"sql: {' '.join(summary.statement.split())}")
    if summary.parameters:
        yield _cut(f"params: {json.dumps(summary.parameters, ensure_ascii=False)}")
    if summary.irreversible:
        yield _cut(f"It cannot be undone: {summary.irreversible}.")
    yield from map(_cut, list(records.counted(summary.counts)) or ["It changes no row."])
    layouts = record.rows.layouts
    rows = [_steady(layouts[row.table], row, varies) for row in record.rows.rows]
    rows.sort(key=lambda row: (row.table, repr((row.before, row.after))))
    yield from (_cut(f"  {records.described(layouts[row.table], row)}") for row in rows[:SHOWN_ROWS])
    if len(rows) > SHOWN_ROWS:
        yield f"  and {len(rows) - SHOWN_ROWS} more"
    if varies:
        yield _VARYING + json.dumps(varies)
    everything = [(str(layouts[row.table]), row.before, row.after) for row in rows]
    yield f"Fingerprint of all its rows: {hashlib.sha256(json.dumps(everything).encode()).hexdigest()[:32]}"


def text(database: str, record: Record, varies: list[str]) -> str:
    return "\n".join(_lines(database, record, varies))
