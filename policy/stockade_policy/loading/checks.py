"""Rules about a policy that its types cannot state."""

import re
from collections.abc import Collection

from stockade_policy import tables
from stockade_policy.decision import first_match
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import Database, Document
from stockade_policy.scalars import BadValue, suggest

PLACEHOLDER = re.compile(r"%%|%\((\w+)\)s")
SAFE_URL = re.compile(r"https://|http://(localhost|127\.0\.0\.1)(:\d+)?(/|$)")
_NAME = re.compile(r"[A-Za-z][\w-]{0,58}", re.ASCII)  # what every client accepts for a tool


def check(document: Document, tools: Collection[str], reader: Reader, warnings: list[str]) -> None:
    known = set(tools)
    for name, database in document.postgres.databases.items() if document.postgres else ():
        _check_database(database, ("postgres", "databases", name), known, reader, warnings)
    for name, server in document.servers.items():
        if not _NAME.fullmatch(name) or len(name) > 30 or not server.command:
            mend = "Use a short name of letters, digits, - and _, and give `command: [PROGRAM, ARGUMENT]`."
            raise reader.error(("servers", name), "the name is not plain, or the command is empty", mend)
        known |= {f"{name}_{tool}" for tool in server.tools}
    _check_http(document, known, reader)
    # A misspelt denial would leave the tool on.
    for key, names in (("deny", document.tools.deny), ("confirm", document.tools.confirm)):
        for index, name in enumerate(names):
            if not _names_a_tool(name, known):
                raise reader.error(("tools", key, index), f"no tool is named '{name}'", suggest(name, sorted(known)))


def _names_a_tool(glob: str, known: set[str]) -> bool:
    """A third-party server's tools may themselves be known only as globs."""
    return bool(first_match([glob], *known) or first_match(known, glob))


def _check_http(document: Document, known: set[str], reader: Reader) -> None:
    hashes: set[str] = set()
    for name, user in document.http.users.items():
        where = ("http", "users", name)
        if (digest := user.token_sha256) is not None:
            if not re.fullmatch("[0-9a-f]{64}", digest) or digest in hashes:
                raise reader.error(
                    (*where, "token_sha256"), "this is no SHA-256, or another user's", "Run `stockade token`."
                )
            hashes.add(digest)
        databases = document.postgres.databases if document.postgres else {}
        for which in sorted({*user.databases, *user.writers} - databases.keys()):
            raise reader.error(where, f"no database is named '{which}'", suggest(which, databases))
        # Their writes would run, and could return rows, under the shared login.
        for which in (which for which in user.databases if databases[which].writes and which not in user.writers):
            raise reader.error(
                where, f"'{which}' has writes, but this user has no writer", f"Add `writers: {{{which}: URL}}`."
            )
        for index, glob in enumerate(user.tools or ()):
            if not _names_a_tool(glob, known):
                raise reader.error((*where, "tools", index), f"no tool is named '{glob}'", suggest(glob, sorted(known)))
    oauth = document.http.oauth
    for key, url in {"issuer": oauth.issuer, "jwks_uri": oauth.jwks_uri}.items() if oauth else ():
        if url and not SAFE_URL.match(url):
            raise reader.error(("http", "oauth", key), "keys must be fetched over https", "Write an https:// URL.")


def _check_database(database: Database, where: Where, known: set[str], reader: Reader, warnings: list[str]) -> None:
    lists = {
        ("tables",): database.tables or (),
        ("hide_tables",): database.hide_tables,
        ("hide_columns",): database.hide_columns,
        ("row_filters",): tuple(database.row_filters),
        ("functions",): database.functions,
        ("writes", "tables"): database.writes.tables if database.writes else (),
    }
    for keys, patterns in lists.items():
        for index, pattern in enumerate(patterns):
            try:
                tables.parts(pattern, 3 if keys == ("hide_columns",) else 2)
            except BadValue as bad:
                raise reader.error((*where, *keys, index), bad.problem, bad.mend) from None
    if database.enforce == "statement":
        if database.row_filters:
            mend = "Remove `enforce: statement`, and run `stockade role`."
            raise reader.error((*where, "row_filters"), "only the database can enforce a row filter", mend)
        warnings.append(f"Database {where[-1]}: table and column rules are best effort (enforce: statement).")
    if database.allow_privileged_role:
        warnings.append(f"Database {where[-1]}: a privileged login is accepted (allow_privileged_role).")
    for name, query in database.queries.items():
        at = (*where, "queries", name)
        if name in known or not _NAME.fullmatch(name):
            raise reader.error(at, f"'{name}' is taken or is no tool name", "Use a new name of letters, digits and _.")
        known.add(name)
        if odd := {used for used in PLACEHOLDER.findall(query.sql) if used} ^ query.parameters.keys():
            problem = f"the parameter '{min(odd)}' is in only one of `sql` and `parameters`"
            raise reader.error(at, problem, f"Write %({min(odd)})s in the SQL, and give its type under `parameters`.")
