"""Random writes. None uses the key of a filtered row, since a taken key is a known exception."""

from exact.drafting import MIGRATED, Draft
from exact.values import constant

INSERTS = {
    "INSERT": (
        "INSERT INTO {a.table} AS a ({w.names}) {w.overriding} VALUES ({w.row}), ({w.row})",
        "INSERT INTO {a.table} AS a (id, name) {w.overriding} VALUES ({w.taken_key}, DEFAULT)",
        "INSERT INTO {a.table} AS a (id, {w.settable}) {w.overriding} VALUES ({w.new_key}, NULL)",
    ),
    "positional INSERT": (
        "INSERT INTO {a.table} AS a {w.overriding} VALUES ({w.whole_row})",
        "INSERT INTO {a.table} AS a {w.overriding} VALUES ({w.whole_row}), ({w.whole_row})",
    ),
    "INSERT of defaults": (
        "INSERT INTO {a.table} AS a DEFAULT VALUES",
        "INSERT INTO {a.table} AS a (id, name, qty) VALUES (DEFAULT, DEFAULT, 1), (DEFAULT, 'oak', DEFAULT)",
    ),
    "INSERT from a query": (
        "INSERT INTO {a.table} AS a (id, name) {w.overriding}"
        " SELECT {w.new_key}, left(b::text, 20) FROM {b.table} b WHERE b.id = 4",
        "INSERT INTO {a.table} AS a {w.overriding} SELECT * FROM {a.table} WHERE false",
    ),
}
UPSERTS = {
    "upsert": tuple(
        "INSERT INTO {a.table} AS a (id, name) {w.overriding} VALUES ({w.taken_key}, 'oak'), ({w.new_key}, 'yew')"
        " ON CONFLICT " + action
        for action in (
            "DO NOTHING",
            "(id) DO UPDATE SET {w.assignment}",
            "(id) DO UPDATE SET name = excluded.name, {w.other} = DEFAULT WHERE {a.where}",
            "(id) DO UPDATE SET name = left(to_jsonb(a)::text, 30)",
            "(id) DO UPDATE SET name = md5(excluded::text)",
        )
    )
}
UPDATES = {
    "UPDATE": (
        "UPDATE {a.table} a SET {w.assignment} WHERE {a.where}",
        "UPDATE {a.table} AS a SET {w.assignment} WHERE {a.where}",
        "UPDATE {a.only} a SET {w.assignment} WHERE {a.where}",
        "UPDATE {a.table} a SET name = left(a.{a.column}::text, 20) WHERE {a.where}",
        "UPDATE {a.table} a SET name = md5(a::text) WHERE {a.where}",
    ),
    "UPDATE to DEFAULT": (
        "UPDATE {a.table} a SET {w.settable} = DEFAULT WHERE {a.where}",
        "UPDATE {a.table} a SET (name, {w.other}) = (DEFAULT, DEFAULT) WHERE {a.where}",
        "UPDATE {a.table} a SET (name, {w.other}) = ROW('oak', DEFAULT) WHERE {a.where}",
    ),
    "UPDATE FROM": (
        "UPDATE {a.table} a SET name = b.name FROM {b.table} b WHERE b.id = a.id + 2 AND {b.where}",
        "UPDATE {a.table} a SET name = md5(b::text) FROM {b.table} b WHERE b.id = a.id AND {a.where}",
    ),
    "UPDATE of the key": ("UPDATE {a.table} a SET id = {w.moved_key} WHERE {a.where}",),
}
DELETES = {
    "DELETE": ("DELETE FROM {a.table} a WHERE a.id = {w.some_key}", "DELETE FROM {a.only} a WHERE a.qty = {d.number}"),
    "DELETE USING": ("DELETE FROM {a.table} a USING {b.table} b WHERE b.id = a.id AND b.qty = {d.number}",),
}
RETURNING = ("", "", "", "*", "*", "a.*, a.id", "a", "to_json(a)", "a.{a.column}", "(a).*")


def choose(random, schema, keys, step, undoable=False):
    """`keys` has the ids of each table's visible rows. With `undoable`, it avoids what is known not to be."""
    tables = [table for table in schema.tables if table.writes == "tables"]
    table = random.choice([table for table in tables if table.keyed or not undoable] or tables)
    draft = Draft(random, schema, "execute", table)
    shapes = INSERTS | UPDATES | (UPSERTS if _has_unique_ids(table) else {})
    if not (undoable and any(each.hidden_columns for each in (table, *schema.cascades(table)))):
        shapes |= DELETES
    shape = random.choice([*shapes, "UPDATE"])
    template = random.choice(shapes[shape])
    if returning := random.choice(RETURNING):
        template += f" RETURNING {returning}"
    if shape in DELETES or shape == "UPDATE of the key":
        for other in schema.cascades(table):
            if other.hidden or other.row_filter:
                draft.excuse("cascade into something hidden")
            elif other.migrated:
                draft.excuse(MIGRATED)
    updates = shape in UPDATES or shape in UPSERTS
    return draft.fill(shape, template, w=Target(draft, table, keys, step, updates))


def _has_unique_ids(table):
    return table.keyed and table.layout != "inherited"


class Target:
    """The parts of a write that templates see as {w.row} and so on."""

    def __init__(self, draft, table, keys, step, updates):
        self._draft, self._random, self._table, self._keys = draft, draft.random, table, keys
        self._step, self._updates = step, updates
        self._new_keys = iter(range(100 + 10 * step, 110 + 10 * step, 2))
        self._settable = [column for column in table.visible if not column.set_by and column.name != "id"]
        self._named = self._random.sample(self._settable, self._random.randint(1, len(self._settable)))

    @property
    def overriding(self):
        return "OVERRIDING SYSTEM VALUE" if "ALWAYS" in self._table.column("id").clauses else ""

    @property
    def new_key(self):
        return next(self._new_keys)

    @property
    def some_key(self):
        return self._random.choice(self._keys[self._table] or [2])

    @property
    def taken_key(self):
        return self.some_key if _has_unique_ids(self._table) and self._keys[self._table] else self.new_key

    @property
    def moved_key(self):
        return f"a.id + {100_000 * (self._step + 1)}"

    @property
    def names(self):
        return ", ".join(["id", *(column.sql for column in self._named)])

    @property
    def row(self):
        return ", ".join([str(self.new_key), *map(self._value, self._named)])

    @property
    def whole_row(self):
        return ", ".join(map(self._value, self._table.visible))

    @property
    def settable(self):
        return self._column(self._settable).sql

    @property
    def other(self):
        return self._column([column for column in self._settable if column.name != "name"]).sql

    @property
    def assignment(self):
        column = self._column(self._settable)
        if column.name == "qty" and self._table.shared_check:
            return f"qty = {self._random.randrange(100, 1000)}"
        return f"{column.sql} = {self._value(column)}"

    def _column(self, columns):
        if self._draft.prying and self._table.hidden_columns:
            self._draft.excuse("hidden column")
            return self._random.choice(self._table.hidden_columns)
        column = self._random.choice(columns)
        if column.name == "qty" and self._table.shared_check and self._updates:
            self._draft.excuse("CHECK shared with a hidden column")
        return column

    def _value(self, column):
        random = self._random
        if column.name == "id":
            return str(self.new_key)
        if column.set_by or random.random() < 0.2:
            return "DEFAULT"
        if column.name == "ref":
            return str(random.choice([*self._keys[self._table.refers_to], "NULL", -2]))
        if random.random() < 0.15:
            return {"region": "'US'", "price": "-1", "name": "NULL"}.get(column.name, "NULL")
        return constant(random, column)
