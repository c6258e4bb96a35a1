"""The statement check's refusals and notices, each with its remedy."""

from collections.abc import Iterable

from stockade.calls.text import one_line
from stockade.calls.tool import Denied
from stockade.postgres.reach.walk import Obstacle
from stockade.postgres.worker.session import Session, Table
from stockade_policy.decision import deny


def refusal(session: Session, key: str, reason: str, instead: str) -> Denied:
    return Denied(deny(f"{session.rule}.{key}", reason, instead))


def withheld_until_repaired(session: Session, table: Table, why: str) -> Denied:
    stale = session.login.catalog.stale if session.login.catalog else []
    first = f"mend the rule {stale[0]}, which no longer matches, and " if stale else ""
    instead = f"Other tables still work. The user can {first}run {session.login.repair_command}."
    return refusal(session, "enforce", f"{table} is withheld for now: {why}", instead)


def allowing(line: str) -> str:
    return f"If it is safe, the user can add {line} to this database in the policy."


def function(session: Session, obstacle: Obstacle) -> Denied:
    return refusal(session, "functions", obstacle.reason, allowing(obstacle.line))


def hidden_column(session: Session, table: Table, column: str, through: str = "") -> Denied:
    """Return the refusal of a hidden column. An empty `column` means that the whole row was used."""
    if column in session.login.missing.get(table.oid, ()):
        instead = f"The user can grant it with {session.login.repair_command}."
        return refusal(session, "enforce", f"the column {table}.{column} is newer than the login", instead)
    what = f"the column {table}.{column} is hidden" if column else f"{table} has hidden columns, which this would use"
    derived = session.login.catalog.derived.columns.get(table.oid, {}) if session.login.catalog else {}
    if column in derived:
        what += f": {derived[column]}"
    if through:
        what = f"{through} may read what is hidden: {what}"
    return refusal(session, "hide_columns", what, f"Name only these: {', '.join(table.offered)[:1500] or 'none'}.")


def only_of_view(session: Session, table: Table) -> Denied:
    reason = f"{table} has a row filter, so ONLY cannot leave out the rows of its children"
    return refusal(session, "row_filters", reason, "Leave ONLY out.")


def row_with_aliases(session: Session, table: Table) -> Denied:
    """Return the refusal of a whole row with column aliases, which a subquery would rename and a table would not."""
    reason = f"{table} has hidden columns, so its whole row cannot be used together with aliases for its columns"
    return refusal(session, "hide_columns", reason, "Leave the list of aliases out.")


def missing_columns(session: Session, tables: Iterable[Table]) -> str:
    """Return a notice of the columns that were added after the login was made, or an empty string."""
    names = {f"{table}.{column}": None for table in tables for column in session.login.missing.get(table.oid, ())}
    if not names:
        return ""
    return one_line(f"Not offered until the user runs {session.login.repair_command}: {', '.join(names)[:1000]}.")
