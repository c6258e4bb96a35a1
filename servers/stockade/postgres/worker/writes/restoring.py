"""Puts the rows of one write back, inside the undo's transaction."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from psycopg.pq.abc import PGresult

from stockade.calls.tool import Failure
from stockade.postgres.connection import SqlError, Step, set_local, texts
from stockade.postgres.history.records import VERSION, Image, Layout, Row, Rows
from stockade.postgres.sql import quoted
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.writes import counts, shapes
from stockade.postgres.worker.writes.capture import kind_of
from stockade.postgres.worker.writes.shapes import Shape, as_parameter, given_rows
from stockade_policy.tables import Relation

_Part = tuple[Callable[[str], str], list[Image]]  # a statement, made from the SQL for its rows, and those rows

_OPPOSITE = {"inserted": "deleted", "updated": "updated", "deleted": "inserted"}
_SAVEPOINT: Step = ("SAVEPOINT restoring", ())
_RELEASE: Step = ("RELEASE restoring", ())
_BACK: Step = ("ROLLBACK TO restoring", ())


class Restorer:
    def __init__(self, session: Session, rows: Rows, by_table: dict[int, Shape], due: dict[int, Image | None]) -> None:
        self._session = session
        self._layouts = rows.layouts
        self._rows = rows.rows
        self._shapes = by_table
        self._due = due  # the rows to restore, each with its present image
        self.done: dict[int, Image | None] = {}  # the restored rows, each with its new image
        self.by_triggers = Counter[Relation]()  # how many rows triggers have inserted, by table

    def present(self, table: int, images: list[Image], more: tuple[str, ...] = ()) -> list[list[Image]]:
        """For each image, lock and return the rows that have its key, or else all its values, newest first."""
        shape, layout = self._shapes[table], self._layouts[table]
        by = layout.key or tuple(shape.settable(layout))
        condition = shape.matching(by) if layout.key else shape.same_text(by)
        lock = "FOR UPDATE OF t" if "UPDATE" in shape.rights else ""
        wanted = [layout.pick(image, by) for image in images]
        distinct = list(dict.fromkeys(wanted))
        found: dict[Image, list[Image]] = {values: [] for values in distinct}
        if distinct:
            (result,) = self._run([shape.select(layout.columns + more, condition, distinct, lock)])
            for number, image in shapes.selected(self._session, result):
                found[distinct[number]].append(image)
        if VERSION in layout.columns:  # it is the last column
            for twins in found.values():
                twins.sort(key=lambda image: -int(image[len(layout.columns) - 1] or 0))
        return [found[values] for values in wanted]

    def _run(self, steps: list[Step]) -> list[PGresult]:
        return self._session.connection.run(steps)

    def attempt(self, numbers: list[int]) -> str:
        """Restore all of these rows, or none. Return why that failed, or an empty string."""
        self._run([_SAVEPOINT])
        try:
            steps = [("SET CONSTRAINTS ALL DEFERRED", ()), counts.BEFORE, *self._statements(numbers), *counts.AFTER]
            _, before, *_, after = self._run(steps)
            by_triggers = self._require_no_others(counts.between(self._session, before, after), numbers)
            done = self._read_back(numbers)
            if differing := [n for n in numbers if self.differences(n, done[n])]:
                done = self._without_triggers(differing, lambda: self._read_back(numbers)) or done
        except Failure as failure:
            self._run([_BACK, _RELEASE])
            return failure.message if isinstance(failure, SqlError) else str(failure)
        self._run([_RELEASE])
        self.done |= done
        self.by_triggers += by_triggers
        return ""

    def _by_table(self, numbers: list[int], *kinds: str) -> dict[int, list[int]]:
        found = defaultdict(list)
        for number in numbers:
            if kind_of(self._rows[number]) in kinds:
                found[self._rows[number].table].append(number)
        return found

    def _statements(self, numbers: list[int]) -> Iterator[Step]:
        rows = self._rows
        # Each kind goes as one statement, so that rows which refer to each other can go or come together.
        deletes = []
        for table, group in self._by_table(numbers, "inserted").items():
            deletes += _deletes(self._shapes[table], self._layouts[table], [self._due[n] or () for n in group])
        inserts = [
            (_insert(self._shapes[table], self._layouts[table]), [rows[n].before or () for n in group])
            for table, group in self._by_table(numbers, "deleted").items()
        ]
        yield from map(_as_one, filter(None, (deletes, inserts)))
        for table, group in self._by_table([n for n in numbers if not rows[n].follows], "updated").items():
            yield from _update(self._shapes[table], self._layouts[table], [rows[n] for n in group])

    def _require_no_others(self, effect: counts.Effect, numbers: list[int]) -> Counter[Relation]:
        """Fail if the undo changed other rows, as a delete that cascades to newer rows would.

        Return how many rows triggers have inserted.
        """
        expected: dict[Relation, Counter[str]] = defaultdict(Counter)
        for number in numbers:
            row = self._rows[number]
            table = counts.root_table(self._session, self._shapes[row.table].table.relation)
            is_idle = kind_of(row) == "updated" and not self.differences(number, row.after)  # no statement is sent
            expected[table][_OPPOSITE[kind_of(row)]] += row.follows or (0 if is_idle else 1)
        inserted = Counter[Relation]()
        totals = counts.by_root_table(self._session, effect)
        if any(totals[table]["deleted"] < wanted["deleted"] for table, wanted in expected.items()):
            raise Failure("a trigger has kept it from being deleted")
        for table, counted in totals.items():
            beyond = counted - expected[table]
            if beyond["updated"] or beyond["deleted"]:
                raise Failure(f"that would also change other rows of {table}")
            inserted[table] = beyond["inserted"]
        if effect.uncounted:
            raise Failure(f"a trigger would also empty or alter {effect.uncounted[0]}")
        return inserted

    def _read_back(self, numbers: list[int]) -> dict[int, Image | None]:
        done: dict[int, Image | None] = dict.fromkeys(numbers)
        for table, group in self._by_table(numbers, "updated", "deleted").items():
            present = self.present(table, [self._rows[number].before or () for number in group])
            for number, found in zip(group, present, strict=True):
                if not found:
                    raise Failure("a trigger or a foreign key has kept it from coming back as it was")
                done[number] = found[0]
        return done

    def differences(self, number: int, now: Image | None) -> list[str]:
        row = self._rows[number]
        if now is None or row.before is None:
            return []
        layout = self._layouts[row.table]
        then, present = layout.values(row.before), layout.values(now)
        return [column for column in self._shapes[row.table].settable(layout) if then[column] != present[column]]

    def _without_triggers(
        self, numbers: list[int], read_back: Callable[[], dict[int, Image | None]]
    ) -> dict[int, Image | None]:
        """Set back what a trigger overwrote, such as `updated_at`, with triggers off.

        The columns of foreign keys are left alone, since their constraints would go unchecked.
        """
        if not self._session.login.may_silence_triggers:
            return {}
        now = read_back()
        steps = [set_local("session_replication_role", "replica")]
        for table, group in self._by_table(numbers, "updated", "deleted").items():
            rows = [Row(table, self._rows[number].before, now[number]) for number in group]
            steps += _update(self._shapes[table], self._layouts[table], rows, self._shapes[table].linked)
        self._run([*steps, set_local("session_replication_role", "origin")])
        return read_back()


def _as_one(parts: list[_Part]) -> Step:
    ctes = ", ".join(f"t{n} AS ({sql(given_rows(n))})" for n, (sql, _) in enumerate(parts, 1))
    return f"WITH {ctes} SELECT", texts(*(as_parameter(images) for _, images in parts))


def _insert(shape: Shape, layout: Layout) -> Callable[[str], str]:
    columns = shape.settable(layout)
    values = ", ".join(shape.value(column, layout.columns.index(column)) for column in columns)
    into = f"INSERT INTO {shape.source} ({', '.join(map(quoted, columns))}) OVERRIDING SYSTEM VALUE"
    return lambda given: f"{into} SELECT {values} FROM {given}"


def _update(shape: Shape, layout: Layout, rows: list[Row], spared: frozenset[str] = frozenset()) -> Iterator[Step]:
    pairs = [(layout.values(row.before or ()), layout.values(row.after or ())) for row in rows]
    columns = [column for column in shape.settable(layout) if column not in spared]
    if changed := [column for column in columns if any(old[column] != new[column] for old, new in pairs)]:
        sets = ", ".join(f"{quoted(c)} = {shape.value(c, place)}" for place, c in enumerate(changed, len(layout.key)))
        pairs = [(old, new) for old, new in pairs if any(old[column] != new[column] for column in changed)]
        given = [(*(new[column] for column in layout.key), *(old[column] for column in changed)) for old, new in pairs]
        sql = f"UPDATE {shape.source} t SET {sets} FROM {given_rows(1)} WHERE {shape.matching(layout.key)}"
        yield sql, texts(as_parameter(given))


def _deletes(shape: Shape, layout: Layout, images: list[Image]) -> list[_Part]:
    delete = f"DELETE FROM {shape.source} t"
    columns = layout.key or tuple(column for column in layout.columns if column not in shape.generated)
    wanted = [layout.pick(image, columns) for image in images]
    condition = shape.matching(columns) if layout.key else shape.same_text(columns)
    if layout.key or not shape.has_places:
        return [(lambda given: f"{delete} USING {given} WHERE {condition}", wanted)]

    def only_so_many(given: str) -> str:
        """Return SQL that deletes only as many equal rows as were inserted. That number ends each given row."""
        twins = "SELECT t.tableoid, t.ctid, row_number() OVER (PARTITION BY j.n) <= (j.r->>-1)::int AS goes"
        twins += f" FROM {given} JOIN {shape.source} t ON {condition}"
        return f"{delete} WHERE (tableoid, ctid) IN (SELECT p.tableoid, p.ctid FROM ({twins}) p WHERE goes)"

    return [(only_so_many, [(*image, str(count)) for image, count in Counter(wanted).items()])]
