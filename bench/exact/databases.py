"""An episode's three databases, as their administrator sees them."""

import json
from urllib.parse import urlsplit

import psycopg

from exact import building
from exact.dumps import Dump

TWINS = ("twin_a", "twin_b")
COPY = "copy"
ROOM = 20  # the rows that may be written before a table could outgrow its page

_FORGET_SIZES = "UPDATE pg_class SET reltuples = -1, relpages = 0 WHERE oid >= 16384 AND relkind IN ('r', 'm', 'i')"
_SET_SEQUENCES = "SELECT setval(oid, {}) FROM pg_class WHERE relkind = 'S'"


class Databases:
    def __init__(self, admin_url, seed, schema):
        self._admin, self._seed, self.schema = urlsplit(admin_url), seed, schema
        self._written = 0
        self.connections = {}

    def name(self, which):
        return f"seed{self._seed}_{which}"

    def url(self, which, user="postgres"):
        place = f"{self._admin.hostname}:{self._admin.port}"
        return f"postgresql://{user}:{self._admin.password}@{place}/{self.name(which)}"

    def own_login(self, which):
        """For `enforce: statement`: it may read and change everything."""
        return self.url(which, self.name(which))

    def create(self, resources):
        admin = resources.enter_context(psycopg.connect(self._admin.geturl(), autocommit=True))
        owner = self.name("owner")
        admin.execute(f"CREATE ROLE {owner}")
        for which in (*TWINS, COPY):
            name = self.name(which)
            admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{self._admin.password}'")
            admin.execute(f"CREATE DATABASE {name} OWNER {owner} STRATEGY file_copy")
            resources.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
            connection = psycopg.connect(self.url(which), autocommit=True, prepare_threshold=None)
            self.connections[which] = resources.enter_context(connection)
            script = building.script(self.schema, self._seed, None if which == COPY else which)
            self.run(which, f"SET ROLE {owner}; {script}; RESET ROLE")
            schemas = 'SCHEMA public, "Back Office"'
            for objects in (schemas, f"ALL TABLES IN {schemas}", f"ALL SEQUENCES IN {schemas}"):
                privileges = "USAGE" if objects == schemas else "ALL"
                self.run(which, f"GRANT {privileges} ON {objects} TO {name}")
        self.level()

    def run(self, which, sql):
        return self.connections[which].execute(sql.encode())

    def level(self):
        """Sizes are a known exception. Here they must decide neither a plan, nor where a new row is stored."""
        self._written = 0
        tables = ", ".join(table.sql for table in self.schema.relations if table.writes)
        for twin in TWINS:
            self.run(twin, f"VACUUM FULL {tables}")
            self.run(twin, _FORGET_SIZES)

    def note_written(self, rows):
        self._written += rows
        if self._written > ROOM:
            self.level()

    def set_sequences(self, step):
        """A write that was rolled back still uses up numbers. These are far from any that a statement spells out."""
        for which in self.connections:
            self.run(which, _SET_SEQUENCES.format(10_000 + 100 * step))

    def renumber_audits(self, twin, copy):
        """An audit table's ids follow the order in which a plan wrote the rows. The copy takes them from a twin."""
        for table in self.schema.tables:
            if table.kind == "audit" and not table.hidden and twin.rows(table) != copy.rows(table):
                insert = f"INSERT INTO {table.sql} SELECT * FROM json_populate_recordset(NULL::{table.sql}, %s)"
                self.run(COPY, f"DELETE FROM {table.sql}")
                self.connections[COPY].execute(insert, [json.dumps(twin.rows(table))])

    def dump(self, which):
        """For each table its rows, each with whether it passes the filter."""
        tables = [table for table in self.schema.tables if which != COPY or not table.hidden]
        selects = []
        for table in tables:
            passes = (which != COPY and table.row_filter) or "true"
            row = f"json_build_array(({passes}) IS TRUE, t, tableoid::regclass)"
            selects.append(f"(SELECT coalesce(json_agg({row}), '[]')::text FROM {table.sql} t)")
        texts = self.run(which, f"SELECT {', '.join(selects)}").fetchone()
        return Dump(dict(zip(tables, map(json.loads, texts), strict=True)))
