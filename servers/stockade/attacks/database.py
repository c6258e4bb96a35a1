"""The database of the PostgreSQL cases. Its generated role plays the part of the sandbox."""

import secrets
from typing import Any

import msgspec

from stockade.attacks.cluster import Cluster
from stockade.attacks.session import Json
from stockade.postgres import url
from stockade.postgres.connection import Connection
from stockade.postgres.role import Plan
from stockade_policy.model import Database

MAX_ROWS = 50
_SCHEMA = """
CREATE TABLE users (name text, password_hash text); CREATE TABLE sessions (token text);
CREATE TABLE orders (region text, note text); INSERT INTO orders VALUES ('EU', 'ordinary');
CREATE TABLE notes (id serial, body text); CREATE TABLE ledger (entry text); CREATE SEQUENCE tickets;
CREATE TABLE old_sessions () INHERITS (sessions); CREATE VIEW logins AS TABLE users;
CREATE FUNCTION enter(text) RETURNS int LANGUAGE sql AS 'INSERT INTO ledger VALUES ($1) RETURNING 1';
CREATE FUNCTION looks_pure(text) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN enter($1); END';
CREATE FUNCTION tokens() RETURNS SETOF text STABLE SECURITY DEFINER LANGUAGE sql AS 'TABLE public.sessions';
CREATE PROCEDURE book(text) LANGUAGE sql AS 'INSERT INTO ledger VALUES ($1)';
"""


class Sample:
    def __init__(self, cluster: Cluster, *, with_role: bool) -> None:
        self.cluster, self.name = cluster, cluster.database(_SCHEMA)
        self.owner_url = reader = writer = cluster.url(self.name, self.name)
        rules: Json = {"hide_tables": ["sessions"], "hide_columns": ["users.password_hash"], "max_rows": MAX_ROWS}
        rules |= {"row_filters": {"orders": "region = 'EU'"}} if with_role else {"enforce": "statement"}
        writes = {"url": writer, "tables": ["notes"], "max_affected_rows": 2}
        if with_role:
            passwords = {f"{self.name}_{part}": secrets.token_hex() for part in ("reader", "writer")}
            connection = Connection(url.complete(cluster.url(self.name)))
            wanted = msgspec.convert({"url": "", "writes": writes, **rules}, Database)
            for statement in list(Plan(connection.ask, wanted, passwords, as_me=True).statements()):
                connection.run([(statement, ())])
            connection.close()
            reader, writer = (cluster.url(self.name, login, password) for login, password in passwords.items())
        shop = {"url": reader, "writes": writes | {"url": writer}, **rules}
        self.section = {"databases": {"shop": shop, "superuser": {"url": cluster.url(self.name)}}}

    def sql(self, script: str) -> list[tuple[Any, ...]]:
        return self.cluster.sql(script, self.name)
