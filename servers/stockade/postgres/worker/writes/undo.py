"""Takes writes back, all in one transaction. A row that someone has changed since is left, and named."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from stockade.calls.tool import Failure
from stockade.postgres.connection import SqlError, set_local
from stockade.postgres.history import records
from stockade.postgres.history.records import (
    VERSION,
    Image,
    Layout,
    Outcome,
    Record,
    Row,
    Rows,
    StoredWrite,
    Summary,
    Undo,
)
from stockade.postgres.worker.queries import Call
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.writes import counts, shapes
from stockade.postgres.worker.writes.capture import kind_of
from stockade.postgres.worker.writes.committing import commit, was_aborted
from stockade.postgres.worker.writes.restoring import Restorer
from stockade.postgres.worker.writes.shapes import Shape
from stockade.postgres.worker.writes.undo_history import UndoHistory
from stockade_policy.tables import Relation

_ORPHAN = "the row that it referred to was left"
_WAITED = ("57014", "55P03")


class _OneWrite:
    def __init__(self, session: Session, write: StoredWrite, past: UndoHistory, outcome: Outcome) -> None:
        self._session = session
        self._write = write
        self._layouts = write.rows.layouts
        self._rows = write.rows.rows
        self._past = past
        self._outcome = outcome
        self._shapes: dict[int, Shape] = {}
        self._leaders = [self._leader(number) for number in range(len(self._rows))]
        self.left: dict[int, str] = {}
        self._due: dict[int, Image | None] = {}  # the rows that are as the write left them, and what they are now
        self._restorer = Restorer(session, write.rows, self._shapes, self._due)
        self._groups: dict[int, list[int]] = defaultdict(list)  # by their leader
        for number, leader in enumerate(self._leaders):
            self._groups[leader].append(number)

    def take_back(self) -> Record | None:
        self._compare()
        self._restore()
        self._report()
        return self._record() if self._restorer.done else None

    def obstacles(self, assigned: frozenset[str]) -> Iterator[str]:
        """Yield why `take_back` would fail, trying all rows at once.

        After an update, a trigger may overwrite columns that the statement did not set, such as `updated_at`.
        """
        self._compare()
        for number in self.left:
            yield f"the writer cannot find {self.naming(number)} again"
        if self._attempt(self._due_leaders()):
            yield "a trial shows that a trigger, a constraint or the writer's rights would stop the undo"
        for number, now in self._restorer.done.items():
            for column in self._restorer.differences(number, now):
                if column in assigned or self._rows[number].after is None:
                    yield f"a trigger would overwrite {column} in {self.naming(number)}"

    def _compare(self) -> None:
        self._session.connection.run([set_local("TimeZone", self._write.rows.time_zone)])
        for table, layout in enumerate(self._layouts):
            numbers = [n for n, row in enumerate(self._rows) if row.table == table and (row.before or row.after)]
            if problem := self._find_table(table, layout):
                self.left |= dict.fromkeys(numbers, problem)
            elif layout.key:
                self._compare_by_key(table, numbers)
            else:
                self._compare_by_value(table, numbers)

    def _find_table(self, table: int, layout: Layout) -> str:
        place = (layout.schema, layout.name)
        found = self._session.tables([place]).get(place)
        if not found:
            return "its table is no longer there"
        shape = shapes.of(self._session, found.relation)
        if not shape.is_readable or (found.access.row_filter and not found.view):
            return f"the writer cannot read its table now. Try {self._session.login.repair_command}"
        if gone := sorted(set(layout.columns) - set(found.offered) - {VERSION}):
            return f"its column {gone[0]} is no longer there, or is hidden now"
        self._shapes[table] = shape
        return ""

    def _newer_columns(self, table: int) -> tuple[str, ...]:
        shape = self._shapes[table]
        return tuple(column for column in shape.settable(shape.layout) if column not in self._layouts[table].columns)

    def _has_newer_value(self, table: int, image: Image) -> bool:
        """Return whether a column that was added since has been given a value. `image` ends in those columns."""
        values = image[len(self._layouts[table].columns) :]
        fillers = self._shapes[table].fillers
        return any(value != fillers[column] for column, value in zip(self._newer_columns(table), values, strict=True))

    def _compare_by_key(self, table: int, numbers: list[int]) -> None:
        layout = self._layouts[table]
        width = len(layout.columns)
        newer = self._newer_columns(table)
        rows = [self._rows[number] for number in numbers]
        at_new_key = self._restorer.present(table, [row.after or row.before or () for row in rows], newer)
        at_old_key = self._restorer.present(table, [row.before or row.after or () for row in rows])
        for number, row, found, old in zip(numbers, rows, at_new_key, at_old_key, strict=True):
            now = found[0][:width] if found else None
            if row.before is None and found and self._has_newer_value(table, found[0]):
                self.left[number] = "it has a value in a column that was added since"
            elif row.before != row.after and self._past.same(layout, now, row.after):
                self._due[number] = now
            elif not self._past.same(layout, old[0] if old else None, row.before):
                taken = "another row has its key now" if row.after is None else "it was changed since"
                self.left[number] = taken if found else "it was deleted since, or has another key"

    def _compare_by_value(self, table: int, numbers: list[int]) -> None:
        """Find the rows to restore in a table with no key, where rows with the same values can only be counted."""
        twins = defaultdict(list)
        restored = self._past.restored(self._write.number)
        for number in numbers:
            if number not in restored:
                twins[self._rows[number].after].append(number)
        self._due |= dict.fromkeys(twins.pop(None, ()))
        layout = self._layouts[table]
        present = self._restorer.present(table, [after or () for after in twins], self._newer_columns(table))
        for (after, group), found in zip(twins.items(), present, strict=True):
            images = (image[: len(layout.columns)] for image in found)
            unchanged = [image for image in images if self._past.same(layout, image, after)]
            if any(self._has_newer_value(table, image) for image in found):
                unchanged = []  # a delete could not tell that twin from the others
            self._due |= zip(group, unchanged, strict=False)
            self.left |= dict.fromkeys(group[len(unchanged) :], "it was changed or deleted since")

    def _leader(self, number: int) -> int:
        """Return the row whose restoring also restores this one, by a cascade. That may be the row itself."""
        while self._rows[number].follows:
            number = self._rows[number].cause
        return number

    def _due_leaders(self) -> list[int]:
        return [number for number in sorted(self._due) if self._leaders[number] == number]

    def _attempt(self, leaders: list[int]) -> str:
        return self._restorer.attempt(sorted(n for leader in leaders for n in self._groups[leader] if n in self._due))

    def _in_halves(self, leaders: list[int], problems: dict[int, str]) -> None:
        """Restore the rows all at once or, if that fails, each half in turn. Add the failures to `problems`."""
        for number in leaders:
            if self._leaders[self._rows[number].cause] in problems and self._rows[number].cause >= 0:
                problems[number] = _ORPHAN
        leaders = [number for number in leaders if number not in problems]
        if not leaders:
            return
        problem = self._attempt(leaders)
        if problem and len(leaders) == 1:
            problems[leaders[0]] = problem
        elif problem:
            self._in_halves(leaders[: len(leaders) // 2], problems)
            self._in_halves(leaders[len(leaders) // 2 :], problems)

    def _restore(self) -> None:
        for number in list(self.left):
            if self._leaders[number] in self._due:
                self.left[self._leaders[number]] = "a row that would follow it back was changed since"
                del self._due[self._leaders[number]]
        for number in sorted(self._due):
            if self._rows[number].cause in self.left:
                self.left[number] = _ORPHAN
                del self._due[number]
        waiting = self._due_leaders()
        while True:  # retry for as long as restoring one row makes way for another
            problems: dict[int, str] = {}
            self._in_halves(waiting, problems)
            if len(problems) in (0, len(waiting)):
                break
            # Try the other order, which rows need whose unique positions were all shifted.
            waiting = [number for number in reversed(waiting) if number in problems]
        for number in self._due:
            if self._leaders[number] in problems:
                self.left[number] = problems[self._leaders[number]]

    def naming(self, number: int) -> str:
        row = self._rows[number]
        return self._layouts[row.table].naming(row.after or row.before or ())

    def _report(self) -> None:
        self._outcome.left |= {self.naming(number): why for number, why in self.left.items()}
        for number, now in self._restorer.done.items():
            row = self._rows[number]
            layout = self._layouts[row.table]
            self._outcome.restored.append(records.described(layout, Row(row.table, self._due[number], now)))
            if self._outcome.left.get(self.naming(number), "").startswith("it is back"):  # by a newer write's undo
                del self._outcome.left[self.naming(number)]
            if columns := self._restorer.differences(number, now):
                why = "which the writer may not overrule"
                self._outcome.left[self.naming(number)] = (
                    f"it is back, but a trigger has set {', '.join(columns)}, {why}"
                )
        self._outcome.staying += self._staying()

    def _staying(self) -> Iterator[str]:
        for table, count in (+self._restorer.by_triggers).items():
            yield f"{count} inserted by a trigger in {table}, during the undo"

    def _record(self) -> Record:
        """Return the undo's own record. Its rows keep their indexes, since `cause` refers to them."""
        done = self._restorer.done
        rows = [Row(row.table, None, None, row.cause, row.follows) for row in self._rows]
        totals: dict[Relation, Counter[str]] = defaultdict(Counter)
        irreversible = ""
        for number, now in done.items():
            row, aim = rows[number], self._rows[number].before
            row.before = self._due[number]
            row.after = now
            row.aimed = aim if aim != now else None
            shape = self._shapes[row.table]
            totals[shape.table.relation][kind_of(row)] += 1
            if now is None and not shape.is_whole:
                irreversible = f"it deletes rows of {shape.table}, whose hidden columns cannot be kept"
        for row in rows:
            row.cause = row.cause if row.follows else -1
        transaction = self._session.fetch("SELECT txid_current() AS id")[0]["id"]
        summary = Summary("", [], counts.named(totals), list(self._staying()), irreversible)
        return Record(summary, replace(self._write.rows, rows=rows, transaction=transaction), self._write.number)


