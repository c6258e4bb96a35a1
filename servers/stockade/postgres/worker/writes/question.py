"""The question that the person is asked about a write. Its text identifies one effect, so a yes approves no other.

Some new values, such as a sequence's or the time, differ on each run. The question names their columns instead.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from stockade.calls.questions import quoted, unambiguous
from stockade.calls.text import one_line
from stockade.postgres.history import records
from stockade.postgres.history.records import VERSION, Layout, Record, Row

SHOWN_ROWS = 10
MAX_LINE = 2000  # of a row, which only illustrates the statement

_VARYING = "New values that differ on each run, and are not shown: "
_MINUTE = len("2024-01-31 10:00")


def _in_order(record: Record) -> list[Row]:
    """Return the rows in an order that is the same on each run. New rows stay in the order of their insertion."""
    return sorted(record.rows.rows, key=lambda row: (row.table, repr(row.before)))


def _new_values(record: Record) -> dict[str, dict[int, str | None]]:
    """Return the values that the write sets, by column and then by the number of the row."""
    found: dict[str, dict[int, str | None]] = {}
    for number, row in enumerate(_in_order(record), 1):
        if not row.after:
            continue
        layout = record.rows.layouts[row.table]
        old = layout.values(row.before) if row.before else {}
        for column, value in layout.values(row.after).items():
            if column not in old or old[column] != value:
                found.setdefault(f"{layout}.{column}", {})[number] = value
    return found


def varying(first: Record, second: Record, now: str) -> list[str]:
    """Compare two trials, and return the labels of the values that differ on each run.

    A time in the current minute counts too: in whole seconds it may be the same in both trials, and differ later.
    """
    earlier = _new_values(first)
    found = []
    for column, values in _new_values(second).items():
        numbers = [
            number
            for number, value in values.items()
            if value != earlier.get(column, {}).get(number) or (value or "").startswith(now[:_MINUTE])
        ]
        found += [column] if len(numbers) == len(values) else [f"{column} in row {number}" for number in numbers]
    return found


def varying_in(questions: Sequence[str]) -> list[str]:
    lines = (line for question in questions for line in question.split("\n") if line.startswith(_VARYING))
    return [column for line in lines for column in json.loads(line.removeprefix(_VARYING))]


def _without_varying(layout: Layout, row: Row, number: int, varies: Collection[str]) -> Row:
    """Return the row with `?` in place of each new value that differs on each run."""
    if row.after is None:
        return row
    after: list[str | None] = []
    for column, value in zip(layout.columns, row.after, strict=True):
        label = f"{layout}.{column}"
        is_masked = column == VERSION or label in varies or f"{label} in row {number}" in varies
        after.append("?" if is_masked else value)
    return replace(row, after=tuple(after))


def _shortened(text: str) -> str:
    more = len(text) - MAX_LINE
    return one_line(text if more <= 0 else f"{text[:MAX_LINE]}... and {more} more characters, not shown")


def _lines(database: str, record: Record, varies: list[str]) -> Iterator[str]:
    summary = record.summary
    yield one_line(f"Allow this write to the database {database}?")
    yield from quoted("sql", summary.statement)
    if summary.parameters:
        yield f"params: {unambiguous(json.dumps(summary.parameters, ensure_ascii=False))}"
    if summary.irreversible:
        yield one_line(f"It cannot be undone: {summary.irreversible}.")
    yield from map(one_line, list(records.count_lines(summary.counts)) or ["It changes no row."])
    layouts = record.rows.layouts
    masks = set(varies)
    rows = [_without_varying(layouts[row.table], row, number, masks) for number, row in enumerate(_in_order(record), 1)]
    yield from (_shortened(f"  {records.described(layouts[row.table], row)}") for row in rows[:SHOWN_ROWS])
    if len(rows) > SHOWN_ROWS:
        yield f"  and {len(rows) - SHOWN_ROWS} more"
    if not summary.is_all_seen:
        yield "Some of its rows or values cannot be read, so a yes holds for any others in their place."
    if varies:
        yield _VARYING + json.dumps(varies)
    everything = [(str(layouts[row.table]), row.before, row.after) for row in rows]
    yield f"Fingerprint of its rows: {hashlib.sha256(json.dumps(everything).encode()).hexdigest()[:32]}"


def text(database: str, record: Record, varies: list[str]) -> str:
    return "\n".join(_lines(database, record, varies))
