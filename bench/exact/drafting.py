"""Filling in a statement's template, while noting whatever would excuse a refusal."""

import re

from exact.model import Statement, quoted
from exact.values import constant

GAPS = (" /* * */ ", " -- ü, *\n", "\n\t", " /* /* ' */ ( */ ")
MIGRATED = "migration before the role is applied again"


class Draft:
    """Templates see its properties as {d.number}, and those of two relations as {a.table} and {b.table}."""

    def __init__(self, random, schema, tool, subject):
        self.random, self.schema = random, schema
        self.statement = Statement(tool, "", subject)
        self.prying = random.random() < 0.15  # it names hidden things where it can

    def excuse(self, reason):
        self.statement.excuse = self.statement.excuse or reason

    def fill(self, shape, template, **more):
        random = self.random
        if "'" not in template and random.random() < 0.2:
            template = re.sub(" ", lambda _: random.choice(GAPS) if random.random() < 0.3 else " ", template)
            template = template.replace(".*", random.choice([".*", ". *", "./**/*", " .\n*"]))
        other = random.choice([each for each in self.schema.relations if self.prying or is_offered(each)])
        sources = {"a": Source(self, self.statement.subject, "a"), "b": Source(self, other, "b")}
        self.statement.shape = shape
        self.statement.sql = template.format(d=self, **sources, **more)
        return self.statement

    @property
    def number(self):
        return self.random.randrange(10)

    @property
    def call(self):
        call = self.random.choice(self.schema.calls if self.random.random() < 0.5 else self._harmless_calls())
        self.excuse(call.excuse or (MIGRATED if self.schema.migrated else ""))
        self.statement.shape = call.kind
        return call.sql.format(self.random.choice(["a.id", "2"]))

    def _harmless_calls(self):
        return [call for call in self.schema.calls if not call.excuse]


def is_offered(relation):
    return not (relation.hidden or relation.excuse)


class Source:
    """One relation in a statement. Each use of a property chooses anew."""

    def __init__(self, draft, relation, alias):
        self._draft, self._random, self._relation, self._alias = draft, draft.random, relation, alias

    @property
    def qualified(self):
        relation = self._relation
        stale = relation.root.migrated or ("view" in relation.kind and self._draft.schema.migrated)
        self._draft.excuse(relation.hidden or relation.excuse or (MIGRATED if stale else ""))
        return relation.sql

    @property
    def bare(self):
        return quoted(self._relation.name)

    @property
    def table(self):
        qualified = self.qualified
        return self.bare if self._relation.schema == "public" and self._random.random() < 0.7 else qualified

    @property
    def aliases_of_row(self):
        if len(self._relation.visible) < len(self._relation.columns):
            self._draft.excuse("whole row under aliases for its columns")
        return self.aliases

    @property
    def only(self):
        if self._relation.row_filter and self._draft.schema.children(self._relation):
            self._draft.excuse("ONLY on a filtered table with children")
        return self._random.choice(["ONLY {}", "ONLY ({})"]).format(self.table)

    @property
    def stored(self):
        """For what only a table has: system columns and samples."""
        if self._relation.row_filter:
            self._draft.statement.may_fail = "TABLESAMPLE or system column with a row filter"
        return self.table

    @property
    def grouped(self):
        relation = self._relation
        if relation.narrowed and relation.layout == "inherited":
            self._draft.statement.may_fail = "GROUP BY a key that children may repeat"
        elif relation.row_filter and any(column.type == "json" for column in relation.visible):
            self._draft.statement.may_fail = "GROUP BY the key of a filtered table with a json column"
        return self.table

    @property
    def secret(self):
        """A hidden column, if there is one."""
        if not self._relation.hidden_columns:
            return "name"
        self._draft.excuse("hidden column")
        return self._random.choice(self._relation.hidden_columns).sql

    @property
    def column(self):
        if self._draft.prying and self._random.random() < 0.6:
            return self.secret
        return self._random.choice(self._relation.visible).sql

    @property
    def aliases(self):
        return ", ".join(f"c{number}" for number in range(self._random.randint(1, len(self._relation.visible))))

    @property
    def where(self):
        random, alias, number = self._random, self._alias, self._draft.number
        if self._draft.prying and self._relation.column("salary") and random.random() < 0.5:
            self._draft.excuse("hidden column")
            return f"{alias}.salary > {number}50"
        return random.choice(
            [
                f"{alias}.id = {2 * number}",
                f"{alias}.id BETWEEN {number} AND {number + 5}",
                f"{alias}.id > {2 * number}",
                f"{alias}.qty >= {number}",
                f"{alias}.qty = {number}",
                f"{alias}.name = {constant(random, self._relation.column('name'))}",
                f"{alias}.name > 'b'",
                f"({alias}.{self.column} IS NULL OR {alias}.id < {number})",
            ]
        )
