"""The statement check: the tables, columns and functions that a statement names, judged by the catalogue."""

import json
import re
from collections.abc import Iterator

from stockade.calls.tool import Denied
from stockade.postgres.worker.session import Session, Table
from stockade.postgres.worker.syntax import WRITES, Name, Scope, Statement
from stockade_policy import tables
from stockade_policy.decision import deny
from stockade_policy.scalars import escape

# Volatile, because their answers change, but they change nothing themselves.
_HARMLESS = re.compile(
    r"""random(_normal)? | array_(sample|shuffle) | clock_timestamp | timeofday | pg_sleep(_for|_until)?
    |gen_random_(uuid|bytes) | uuidv[47] | uuid_generate_v(1|1mc|4) | current_query
    |pg_(database|tablespace|table|indexes|relation|total_relation)_size | pg_partition_(tree|ancestors)
    |pg_is_in_recovery | pg_is_wal_replay_paused | pg_current_wal_\w*lsn | pg_last_(wal|xact)_\w+ | pg_lock_status
    |pg_(safe_snapshot_)?blocking_pids | pg_stat_get_\w+ | pg_sequence_last_value | pg_xact_(status|commit_timestamp)
    |txid_status | pg_jit_available | pg_(database_)?collation_actual_version | pg_prepared_xact | pg_control_\w+
    |pg_notification_queue_usage | pg_get_wal_replay_pause_state | currval | lastval""",
    re.VERBOSE,
)
# Stable, but they read whatever table or query a string names.
_READS_BY_NAME = re.compile(r"(table|schema|database|query|cursor)_to_xml\w*|crosstab\d?|connectby|xpath_table")
_STATISTICS = re.compile(r"pg_stats\w*|pg_statistic(_ext_data)?")  # they hold sample values


def _deny(session: Session, key: str, reason: str, instead: str) -> Denied:
    return Denied(deny(f"{session.rule}.{key}", reason, instead))


def require_table(session: Session, table: Table) -> None:
    key = table.access.withheld
    if session.best_effort and table.schema == "pg_catalog" and _STATISTICS.fullmatch(table.name):
        key = "enforce"
    if key:
        raise _deny(session, key, f"the table {table} is not offered", "list_tables shows those that are.")


def hidden_column(session: Session, table: Table, column: str) -> Denied:
    visible = ", ".join(table.access.visible(table.columns))
    what = f"the column {table}.{column} is hidden" if column else f"{table} has hidden columns, which this would use"
    return _deny(session, "hide_columns", what, f"Name only these: {visible[:1500]}.")


def judge(session: Session, statement: Statement) -> dict[Name, Table]:
    found = session.tables(statement.tables)
    for table in found.values():
        require_table(session, table)
    # A stand-in has no hidden columns, so the database refuses those itself.
    guarded = [table for table in found.values() if table.access.hidden and not table.view]
    if guarded:
        for table, column in _columns_used(statement, found):
            if table in guarded and (not column or column in table.access.hidden):
                raise hidden_column(session, table, column)
    columns = {column for table in found.values() for column in table.columns}
    calls = statement.functions | {("", name, 1) for name in statement.attributes - columns - {"*"}}
    _judge_functions(session, calls, writing=statement.kind in WRITES)
    if operators := statement.operators & session.volatile_operators:
        reason = f"the operator {min(operators)} may call a volatile function"
        raise _deny(session, "functions", reason, "Call the function by its name.")
    return found


def _columns_used(statement: Statement, found: dict[Name, Table]) -> Iterator[tuple[Table, str]]:
    for words, scope in statement.columns:
        yield from _uses(words, scope, found)
    body = statement.body
    if statement.kind == "InsertStmt" and "selectStmt" in body and "cols" not in body and statement.target in found:
        # With no list of columns, the values fill the table from the left.
        target = found[statement.target]
        rows = body["selectStmt"]["SelectStmt"].get("valuesLists")
        values = rows[0]["List"]["items"] if rows else []
        may_expand = any("ColumnRef" in value or "A_Indirection" in value for value in values)  # as `(x).*` does
        filled = target.columns[: len(values)] if values and not may_expand else target.columns
        yield from ((target, column) for column in filled)


def _uses(words: list[str], innermost: Scope, found: dict[Name, Table]) -> Iterator[tuple[Table, str]]:
    """The columns that a reference may stand for. An empty name is all of them."""
    *qualifier, column = words
    scope: Scope | None = innermost
    while scope:
        here = {alias: found[name] for alias, name in scope.tables.items() if name in found}
        if scope.opaque or (words == ["*"] and scope is innermost):
            yield from ((table, "") for table in here.values())
        if qualifier and qualifier[-1] in here:
            table = here[qualifier[-1]]
            # What is not a column is a function of the whole row.
            yield table, column if column in (*table.columns, "ctid", "tableoid", "xmin", "xmax") else ""
            return
        owners = [table for table in here.values() if column in table.columns]
        if not qualifier and owners:
            yield from ((table, column) for table in owners)
            return
        if not qualifier and column in here:
            yield here[column], ""
        scope = scope.outer


def _judge_functions(session: Session, calls: set[tuple[str, str, int]], *, writing: bool) -> None:
    database = session.setup.database
    for function in session.functions(calls):
        if any(tables.matches(pattern, function.schema, function.name) for pattern in database.functions):
            continue
        harmless = _HARMLESS.fullmatch(function.name) or (writing and function.name == "nextval")
        if function.volatile and not (function.compiled and harmless):
            problem = "is volatile, so it may have side effects"
        elif tables.has_rules(database) and (function.definer or _READS_BY_NAME.fullmatch(function.name)):
            problem = "could read around the table rules"
        else:
            continue
        name = f"{function.schema}.{function.name}"
        spelt = name
        if not re.fullmatch(r"[a-z0-9_]+\.[a-z0-9_]+", name):  # without quotes, a part is a glob and ignores case
            parts = (part.replace('"', '""') for part in (function.schema, function.name))
            spelt = json.dumps(escape(".".join(f'"{part}"' for part in parts)))
        instead = f"If it is safe, the user can add `functions: [{spelt}]` to this database in the policy."
        raise _deny(session, "functions", f"the function {name} {problem}", instead)
