"""Random migrations of one table, in all three databases and in the model."""

import psycopg

from exact.databases import COPY, TWINS
from exact.model import Column

BLOCKED = (psycopg.errors.DependentObjectsStillExist, psycopg.errors.FeatureNotSupported)


class Blocked(Exception):
    """Something of Stockade's stood in the way."""


class Migration:
    def __init__(self, random, databases, product, number):
        self._random, self._databases, self._product, self._number = random, databases, product, number
        self._schema = databases.schema
        tables = [table for table in self._schema.tables if table.kind == "table" and not table.hidden]
        self.table = random.choice([table for table in tables if table.narrowed] * 2 + tables)
        self._waits = self._schema.enforce == "database" and self.table.narrowed  # for the role to be applied
        self.log = []

    def run(self):
        """Gives its kind."""
        table = self.table
        moves = [self.add, self.replace, self.retype]
        if table.column("memo"):
            moves += [self.swap, self.drop]
        if table.column("secret"):
            moves.append(self.replace_hidden)
        if table.column("region") in table.visible:
            moves += [self.replace_filtered] * 2
        move = self._random.choice(moves)
        self._databases.level()
        move()
        table.migrated = self._waits
        self._databases.level()
        return move.__name__

    def finish(self):
        self._product.apply_role()
        for column in self.table.columns:
            if column.hidden == "new":
                column.hidden = ""
                self._alter(f"ADD {column.definition}", [COPY])
        for table in self._schema.tables:
            table.migrated = False

    def add(self):
        self._add(Column(f"added_{self._number}", "int", "DEFAULT 5"))

    def replace(self):
        self._rename("note", f"note_{self._number}")
        self._add(Column("note", "text", "DEFAULT 'fresh'"))

    def replace_hidden(self):
        self._rename("secret", f"secret_{self._number}")
        self._add(Column("secret", "text", hidden="rule"))
        self._quietly(TWINS, f"UPDATE {self.table.sql} SET secret = right(current_database(), 1) || id")

    def replace_filtered(self):
        """The filter now means the new column, which leaves out more rows."""
        table, old = self.table, f"region_{self._number}"
        self._rename("region", old)
        self._add(Column("region", "text", "DEFAULT 'EU'"))
        referring = table.refers_to or any(other.refers_to is table for other in self._schema.tables)
        newly = "false" if referring else "id % 4 = 0"
        outside = f"({table.row_filter.replace('region', old)}) IS NOT TRUE OR {newly}"
        self._quietly(
            TWINS, f"UPDATE {table.sql} SET region = 'US', name = right(current_database(), 1) WHERE {outside}"
        )
        self._quietly([COPY], f"DELETE FROM {table.sql} WHERE {newly}")

    def swap(self):
        for old, new in (("note", "spare"), ("memo", "note"), ("spare", "memo")):
            self._rename(old, new)

    def drop(self):
        self._clear_the_way()
        self._alter("DROP memo")
        self.table.columns.remove(self.table.column("memo"))

    def retype(self):
        self._clear_the_way()
        self._alter(f"ALTER note TYPE varchar({80 + self._number})")

    def _clear_the_way(self):
        if self.table.row_filter:
            self._product.drop_views()
            for table in self._schema.tables:
                table.migrated = bool(table.row_filter)

    def _add(self, column):
        if self._waits and not column.hidden:
            column.hidden = "new"
        self._alter(f"ADD {column.definition}", TWINS if column.hidden else (*TWINS, COPY))
        self.table.columns.append(column)

    def _rename(self, old, new):
        column = self.table.column(old)
        self._alter(f"RENAME {old} TO {new}", TWINS if column.hidden else (*TWINS, COPY))
        column.name = new

    def _alter(self, action, where=(*TWINS, COPY)):
        self._run(where, f"ALTER TABLE {self.table.sql} {action}")

    def _quietly(self, where, sql):
        self._run(where, f"SET session_replication_role = replica; {sql}; RESET session_replication_role")

    def _run(self, where, sql):
        self.log.append(sql)
        for which in where:
            try:
                self._databases.run(which, sql)
            except BLOCKED as error:
                raise Blocked(f"{sql}: {error}") from None
