"""Makes information_schema show a stand-in as the table that it stands for."""

from stockade.postgres.sql import literal, quoted
from stockade.postgres.worker.session import Session, Table

_TABLE = """FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    AND n.nspname = {} AND c.relname = table_name"""
_COLUMN = f"{_TABLE} JOIN pg_catalog.pg_attribute ON attrelid = c.oid AND attname = column_name"
# What a view does not take over from its table.
_OF_THE_TABLE = {
    "table_type": f"SELECT 'BASE TABLE' {_TABLE} AND c.relkind IN ('r', 'p')",
    "is_nullable": f"SELECT 'NO' {_COLUMN} AND attnotnull",
    "column_default": f"""SELECT pg_catalog.pg_get_expr(adbin, adrelid) {_COLUMN} AND attgenerated = ''
        JOIN pg_catalog.pg_attrdef ON adrelid = attrelid AND adnum = attnum""",
}


def with_each_table_once(session: Session, listing: Table) -> tuple[str, str] | None:
    """Return the select list and the condition of a subquery, if `listing` needs one."""
    login = session.login
    if (
        not login.catalog
        or not login.views
        or str(listing) not in ("information_schema.columns", "information_schema.tables")
    ):
        return None
    schemas = {view: login.catalog.relations[oid].schema for oid, view in login.views.items()}
    renamed = " ".join(f"WHEN {literal(view)} THEN {literal(schema)}" for view, schema in schemas.items())
    schema = f"CASE table_schema {renamed} END"
    facts = {"table_schema": schema} | {name: sql.format(schema) for name, sql in _OF_THE_TABLE.items()}
    selected = ", ".join(
        f"coalesce(({facts[column]})::text, {column}) AS {column}" if column in facts else quoted(column)
        for column in listing.columns
    )
    versions = " AND column_name <> 'xmin'" if listing.name == "columns" else ""
    doubles = [f"{login.views[oid]}.{login.catalog.relations[oid].name}" for oid in login.direct]
    return (
        selected,
        f"WHERE table_schema || '.' || table_name <> ALL (ARRAY[{', '.join(map(literal, doubles))}]::text[]){versions}",
    )
