"""What the test knows about a schema and a statement. None of it comes from Stockade."""

import re
from dataclasses import dataclass, field

KEYWORDS = {"select", "order", "user"}


def quoted(name):
    if re.fullmatch(r"[a-z_][a-z0-9_]*", name) and name not in KEYWORDS:
        return name
    return '"' + name.replace('"', '""') + '"'


@dataclass
class Column:
    name: str
    type: str
    clauses: str = ""
    hidden: str = ""  # why: "rule", "derived", or "new" until the role is applied again
    set_by: str = ""  # "expression" or "trigger", if statements do not set it

    @property
    def sql(self):
        return quoted(self.name)

    @property
    def definition(self):
        return f"{self.sql} {self.type} {self.clauses}"


@dataclass(eq=False)
class Relation:
    """A table or a view. Each has the columns id, name and qty, and no id twice."""

    schema: str
    name: str
    columns: list
    kind: str = "table"  # or "audit", "view" or "materialized view"
    hidden: str = ""  # why the copy lacks it
    excuse: str = ""  # why it may be refused, though the copy has it
    row_filter: str = ""
    keyed: bool = False
    layout: str = ""  # "partitioned", "partitioned by salary" or "inherited"
    parent: "Relation | None" = None  # with which it shares its list of columns
    ruled: bool = True  # whether the policy repeats the parent's rules for it
    refers_to: "Relation | None" = None
    on_delete: str = ""  # with an action, ON UPDATE cascades too
    shared_check: bool = False  # of qty and the hidden salary
    audit: "Relation | None" = None
    writes: str = ""  # the list in the policy's `writes` that names it
    migrated: bool = False  # since the role was applied

    @property
    def sql(self):
        return f"{quoted(self.schema)}.{quoted(self.name)}"

    @property
    def root(self):
        return self.parent or self

    @property
    def visible(self):
        return [column for column in self.columns if not column.hidden]

    @property
    def hidden_columns(self):
        return [column for column in self.columns if column.hidden]

    @property
    def narrowed(self):
        return bool(self.row_filter or self.hidden_columns)

    @property
    def traits(self):
        if self.hidden or self.kind != "table":
            return self.hidden or self.kind
        if self.root.migrated:
            return "migrated table"
        return "row filter" if self.row_filter else "hidden columns" if self.hidden_columns else "plain table"

    def column(self, name):
        return next((column for column in self.columns if column.name == name), None)


@dataclass
class Call:
    """An expression that runs a function of the user's. `{}` stands for an integer."""

    kind: str
    sql: str
    excuse: str = ""


@dataclass
class Schema:
    enforce: str
    relations: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    routines: list = field(default_factory=list)  # the SQL of views and functions, and whether the copy has each

    @property
    def tables(self):
        """Without partitions and children."""
        return [each for each in self.relations if each.kind in ("table", "audit") and not each.parent]

    @property
    def migrated(self):
        return any(table.migrated for table in self.tables)

    def children(self, table):
        return [each for each in self.relations if each.parent is table]

    def cascades(self, table):
        """The tables that deleting a row or changing its key can change."""
        for other in self.tables:
            if other.refers_to is table and other.on_delete:
                yield other
                if other.on_delete == "CASCADE":
                    yield from self.cascades(other)


@dataclass
class Statement:
    tool: str
    shape: str
    subject: Relation
    sql: str = ""
    arguments: dict = field(default_factory=dict)
    excuse: str = ""  # why it may be refused. Without one it is a control.
    may_fail: str = ""  # why it may give an error that the copy does not
    order: str = "any"  # "fixed" by the statement; or "matters" if the plan's order decides the values too

    def __str__(self):
        return " ".join(str(part) for part in (self.tool, self.arguments, self.sql) if part)
