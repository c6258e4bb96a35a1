"""Rules about a policy that its types cannot state."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from stockade_policy import table_rules
from stockade_policy.decision import first_match
from stockade_policy.loading import group_values, groups
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import EVERYONE, Database, Document, NamedQuery
from stockade_policy.scalars import BadValue, suggest

PLACEHOLDER = re.compile(r"%%|%\((\w+)\)s")
SAFE_URL = re.compile(r"https://|http://(localhost|127\.0\.0\.1)(:\d+)?(/|$)")
_NAME = re.compile(r"[A-Za-z][\w-]{0,58}", re.ASCII)  # what every client accepts for a tool
MAX_SERVER_NAME = 30
_TYPO_SIMILARITY = 0.85  # an unknown name that is this close to a tool's is taken for a typo


def check(document: Document, tools: Collection[str], reader: Reader, warnings: list[str]) -> None:
    known_tools = set(tools)
    if document.postgres:
        for name, database in document.postgres.databases.items():
            _check_database(database, ("postgres", "databases", name), known_tools, reader, warnings)
    for name, server in document.servers.items():
        if not _NAME.fullmatch(name) or len(name) > MAX_SERVER_NAME or not (server.command or server.url is not None):
            fix = "Use a short name of letters, digits, - and _, and give `command: [PROGRAM, ARGUMENT]` or a `url`."
            raise reader.error(("servers", name), "the name is not plain, or the command is empty", fix)
        prefix = f"{name}_" if server.prefix is None else server.prefix
        known_tools |= {start + tool for tool in server.tools for start in (prefix, f"{name}_")}
    _check_users(document, known_tools, reader)
    _check_groups(document, known_tools, reader)
    _check_oauth(document, reader)
    if reader.only_user is None:
        groups.check_folders(document, document.http.groups, reader)
        group_values.check_values(document, reader)
        warnings += groups.consequences(document)
    # A misspelt denial would leave the tool on.
    _check_tool_names(document.tools.deny, ("tools", "deny"), known_tools, reader)
    _check_tool_names(document.tools.confirm, ("tools", "confirm"), known_tools, reader)


def check_ceiling(document: Document, tools: Collection[str], reader: Reader) -> None:
    """Run the checks that also apply to a ceiling."""
    if document.postgres:
        for name, database in document.postgres.databases.items():
            _check_database(database, ("postgres", "databases", name), known_tools=set(), reader=reader, warnings=[])
    for key in ("deny", "confirm"):
        _check_tool_names(getattr(document.tools, key), ("tools", key), set(tools), reader, is_shared=True)


def _check_tool_names(
    globs: Iterable[str], where: Where, known_tools: set[str], reader: Reader, *, is_shared: bool = False
) -> None:
    for index, glob in enumerate(globs):
        # A file that many policies share may name a server that this one lacks.
        may_be_absent = is_shared or reader.is_inherited((*where, index))
        if _names_a_tool(glob, known_tools):
            continue
        if not may_be_absent or get_close_matches(glob, known_tools, n=1, cutoff=_TYPO_SIMILARITY):
            raise reader.error((*where, index), f"no tool is named '{glob}'", suggest(glob, sorted(known_tools)))


def _names_a_tool(glob: str, known_tools: set[str]) -> bool:
    """Whether the glob matches a known tool.

    It is tried both ways, since a third party's tools may be known only as globs.
    """
    return bool(first_match([glob], *known_tools) or first_match(known_tools, glob))


def _check_users(document: Document, known_tools: set[str], reader: Reader) -> None:
    databases = document.postgres.databases if document.postgres else {}
    hashes: set[str] = set()
    for name, user in document.http.users.items():
        where = ("http", "users", name)
        digest = user.token_sha256
        if digest is not None:
            if not re.fullmatch("[0-9a-f]{64}", digest) or digest in hashes:
                problem = "this is no SHA-256, or another user's"
                raise reader.error((*where, "token_sha256"), problem, "Run `stockade token`.")
            hashes.add(digest)
        for database in sorted({*user.databases, *user.writers}):
            if database not in databases:
                raise reader.error(where, f"no database is named '{database}'", suggest(database, databases))
        for database in user.databases:
            # Without a writer, this user's writes would run, and could return rows, under the shared login.
            if databases[database].writes and database not in user.writers:
                problem = f"'{database}' has writes, but this user has no writer"
                raise reader.error(where, problem, f"Add `writers: {{{database}: URL}}`.")
        _check_tool_names(user.tools or (), (*where, "tools"), known_tools, reader)


def _check_groups(document: Document, known_tools: set[str], reader: Reader) -> None:
    for name, group in document.http.groups.items():
        where = ("http", "groups", name)
        if group.claim and not document.http.oauth:
            raise reader.error((*where, "claim"), "only an OAuth token has claims", "Set http.oauth, or list `users`.")
        for index, user in enumerate(group.users):
            is_known = user == EVERYONE or user in document.http.users
            if reader.only_user is None and not document.http.oauth and not is_known:
                fix = suggest(user, list(document.http.users)[:50])
                raise reader.error((*where, "users", index), f"no user is named '{user}'", fix)
        for server, credentials in group.servers.items():
            if server not in document.servers:
                raise reader.error(where, f"no server is named '{server}'", suggest(server, document.servers))
            is_remote = document.servers[server].url is not None
            has_wrong_key = bool(credentials.env if is_remote else credentials.headers)
            if has_wrong_key:
                problem = "a server with a `url` has `headers`, and any other `env`"
                raise reader.error((*where, "servers", server), problem, "Use the other key.")
        _check_tool_names(group.tools or (), (*where, "tools"), known_tools, reader)


def _check_oauth(document: Document, reader: Reader) -> None:
    oauth = document.http.oauth
    if not oauth:
        return
    for index, scope in enumerate(oauth.scopes):
        if not re.fullmatch(r"[!#-\[\]-~]+", scope):
            raise reader.error(("http", "oauth", "scopes", index), "this is no scope", "List each by itself.")
    for key, url in (("issuer", oauth.issuer), ("jwks_uri", oauth.jwks_uri)):
        if url and not SAFE_URL.match(url):
            raise reader.error(("http", "oauth", key), "keys must be fetched over https", "Write an https:// URL.")


def _check_database(
    database: Database, where: Where, known_tools: set[str], reader: Reader, warnings: list[str]
) -> None:
    lists = {
        ("tables",): database.tables or (),
        ("hide_tables",): database.hide_tables,
        ("hide_columns",): database.hide_columns,
        ("row_filters",): tuple(database.row_filters),
        ("functions",): database.functions,
        ("writes", "tables"): database.writes.tables if database.writes else (),
        ("writes", "side_effects"): database.writes.side_effects if database.writes else (),
    }
    for keys, patterns in lists.items():
        for index, pattern in enumerate(patterns):
            try:
                table_rules.parts(pattern, 3 if keys == ("hide_columns",) else 2)
            except BadValue as bad:
                raise reader.error((*where, *keys, index), bad.problem, bad.fix) from None
    if database.enforce == "statement":
        if database.row_filters:
            fix = "Remove `enforce: statement`, and run `stockade role`."
            raise reader.error((*where, "row_filters"), "only the database can enforce a row filter", fix)
        warnings.append(f"Database {where[-1]}: table and column rules are best effort (enforce: statement).")
    if database.allow_privileged_role:
        warnings.append(f"Database {where[-1]}: a privileged login is accepted (allow_privileged_role).")
    for name, query in database.queries.items():
        _check_query(name, query, (*where, "queries", name), known_tools, reader)
        known_tools.add(name)


def _check_query(name: str, query: NamedQuery, where: Where, known_tools: set[str], reader: Reader) -> None:
    if name in known_tools or not _NAME.fullmatch(name):
        raise reader.error(where, f"'{name}' is taken or is no tool name", "Use a new name of letters, digits and _.")
    in_sql = {parameter for parameter in PLACEHOLDER.findall(query.sql) if parameter}
    unmatched = in_sql.symmetric_difference(query.parameters)
    if unmatched:
        parameter = min(unmatched)
        problem = f"the parameter '{parameter}' is in only one of `sql` and `parameters`"
        raise reader.error(where, problem, f"Write %({parameter})s in the SQL, and give its type under `parameters`.")
