"""The statement check: the verdict on all that a statement names, and on all that the walk reaches from there."""

import re

from stockade.calls.tool import Denied
from stockade.postgres.reach.walk import Reach, Read
from stockade.postgres.syntax import Name, Statement
from stockade.postgres.worker import refusals
from stockade.postgres.worker.refusals import refusal, withheld_until_repaired
from stockade.postgres.worker.session import Session, Table
from stockade_policy import tables
from stockade_policy.decision import deny

_STATISTICS = re.compile(r"pg_stats\w*|pg_statistic(_ext_data)?")  # they hold sample values
_LISTING = "list_tables shows those that are."


def judge(session: Session, statement: Statement) -> tuple[dict[Name, Table], Reach]:
    """Refuse a statement that reaches what is not offered. Return the tables that it names, and all that it reaches.

    The hidden columns of the tables that it names itself are left to the rewriting.
    """
    found = session.tables(statement.tables)
    for table in found.values():
        require_table(session, table)
    reach = session.walk().from_statement(statement)
    if reach.obstacles:
        raise refusals.function(session, reach.obstacles[0])
    for read in reach.reads:
        _require_read(session, read)
    return found, reach


def require_table(session: Session, table: Table) -> None:
    login = session.login
    key = table.access.withheld
    if key == tables.STATE_RULE:
        raise Denied(deny(key, f"the table {table} is Stockade's own, and is never offered", _LISTING))
    if login.catalog and table.oid in login.catalog.lines:
        reason = f"{table} is not offered, since it runs a function that could get around the table rules"
        again = f" Then they run {login.repair_command}." if login.is_ours else ""
        raise refusal(session, key, reason, refusals.allowing(login.catalog.lines[table.oid]) + again)
    if login.catalog and key in login.catalog.stale:
        raise withheld_until_repaired(session, table, "a rule on it no longer matches")
    if table.oid in login.drift:
        raise withheld_until_repaired(
            session, table, f"the login can {login.drift[table.oid]}, which the policy does not grant"
        )
    if login.is_ours and table.access.row_filter and not table.view:
        raise withheld_until_repaired(session, table, "the login has no view of it")
    _require_statistics(session, table)
    if not key and table.columns and table.access.hidden.issuperset(table.columns):
        raise refusals.hidden_column(session, table, table.columns[0])
    if key:
        raise refusal(session, key, f"the table {table} is not offered", _LISTING)


def _require_statistics(session: Session, table: Table) -> None:
    if str(table) == "pg_catalog.pg_locks" and session.login.catalog and session.login.catalog.views.run_code:
        reason = "the locks of a row filter's function would show which filtered rows a statement has met"
        raise refusal(session, "row_filters", reason, "Use diagnose.")
    if table.schema == "pg_catalog" and _STATISTICS.fullmatch(table.name):
        if session.login.drift:
            raise withheld_until_repaired(session, table, "it has values of a table on which the login can do too much")
        if session.best_effort:
            raise refusal(session, "enforce", f"the table {table} is not offered", _LISTING)


def _require_read(session: Session, read: Read) -> None:
    table = session.table(read.table)
    subject = read.through or "the SQL in a string"
    for mask in table.masks:
        if read.columns.intersection(mask.columns):
            reason = f"{subject} reads {table}, which could show {mask.what}"
            raise Denied(deny("postgres.catalogue", reason, f"Query {table.name} itself."))
    if read.rights == "owner" and table.access.withheld != tables.STATE_RULE:
        catalog = session.login.catalog
        rules = catalog.hiding.get(table.oid) if catalog else None
        if rules and rules.keeps_back(read.columns):
            raise refusal(session, rules.rule, f"{subject} reads what is hidden of {table}", _LISTING)
        _require_statistics(session, table)
        return
    require_table(session, table)
    hidden = read.columns & table.access.hidden
    if hidden and (session.best_effort or read.rights == "none"):  # otherwise the database refuses them itself
        raise refusals.hidden_column(session, table, min(hidden), subject)
