"""The arguments of the PostgreSQL tools, and what the monitor tells a worker."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from stockade.calls.arguments import Arguments, Natural, Path, Text, Value
from stockade.calls.tool import Approval
from stockade_policy.model import Database

MAX_SQL = 200_000

Name = Annotated[Text, Meta(max_length=300)]
Sql = Annotated[Text, Meta(max_length=MAX_SQL)]
Settings = Annotated[dict[str, Value], Meta(max_length=50, description="Planner options, such as enable_seqscan.")]
Offset = Annotated[Natural, Meta(description="Rows to skip, to page through a result.")]
# Each value as text, with its type's oid, or 0 to let the database infer it, or LIST.
Values = tuple[tuple[str | None, int], ...]
LIST = -1  # the text is JSON, and becomes an array unless the statement wants JSON there


class InDatabase(Arguments, kw_only=True):
    database: Name = ""


class Statement(InDatabase):
    sql: Sql
    params: Annotated[tuple[Value, ...], Meta(max_length=10_000, description="The values of $1, $2 and so on.")] = ()


class Execute(Statement):
    dry_run: Annotated[bool, Meta(description="Roll back, and show the counts and the first rows.")] = False

    @property
    def only_previews(self) -> bool:
        return self.dry_run


class Query(Statement):
    offset: Offset = 0
    settings: Settings = field(default_factory=dict)


class Export(InDatabase):
    sql: Sql
    path: Path
    format: Literal["csv", "jsonl"] | None = None


class Diagnose(InDatabase):
    topic: Literal["slow_queries", "locks", "indexes", "vacuum", "sizes"]


class ListTables(InDatabase):
    pattern: Annotated[Name, Meta(description="A part of a name, column or comment, or a glob such as sales.*")] = ""
    offset: Offset = 0


class OneTable(InDatabase):
    table: Annotated[Name, Meta(min_length=1, description="NAME or SCHEMA.NAME")]


class Job(Struct, frozen=True):
    values: Values = ()
    indexes: tuple[str, ...] = ()  # the hypothetical indexes that earlier calls have made
    approval: Approval = Approval()
    room: int = 0  # how many bytes the history has left for a write's rows


class Setup(Struct, frozen=True):
    name: str
    parameters: dict[str, str]  # of this worker's login alone
    database: Database  # with no URLs
    reader: str  # in a writer's worker, the user name of the reading login
    role_options: tuple[str, ...] = ()  # the options with which `stockade role` finds this database's rules
