"""Takes writes back, all in one transaction. A row that someone has changed since is left, and named."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from stockade.calls.arguments import Packed
from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Failure, Reply
from stockade.postgres.connection import SqlError, set_local
from stockade.postgres.history import records
from stockade.postgres.history.records import VERSION, Image, Layout, Outcome, Record, Row, Rows, Summary, Undo, Undoing
from stockade.postgres.worker.queries import Call
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.writes import counts, shapes
from stockade.postgres.worker.writes.capture import kind_of
from stockade.postgres.worker.writes.committing import commit, was_aborted
from stockade.postgres.worker.writes.restoring import Restoring
from stockade.postgres.worker.writes.shapes import Shape
from stockade_policy.tables import Relation

_WAITED = ("57014", "55P03")


class _Likeness:
    """An undo can leave a row a little different from its aim, and it then still counts as the same."""

    def __init__(self, undos: list[Rows]) -> None:
        self._aims: dict[tuple[str, Image], Image] = {}
        for rows in undos:
            self.learn(rows)

    def learn(self, undo: Rows) -> None:
        self._aims |= {
            (str(undo.layouts[row.table]), row.after): row.aimed for row in undo.rows if row.aimed and row.after
        }

    def _origin(self, layout: Layout, image: Image) -> Image:
        seen = {image}
        while (aim := self._aims.get((str(layout), image))) and aim not in seen:
            seen.add(image := aim)
        return image

    def same(self, layout: Layout, first: Image | None, second: Image | None) -> bool:
        if first is None or second is None:
            return first is second
        return self._origin(layout, first) == self._origin(layout, second)


class _OneWrite:
    def __init__(self, session: Session, write: Undoing, likeness: _Likeness, outcome: Outcome) -> None:
        self._session = session
        self._write = write
        self._layouts = write.rows.layouts
        self._rows = write.rows.rows
        self._likeness = likeness
        self._outcome = outcome
        self._shapes: dict[int, Shape] = {}
        self._restoring = Restoring(session, write.rows, self._shapes)
        self._leaders = [self._leader(number) for number in range(len(self._rows))]
        self.left: dict[int, str] = {}
        self._due: dict[int, Image | None] = {}  # the rows that are as the write left them, and what they are now

    def take_back(self) -> Record | None:
        if not self._rows:
            return None
        if was_aborted(self._session, self._write.rows.transaction):
            self._outcome.left[f"a write to {self._layouts[0]}"] = "the database says that it was never committed"
            return None
        self._session.connection.run([set_local("TimeZone", self._write.rows.time_zone)])
        for table, layout in enumerate(self._layouts):
            numbers = [n for n, row in enumerate(self._rows) if row.table == table and (row.before or row.after)]
            if problem := self._find_table(table, layout):
                self.left |= dict.fromkeys(numbers, problem)
            elif layout.key:
                self._compare_by_key(table, numbers)
            else:
                self._compare_by_value(table, numbers)
        self._restore()
        self._report()
        return self._record() if self._restoring.done else None

    def _find_table(self, table: int, layout: Layout) -> str:
        place = (layout.schema, layout.name)
        found = self._session.tables([place]).get(place)
        if not found:
            return "its table is no longer there"
        shape = shapes.of(self._session, found.relation)
        if not shape.is_readable or (found.access.row_filter and not found.view):
            return f"the writer cannot read its table now. Try {self._session.login.mend}"
        if gone := sorted(set(layout.columns) - set(found.offered) - {VERSION}):
            return f"its column {gone[0]} is no longer there, or is hidden now"
        self._shapes[table] = shape
        return ""

    def _newer_columns(self, table: int) -> tuple[str, ...]:
        shape = self._shapes[table]
        return tuple(column for column in shape.settable(shape.layout) if column not in self._layouts[table].columns)

    def _has_newer_value(self, table: int, image: Image) -> bool:
        """`image` ends in the newer columns."""
        values = image[len(self._layouts[table].columns) :]
        fillers = self._shapes[table].fillers
        return any(value != fillers[column] for column, value in zip(self._newer_columns(table), values, strict=True))

    def _compare_by_key(self, table: int, numbers: list[int]) -> None:
        layout = self._layouts[table]
        width = len(layout.columns)
        newer = self._newer_columns(table)
        rows = [self._rows[number] for number in numbers]
        at_new_key = self._restoring.present(table, [row.after or row.before or () for row in rows], newer)
        at_old_key = self._restoring.present(table, [row.before or row.after or () for row in rows])
        for number, row, found, old in zip(numbers, rows, at_new_key, at_old_key, strict=True):
            now = found[0][:width] if found else None
            if row.before is None and found and self._has_newer_value(table, found[0]):
                self.left[number] = "it has a value in a column that was added since"
            elif row.before != row.after and self._likeness.same(layout, now, row.after):
                self._due[number] = now
            elif not self._likeness.same(layout, old[0] if old else None, row.before):
                taken = "another row has its key now" if row.after is None else "it was changed since"
                self.left[number] = taken if found else "it was deleted since, or has another key"

    def _compare_by_value(self, table: int, numbers: list[int]) -> None:
        """Without a key, rows with the same values can only be counted."""
        twins = defaultdict(list)
        for number in numbers:
            if number not in self._write.restored:
                twins[self._rows[number].after].append(number)
        self._due |= dict.fromkeys(twins.pop(None, ()))
        layout = self._layouts[table]
        present = self._restoring.present(table, [after or () for after in twins], self._newer_columns(table))
        for (after, group), found in zip(twins.items(), present, strict=True):
            unchanged = sum(self._likeness.same(layout, image[: len(layout.columns)], after) for image in found)
            if (unchanged < len(found) and VERSION in layout.columns) or any(
                self._has_newer_value(table, image) for image in found
            ):
                unchanged = 0  # a delete could not tell the changed twin from the others
            self._due |= dict.fromkeys(group[:unchanged], after)
            self.left |= dict.fromkeys(group[unchanged:], "it was changed or deleted since")

    def _leader(self, number: int) -> int:
        """The row with which this one goes back."""
        while self._rows[number].follows:
            number = self._rows[number].cause
        return number

    def _attempt(self, leaders: list[int]) -> str:
        chosen = set(leaders)
        group = [n for n, row in enumerate(self._rows) if self._leaders[n] in chosen and row.table in self._shapes]
        return self._restoring.attempt([n for n in group if n in self._due], [n for n in group if n not in self._due])

    def _restore(self) -> None:
        """All at once. If that fails, a row at a time, for as long as one makes way for another."""
        for number in sorted(self._due):
            if self._rows[number].cause in self.left:
                self.left[number] = "the row that it referred to was left"
                del self._due[number]
        waiting = [number for number in sorted(self._due) if self._leaders[number] == number]
        if not waiting or not self._attempt(waiting):
            return
        problems: dict[int, str] = {}
        while len(problems) != len(waiting):
            waiting = list(problems) or waiting
            problems = {}
            for number in waiting:
                is_orphan = self._rows[number].cause in problems
                if problem := "the row that it referred to was left" if is_orphan else self._attempt([number]):
                    problems[number] = problem
            if not problems:
                return
        self.left |= {number: problems[leader] for number in self._due if (leader := self._leaders[number]) in problems}

    def naming(self, number: int) -> str:
        row = self._rows[number]
        return self._layouts[row.table].naming(row.after or row.before or ())

    def _report(self) -> None:
        for number, why in self.left.items():
            has_followed = self._leaders[number] in self._restoring.done
            self._outcome.left[self.naming(number)] = (
                f"{why}, so only its foreign key went back" if has_followed else why
            )
        for number, now in self._restoring.done.items():
            row = self._rows[number]
            layout = self._layouts[row.table]
            self._outcome.restored.append(records.described(layout, Row(row.table, self._due[number], now)))
            if columns := self._restoring.differences(number, now):
                why = "which the writer may not overrule"
                self._outcome.left[self.naming(number)] = (
                    f"it is back, but a trigger has set {', '.join(columns)}, {why}"
                )
        self._outcome.staying += self._staying()

    def _staying(self) -> Iterator[str]:
        for table, count in (+self._restoring.by_triggers).items():
            yield f"{count} inserted by a trigger in {table}, during the undo"

    def _record(self) -> Record:
        """Its rows keep their places, by which a row knows its cause."""
        done = self._restoring.done
        rows = [Row(row.table, None, None, row.cause, row.follows) for row in self._rows]
        totals: dict[Relation, Counter[str]] = defaultdict(Counter)
        irreversible = ""
        for number, now in done.items():
            row, aim = rows[number], self._rows[number].before
            row.before, row.after, row.aimed = self._due[number], now, aim if aim != now else None
            shape = self._shapes[row.table]
            totals[shape.table.relation][kind_of(row)] += 1
            if now is None and not shape.is_whole:
                irreversible = f"it deletes rows of {shape.table}, whose hidden columns cannot be kept"
        for row in rows:
            row.cause = row.cause if row.follows else -1
        transaction = self._session.ask("SELECT txid_current() AS id")[0]["id"]
        summary = Summary("", [], counts.named(totals), list(self._staying()), irreversible)
        return Record(summary, Rows(self._layouts, rows, self._write.rows.time_zone, transaction), self._write.number)


def rehearse(session: Session, rows: Rows) -> list[str]:
    """In a write's own transaction, and with no effect. Gives the rows that would be left."""
    session.connection.run([("SAVEPOINT rehearsal", ())])
    write = _OneWrite(session, Undoing(0, rows), _Likeness([]), Outcome())
    write.take_back()
    session.connection.run([("ROLLBACK TO rehearsal", ())])
    return list(map(write.naming, write.left))


def take_back(call: Call, arguments: Packed) -> Reply:
    session = call.session
    undo = unpack(arguments.data, Undo)

    def attempt() -> Outcome:
        outcome = Outcome()
        likeness = _Likeness(undo.earlier_undos)
        made = []
        with session.writing([]):
            for write in undo.writes:
                if record := _OneWrite(session, write, likeness, outcome).take_back():
                    likeness.learn(record.rows)
                    made.append(record)
            session.write([])
            if undo.act:
                commit(session, made)
        return outcome

    try:
        return Reply(data=pack(session.attempt(attempt)))
    except SqlError as error:
        if error.state in _WAITED:
            raise Failure("It took too long. Another session may have locked one of the rows. Try again.") from None
        raise