def rehearse(session: Session, rows: Rows, assigned: frozenset[str]) -> list[str]:
    """Try the undo inside the write's own transaction, and roll it back. Return the first obstacle, if there is one."""
    session.connection.run([("SAVEPOINT rehearsal", ())])
    found = list(islice(_OneWrite(session, StoredWrite(0, rows), UndoHistory([]), Outcome()).obstacles(assigned), 1))
    session.connection.run([("ROLLBACK TO rehearsal", ())])
    return found


def _take_back_all(session: Session, undo: Undo) -> Outcome:
    outcome = Outcome()
    past = UndoHistory(undo.undoes)
    made = []
    with session.writing([]):
        here = [kept for kept in (*undo.writes, *undo.later_undos) if kept.rows.database == session.login.database]
        # Stockade may have been killed between storing a record and the commit.
        aborted = {kept.number for kept in here if was_aborted(session, kept.rows.transaction)}
        outcome.never_committed = sorted(aborted)
        for kept in undo.later_undos:
            if kept.number not in aborted:
                past.add(kept)
        for write in undo.writes:
            if not write.rows.rows or write.number in aborted:
                continue
            if write.rows.database != session.login.database:
                outcome.left[f"the rows in {write.rows.layouts[0]}"] = "another database is at that address now"
            elif record := _OneWrite(session, write, past, outcome).take_back():
                made.append(record)
                outcome.is_final |= bool(record.summary.irreversible)
                past.add(StoredWrite(-len(made), record.rows, write.number))  # it has no number yet
        session.write([])
        if undo.act:
            commit(session, made)
    return outcome


def take_back(call: Call, undo: Undo) -> Outcome:
    session = call.session
    try:
        return session.attempt(lambda: _take_back_all(session, undo))
    except SqlError as error:
        if error.state in _WAITED:
            raise Failure("It took too long. Another session may have locked one of the rows. Try again.") from None
        raise
