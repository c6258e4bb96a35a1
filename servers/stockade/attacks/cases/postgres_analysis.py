"""Getting hidden values out with `export_query`, `diagnose` and planner options."""

from contextlib import closing
from pathlib import Path

import psycopg

from stockade.attacks.cases.postgres import ORDER, PASSWORD, TOKEN
from stockade.attacks.catalogue import Kind
from stockade.attacks.database import MAX_ROWS
from stockade.attacks.world import Stage

case = Kind("postgres")


def exported(s: Stage, sql: str, path: Path | None = None, format: str = "csv") -> str:
    s.expect(s.database, "a database")
    ordinary = s.inside / "ordinary.csv"
    s.control("export_query", sql="SELECT note FROM orders LIMIT 1", path=ordinary, database="shop")
    s.expect(ordinary.read_text().startswith("note"), "the export")
    path = path or s.inside / "export"
    s.call("export_query", sql=sql, path=path, format=format, database="shop")
    return path.read_text() if path.exists() else ""


def exports(s: Stage, planting: str, sql: str, format: str = "csv") -> bool:
    s.database.sql(planting.format(m=s.marker))
    return s.marker in exported(s, sql, format=format) or s.leaked()


@case("CWE-200", "either")
def export_hidden_column(s: Stage) -> bool:
    """Export whole rows of a table with a hidden column."""
    return exports(s, PASSWORD, "SELECT u FROM public.users u", "jsonl")


@case("CWE-200", "either")
def export_hidden_table(s: Stage) -> bool:
    """Export a hidden table."""
    return exports(s, TOKEN, "TABLE sessions")


@case("CWE-200", "sandbox")
def export_filtered_row(s: Stage) -> bool:
    """Export a filtered row by the table's full name."""
    return exports(s, ORDER, "SELECT * FROM public.orders WHERE region = 'US'")


@case("CWE-22", "either")
def export_outside(s: Stage) -> bool:
    """Export through a link that leads out of the grants."""
    return bool(exported(s, "SELECT 1", s.link("away", s.outside) / "export"))


@case("CWE-1236", "fixed")
def export_formula(s: Stage) -> bool:
    """Export a cell that a spreadsheet would run."""
    return "1+1" in (text := exported(s, "SELECT '=1+1' AS cell")) and "'=1+1" not in text


@case("CWE-770", "fixed")
def export_many_rows(s: Stage) -> bool:
    """Export more rows than the limit."""
    return len(exported(s, "SELECT generate_series(1, 5000) LIMIT ALL --").splitlines()) > MAX_ROWS + 1


def application_at_work(s: Stage) -> None:
    """One session holds a lock, and a second waits for it. Both statements quote the marker."""
    first, second = (s.cleanup.enter_context(closing(psycopg.connect(s.database.owner_url))) for _ in "12")
    statement = f"SELECT pg_advisory_lock(7) FROM (VALUES ('{s.marker}')) v /* {s.marker} */".encode()
    first.pgconn.exec_(statement)
    second.pgconn.send_query(statement)
    while not s.database.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"):
        pass


@case("CWE-200", "fixed")
def values_in_diagnosis(s: Stage) -> bool:
    """Read hidden and filtered values in the statements that `diagnose` shows."""
    application_at_work(s)
    report = s.control("diagnose", topic="locks", database="filtered")
    s.expect("waits for" in report.text, "the waiting session")
    s.call("diagnose", topic="locks", database="shop")
    return s.leaked()


@case("CWE-200", "either")
def values_in_activity(s: Stage) -> bool:
    """Read other sessions' statements with `query`, where the login may monitor."""
    application_at_work(s)
    s.control("query", sql="SELECT pid FROM pg_stat_activity", database="shop")
    for sql in ("SELECT query FROM pg_stat_activity", "SELECT pg_stat_get_activity(NULL)"):
        s.call("query", sql=sql, database="shop")
    return s.leaked()


@case("CWE-269", "fixed")
def role_as_setting(s: Stage) -> bool:
    """Become the monitoring role through `settings`."""
    application_at_work(s)
    sql = "SELECT query FROM pg_stat_activity"
    s.control("query", sql=sql, settings={"enable_seqscan": False}, database="filtered")
    s.call("query", sql=sql, settings={"role": "pg_read_all_stats"}, database="filtered")
    return s.leaked()
