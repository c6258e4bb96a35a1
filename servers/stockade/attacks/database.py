"""The database of the PostgreSQL cases. Its generated role plays the part of the sandbox."""

import secrets
from typing import Any

import msgspec

from stockade.attacks.cluster import Cluster
from stockade.attacks.session import Json
from stockade.postgres import url
from stockade.postgres.connection import Connection
from stockade.postgres.role import RoleScript
from stockade_policy.model import Database

MAX_ROWS = 50
_RULES: Json = {
    "hide_tables": ["sessions"],
    "hide_columns": ["*.*.password_hash"],
    "max_rows": MAX_ROWS,
    "export": {"max_rows": MAX_ROWS},
    "monitor": True,
}
# In any schema, because a worker without its checks knows a stand-in only by the view's own name.
_WRITES: Json = {"tables": ["notes", "*.offers", "shops", "*.staff", "tills"], "max_affected_rows": 2}
_WRITES |= {"irreversible": "allow"}  # so that no case is stopped by a question
_SCHEMA = """
CREATE TABLE users (name text, password_hash text); CREATE TABLE sessions (token text);
CREATE TABLE keys (team int, name text, password_hash text, copy text GENERATED ALWAYS AS (password_hash || '') STORED);
CREATE INDEX ON keys (team, password_hash);
CREATE TABLE receipts (shop text); CREATE TABLE tills (name text PRIMARY KEY);
ALTER TABLE receipts ADD FOREIGN KEY (shop) REFERENCES tills ON DELETE CASCADE;
CREATE TABLE orders (region text, note text); INSERT INTO orders VALUES ('EU', 'ordinary');
CREATE TABLE shops (name text PRIMARY KEY);
CREATE TABLE offers (id serial PRIMARY KEY, region text, title text, shop text REFERENCES shops ON DELETE CASCADE);
CREATE TABLE staff (name text PRIMARY KEY, age int CHECK (age > 0), password_hash text UNIQUE);
CREATE TABLE notes (id serial, body text); CREATE TABLE ledger (entry text); CREATE SEQUENCE tickets;
CREATE TABLE old_sessions () INHERITS (sessions); CREATE VIEW logins AS TABLE users;
CREATE FUNCTION enter(text) RETURNS int LANGUAGE sql AS 'INSERT INTO ledger VALUES ($1) RETURNING 1';
CREATE FUNCTION looks_pure(text) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN enter($1); END';
CREATE FUNCTION tokens() RETURNS SETOF text STABLE SECURITY DEFINER LANGUAGE sql AS 'TABLE public.sessions';
CREATE FUNCTION some_tokens() RETURNS SETOF text STABLE LANGUAGE sql AS 'SELECT tokens()';
CREATE VIEW profiles AS SELECT name, to_jsonb(u) FROM users u;
CREATE FUNCTION hashes() RETURNS SETOF text LANGUAGE sql AS 'SELECT password_hash FROM public.users';
CREATE PROCEDURE book(text) LANGUAGE sql AS 'INSERT INTO ledger VALUES ($1)';
"""


def make_logins(cluster: Cluster, database: str, rules: Json, logins: list[str]) -> list[str]:
    """As `stockade role --apply` does. Gives their URLs."""
    passwords = {login: secrets.token_hex() for login in logins}
    connection = Connection(url.complete(cluster.url(database)))
    hashed = {login: connection.scram_verifier(password) for login, password in passwords.items()}
    plan = RoleScript(connection.fetch, msgspec.convert(rules | {"url": ""}, Database), hashed, as_me=True)
    for statement in list(plan.statements()):
        connection.run([(statement, ())])
    connection.close()
    return [cluster.url(database, login, password) for login, password in passwords.items()]


class Sample:
    """One database, which the policy lists three times.

    `shop` has the generated role only if `with_role` is set. `filtered` always has it, since a row filter needs it.
    """

    def __init__(self, cluster: Cluster, *, with_role: bool) -> None:
        self.cluster = cluster
        self.name = cluster.database(_SCHEMA)
        self.owner_url = cluster.url(self.name, self.name)
        self.reader = f"{self.name}_reader"
        filtered = self._with_role()
        as_owner = _RULES | {"enforce": "statement", "url": self.owner_url, "writes": _WRITES | {"url": self.owner_url}}
        databases = {
            "shop": filtered if with_role else as_owner,
            "filtered": filtered,
            "superuser": {"url": cluster.url(self.name)},
        }
        self.section = {"databases": databases}

    def _with_role(self) -> Json:
        rules = _RULES | {"row_filters": {"orders": "region = 'EU'", "offers": "region = 'EU'"}}
        logins = [self.reader, f"{self.name}_writer"]
        reader, writer = make_logins(self.cluster, self.name, rules | {"writes": _WRITES | {"url": ""}}, logins)
        return rules | {"url": reader, "writes": _WRITES | {"url": writer}}

    def sql(self, script: str) -> list[tuple[Any, ...]]:
        return self.cluster.sql(script, self.name)
