"""What is kept of a write to a database. The worker makes it, and the monitor stores it."""

import json
from collections.abc import Iterator, Mapping

from msgspec import Struct

from stockade.calls.step import Step

Image = tuple[str | None, ...]  # a row's values, as PostgreSQL prints them
Counts = dict[str, dict[str, int]]  # by table, and then by `inserted`, `updated` or `deleted`

VERSION = "xmin"  # this system column shows whether hidden columns have changed, and tells equal rows apart
MAX_BYTES = 32 << 20  # of one write's rows
MAX_SHOWN = 200  # how many characters of a value are shown


class Layout(Struct, frozen=True):
    """The table and the columns that a set of row images belongs to."""

    schema: str
    name: str
    columns: tuple[str, ...]
    key: tuple[str, ...]
    # Of a write that cannot be undone:
    lacks_before: bool = False  # its rows were updated, and their old values are not known
    lacks_after: bool = False  # its rows were updated or deleted, and what became of them is not known

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"

    def values(self, image: Image) -> dict[str, str | None]:
        return {name: value for name, value in zip(self.columns, image, strict=True) if name != VERSION}

    def pick(self, image: Image, columns: tuple[str, ...]) -> Image:
        return tuple(image[self.columns.index(column)] for column in columns)

    def naming(self, image: Image) -> str:
        values = self.values(image)
        return f"{self} ({_listed({name: values[name] for name in self.key or list(values)[:3]})})"


class Row(Struct, array_like=True):
    table: int  # an index into the layouts
    before: Image | None
    after: Image | None
    cause: int = -1  # the earlier row whose foreign key carried the change here
    follows: int = 0  # how many ON UPDATE CASCADE keys changed it; if any, it is undone together with its cause
    aimed: Image | None = None  # in an undo: what `after` was to be, if it came out otherwise


class Rows(Struct):
    layouts: list[Layout] = []
    rows: list[Row] = []
    time_zone: str = ""  # in which they were printed
    transaction: int = 0
    database: str = ""  # identifies the database, whatever its address


class Summary(Struct):
    statement: str
    parameters: list[str | None]
    counts: Counts
    staying: list[str] = []  # the effects that no undo takes back
    irreversible: str = ""  # why the write cannot be undone, if it cannot
    is_all_seen: bool = True  # whether the record shows what the write did to every row


class Record(Struct):
    summary: Summary
    rows: Rows
    undoes: int = 0  # a write's number


class StoredWrite(Struct, frozen=True):
    """A write or an undo in the history."""

    number: int
    rows: Rows
    undoes: int = 0


class Undo(Struct, frozen=True):
    writes: list[StoredWrite]  # newest first
    later_undos: list[StoredWrite]  # every undo since the oldest of those writes
    undoes: list[tuple[int, int]]  # each undo in the history, and what it takes back
    act: bool


class Outcome(Struct):
    restored: list[str] = []
    left: dict[str, str] = {}  # the rows that were not restored, each with the reason
    staying: list[str] = []
    is_final: bool = False  # the undo cannot itself be undone
    never_committed: list[int] = []  # numbers in the history


def _value(text: str | None) -> str:
    if text is None:
        return "NULL"
    shown = text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}... ({len(text)} characters)"
    return shown if shown.replace(".", "").lstrip("-").isdecimal() else json.dumps(shown, ensure_ascii=False)


def _listed(values: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name}={_value(value)}" for name, value in values.items())


def count_lines(counts: Counts) -> Iterator[str]:
    for table, kinds in counts.items():
        yield f"{table}: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}"


def described(layout: Layout, row: Row) -> str:
    """Describe the row's change for a person."""
    if row.before is None:
        verb = "new row of" if layout.lacks_before else "insert"
        return f"{verb} {layout}: {_listed(layout.values(row.after or ()))}"
    if row.after is None:
        return f"{'old row of' if layout.lacks_after else 'delete'} {layout}: {_listed(layout.values(row.before))}"
    before, after = layout.values(row.before), layout.values(row.after)
    changes = [f"{name}: {_value(before[name])} -> {_value(new)}" for name, new in after.items() if new != before[name]]
    return f"update {layout.naming(row.before)}: {', '.join(changes) or 'no value changes'}"


TAKE_BACK = Step("undo writes", Undo, Outcome, "destroys")
