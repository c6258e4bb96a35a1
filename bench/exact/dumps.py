"""The rows of a database at one moment, and the parts of them that are compared."""

import json
from collections import Counter


class Dump:
    def __init__(self, tables):
        self._tables = {
            table: [(passes, row | {"stored in": place}) for passes, row, place in rows]
            for table, rows in tables.items()
        }

    def rows(self, table, passing=True):
        return [row for passes, row in self._tables[table] if passes == passing]

    def keys(self):
        return {table: sorted(row["id"] for row in self.rows(table)) for table in self._tables}

    def _counted(self, wanted):
        """`wanted` gives the names to keep of a row, or nothing."""
        found = Counter()
        for table, rows in self._tables.items():
            for passes, row in rows:
                if names := wanted(table, passes, row):
                    found[table.name, json.dumps({name: row[name] for name in names})] += 1
        return found

    def visible(self):
        def names(table, passes, _):
            # The numbers in an audit table follow the order in which a plan wrote the rows.
            kept = [column.name for column in table.visible if (table.kind, column.name) != ("audit", "id")]
            return passes and not table.hidden and ["stored in", *kept]

        return self._counted(names)

    def hidden_rows(self):
        return self._counted(lambda table, passes, row: table.kind == "table" and (table.hidden or not passes) and row)

    def hidden_values(self, table):
        names = [column.name for column in table.hidden_columns if column.hidden != "derived"]
        return {row["id"]: [row[name] for name in names] for row in self.rows(table)}

    def restorable(self):
        """All but what triggers write, since they also run during an undo."""

        def names(table, _, row):
            by_triggers = ("touched", "digest", "initial")
            return table.kind == "table" and [name for name in row if name not in by_triggers]

        return self._counted(names)
