"""Finds the rows that a write has changed, before it is committed.

The statement returns its own rows. Their old values, and the rows that foreign keys reach, come from a second
connection: the write has locked them, so that one sees exactly what they were. The database's counts then tell
whether these are all.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stockade.postgres.history.records import Image, Layout, Row, Rows
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.writes import counts, shapes
from stockade.postgres.worker.writes.shapes import Shape
from stockade_policy import tables
from stockade_policy.tables import ForeignKey, Relation

MAX_SCANNED_PAGES = 20_000  # of a table in which rows are looked for without a key


def kind_of(row: Row) -> str:
    if row.before is None:
        return "inserted"
    return "deleted" if row.after is None else "updated"


class Capture:
    def __init__(self, session: Session, totals: dict[Relation, Counter[str]]) -> None:
        self._session = session
        self._totals = totals
        self._shapes: list[Shape] = []
        self._known: dict[tuple[int, Image], int] = {}  # from a table and an old image to its row
        self._repeats = Counter[Relation]()  # updates of a row that two foreign keys reach
        # Each foreign key that has been followed, with the row that it was followed from.
        self._followed: set[tuple[ForeignKey, int]] = set()
        self.rows = Rows()

    @property
    def has_repeats(self) -> bool:
        return self._repeats.total() > 0

    def _table(self, shape: Shape, layout: Layout | None = None) -> int:
        if shape not in self._shapes:
            self._shapes.append(shape)
            self.rows.layouts.append(layout or shape.layout)
        return self._shapes.index(shape)

    def _add(self, row: Row) -> int:
        if row.before is not None:
            self._known[row.table, row.before] = len(self.rows.rows)
        self.rows.rows.append(row)
        return len(self.rows.rows) - 1

    def start(self, shape: Shape, kind: str, returned: list[Image], old_keys: list[Image], *, keeps_keys: bool) -> None:
        """Capture the statement's own rows, and follow their cascades.

        `kind` is what the statement does to its own rows. An upsert counts as an update.
        """
        layout = shape.layout
        updates = self._totals.get(counts.root_table(self._session, shape.table.relation), Counter())["updated"]
        before: dict[int, Image] = {}
        if kind == "updated" and updates and layout.key and keeps_keys:
            keys = old_keys or [layout.pick(image, layout.key) for image in returned]
            before = dict(self._select_old_rows(shape, shape.matching(layout.key), keys))
        may_be_new = shape.is_table and len(before) >= updates  # an upsert's rows may have been inserted
        lacks_before = kind == "updated" and len(before) < len(returned) and not may_be_new
        table = self._table(shape, replace(layout, lacks_before=lacks_before))
        added = [
            self._add(Row(table, image, None) if kind == "deleted" else Row(table, before.get(number), image))
            for number, image in enumerate(returned)
        ]
        waiting = [added] if added else []
        while waiting:
            waiting += filter(None, self._cascades(waiting.pop(0)))

    def _select_old_rows(self, shape: Shape, condition: str, given: Sequence[Image]) -> list[tuple[int, Image]]:
        most = sum(each.total() for each in self._totals.values())
        step = shape.select(shape.layout.columns, condition, given, f"LIMIT {most + 1}")
        return shapes.selected(self._session, self._session.run_on_observer(step))

    def _cascades(self, parents: list[int]) -> Iterator[list[int]]:
        """For each foreign key that refers to these rows of one table, yield the rows that it has changed."""
        parent = self._shapes[self.rows.rows[parents[0]].table]
        for key in self._session.login.foreign_keys:
            if key.referenced_table != parent.table.oid:
                continue
            if not set(key.referenced_columns) <= set(parent.layout.columns):
                continue
            for relation in self._session.objects.relations([key.table]):
                if counts.root_table(self._session, relation) in self._totals:
                    child = shapes.of(self._session, self._listed_as(relation))
                    causes = [
                        number for number in parents if _triggers_cascade(key, parent.layout, self.rows.rows[number])
                    ]
                    causes = [number for number in causes if (key, number) not in self._followed]
                    self._followed.update((key, number) for number in causes)
                    if causes and child.is_readable and set(key.columns) <= set(child.layout.columns):
                        yield self._children(key, parent, child, causes)

    def _listed_as(self, relation: Relation) -> Relation:
        """Return the relation, or this partition's parent, that the policy lists and the writer has rights on."""
        lineage = counts.lineage(self._session, relation)
        return next((each for each in lineage if tables.may_be_affected(self._session.setup.database, each)), relation)

    def _children(self, key: ForeignKey, parent: Shape, child: Shape, causes: list[int]) -> list[int]:
        rows = self.rows.rows
        old_values = [parent.layout.pick(rows[cause].before or (), key.referenced_columns) for cause in causes]
        condition = child.matching(key.columns, [parent.types[column] for column in key.referenced_columns])
        if child.table.oid != key.table:
            condition += f" AND t.tableoid IN (SELECT relid FROM pg_catalog.pg_partition_tree({key.table}::oid))"
        table = self._table(child)
        found = self._select_old_rows(child, condition, old_values)
        # Looked up before any row is added, since two equal rows are not one row reached twice..
        known = {image: self._known.get((table, image)) for _, image in found}
        reached = []
        updated = []
        for index, image in found:
            cause = rows[causes[index]]
            number = known[image]
            if number is None:
                number = self._add(Row(table, image, image, causes[index]))
            elif rows[number].after is None:
                if key.on_delete == "update":
                    self._repeats[counts.root_table(self._session, child.table.relation)] += 1
                continue
            else:
                self._repeats[counts.root_table(self._session, child.table.relation)] += 1
            row = rows[number]
            earlier = row.after
            if cause.after is None and key.on_delete == "delete":
                row.after = None
            else:
                if cause.after is not None and key.copies_updates:
                    if known[image] is None or row.follows > 0:
                        row.follows += 1
                    new = dict(zip(key.columns, parent.layout.pick(cause.after, key.referenced_columns), strict=True))
                    row.after = tuple(new.get(*pair) for pair in zip(child.layout.columns, earlier or (), strict=True))
                updated.append(row)
            if known[image] is None or row.after != earlier:
                reached.append(number)
        self._read_again(child, table, updated)
        return reached

    def _read_again(self, shape: Shape, table: int, rows: list[Row]) -> None:
        layout = shape.layout
        if rows and not layout.key:
            self.rows.layouts[table] = replace(layout, lacks_before=True)
        elif rows:
            keys = [layout.pick(row.after or (), layout.key) for row in rows]
            (result,) = self._session.connection.run([shape.select(layout.columns, shape.matching(layout.key), keys)])
            present = dict(shapes.selected(self._session, result))
            for number, row in enumerate(rows):
                row.after = present.get(number)

    def by_shape(self) -> Iterator[tuple[Shape, Layout, list[Row]]]:
        for table, shape in enumerate(self._shapes):
            if rows := [row for row in self.rows.rows if row.table == table]:
                yield shape, self.rows.layouts[table], rows

    def incomplete(self) -> Iterator[Relation]:
        """Yield the tables in which the captured rows do not add up to the database's counts."""
        captured = self._captured()
        for table in dict.fromkeys([*self._totals, *captured]):
            ours, theirs = captured[table], self._totals.get(table, Counter())
            agrees = ours["deleted"] == theirs["deleted"] and ours["inserted"] <= theirs["inserted"]
            if not agrees or not 0 <= theirs["updated"] - ours["updated"] <= self._repeats[table]:
                yield table

    def by_triggers(self) -> dict[Relation, int]:
        """Return, for each table, how many more rows were inserted than were captured. Triggers inserted those."""
        captured = self._captured()
        return {table: counted["inserted"] - captured[table]["inserted"] for table, counted in self._totals.items()}

    def add_old_rows(self, transaction: int) -> bool:
        """Add the old rows of a write that cannot be undone, for the person to see. Return whether all were found.

        To the second connection, each row that the write has changed bears the write's transaction as its `xmax`.
        """
        unpaired = {
            counts.root_table(self._session, s.table.relation)
            for s, layout, _ in self.by_shape()
            if layout.lacks_before
        }
        are_all = True
        for table in sorted(unpaired.union(self.incomplete()) & self._totals.keys(), key=str):
            shape = shapes.of(self._session, table)
            changed = self._totals[table]["updated"] + self._totals[table]["deleted"]
            found = []
            if changed and shape.is_readable and shape.has_places and shape.pages <= MAX_SCANNED_PAGES:
                found = self._select_old_rows(shape, "t.xmax = (j.r->>0)::xid", [(str(transaction % 2**32),)])
            are_all &= len(found) >= changed
            self.rows.layouts.append(replace(shape.layout, lacks_after=True))
            self.rows.rows += [Row(len(self.rows.layouts) - 1, image, None) for _, image in found]
        return are_all

    def _captured(self) -> dict[Relation, Counter[str]]:
        found: dict[Relation, Counter[str]] = defaultdict(Counter)
        roots = [counts.root_table(self._session, shape.table.relation) for shape in self._shapes]
        for row in self.rows.rows:
            if row.table < len(roots):  # leaves out the rows from `add_old_rows`
                found[roots[row.table]][kind_of(row)] += 1
        return found


def _triggers_cascade(key: ForeignKey, layout: Layout, row: Row) -> bool:
    if row.before is None:
        return False
    if row.after is None:
        return key.on_delete != "nothing"
    is_changed = layout.pick(row.before, key.referenced_columns) != layout.pick(row.after, key.referenced_columns)
    return is_changed and key.on_update != "nothing"
