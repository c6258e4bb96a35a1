"""`stockade role`: a least-privilege PostgreSQL login."""

import hmac
import re
import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import click

from stockade.calls.text import one_line, printable, redact
from stockade.calls.tool import Denied, Failure
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade.postgres import drift, mark, pg_catalog, url
from stockade.postgres.connection import Connection
from stockade.postgres.mark import Fetch, shortened
from stockade.postgres.role import RoleScript, drop_view_statements
from stockade_policy.loading.load import config_folder
from stockade_policy.model import Database
from stockade_policy.scalars import suggest

# The printed URL keeps the administrator's options, except those that say who connects.
_NOT_KEPT = ("host", "port", "dbname", "user", "password", "passfile", "sslcert", "sslkey", "sslpassword", "service")
_ROLE_OPTION = re.compile(r"(^|\s)(-c\s*|--)(role|session[-_]authorization)=\S*", re.IGNORECASE)
_ABOUT = """SELECT session_user AS role,
    EXISTS (SELECT FROM pg_roles WHERE rolname = 'neon_superuser')
        OR current_setting('neon.tenant_id', true) IS NOT NULL AS is_neon"""


def _database(policy_file: str | None, name: str | None) -> Database:
    section = load_policy(policy_file).document.postgres
    databases = section.databases if section else {}
    if not policy_file or (not databases and not name):
        return Database("")
    if name not in databases and (name or len(databases) > 1):
        raise UserError(f"Say which of the policy's databases, with --database. {suggest(name or '', databases)}")
    return databases[name or next(iter(databases))]


def _password(login: str, suffix: str, place: url.Parameters, present_url: str, *, new: bool) -> str:
    """The same on each run, so that following a changed policy does not lock a running server out."""
    with suppress(Failure):
        present = url.parse(present_url)
        if not new and present.get("user") == login + suffix and "password" in present:
            return present["password"]
    seed = Path(config_folder(), "role-seed")
    if new or not seed.exists():
        seed.parent.mkdir(parents=True, exist_ok=True)
        seed.touch(0o600)
        seed.write_text(secrets.token_hex())
    return hmac.new(seed.read_bytes(), f"{login}@{url.addresses(place)}".encode(), "sha256").hexdigest()[:40]


def role(
    admin_url: str,
    apply: bool,
    check: bool,
    drop_views: bool,
    database: str | None,
    name: str | None,
    new_password: bool,
    policy_file: str | None,
) -> None:
    if apply + check + drop_views > 1:
        raise UserError("Give only one of --apply, --check and --drop-views.")
    rules = _database(policy_file, database)
    with as_user_errors():
        place = url.complete(admin_url)
        reader = shortened(name) if name else mark.usual_name(place["dbname"])
        logins = {reader: rules.url}
        if rules.writes:
            logins[shortened(f"{reader}_writer")] = rules.writes.url
        try:
            connection = Connection(place)
            connection.run([("BEGIN", ())])
            if check:
                return _check(connection.fetch, rules, list(logins))
            if drop_views:
                return _drop_views(connection, reader)
            (about,) = connection.fetch(_ABOUT)
            suffix = mark.routing_suffix(place["user"], about["role"])
            passwords = {login: _password(login, suffix, place, old, new=new_password) for login, old in logins.items()}
            is_neon = about["is_neon"] or place["host"].endswith(".neon.tech")  # which refuses a hashed password
            # Hashed, so that neither the script nor the server's log holds a password.
            hashed = {login: connection.scram_verifier(password) for login, password in passwords.items()}
            plan = RoleScript(connection.fetch, rules, passwords if is_neon else hashed, as_me=apply)
            statements = list(plan.statements())
            plan.notes += _gains(connection.fetch, rules, reader, plan.left_out)
            if apply:
                _run(connection, statements)
                _verify(connection.fetch, rules, list(logins))
                connection.run([("COMMIT", ())])
        except (Failure, Denied, OSError) as error:
            said = redact(str(error), [place.get("password", "")])
            raise UserError(printable(f"{said}\nNothing was changed.")) from None
    if not apply:
        say("\n".join(f"{statement};" for statement in ("BEGIN", *statements, "COMMIT")))
    for note in plan.notes:
        click.echo(note, err=True)
    kept = _kept_options(admin_url)
    for (login, password), label in zip(passwords.items(), ("url", "writes.url"), strict=False):
        address = f"postgresql://{url.authority(place | {'user': login + suffix}, password)}"
        address += f"/{quote(place['dbname'], '')}"
        if kept:
            address += f"?{kept}"
        # Without --apply, stdout is the script for an administrator, who does not need the password.
        click.echo(f"{label}: {address}", err=not apply)


def _kept_options(admin_url: str) -> str:
    kept = {key: value for key, value in url.parse(admin_url).items() if key not in _NOT_KEPT}
    kept["options"] = _ROLE_OPTION.sub("", kept.get("options", "")).strip()
    return urlencode({key: value for key, value in kept.items() if value}, quote_via=quote)


def _run(connection: Connection, statements: list[str]) -> None:
    for statement in statements:
        try:
            connection.run([(statement, ())])
        except Failure as error:
            raise Failure(f"{error}\nIn: {statement.partition(' PASSWORD ')[0][:500]}") from None


def _drop_views(connection: Connection, reader: str) -> None:
    if not mark.of_role(connection.fetch, reader):
        raise Failure(f"There is no login {reader} that this command has made. Give its name with --name.")
    statements = list(drop_view_statements(pg_catalog.PgCatalog(connection.fetch, Database("")), reader))
    _run(connection, [*statements, "COMMIT"])
    say(f"Views dropped: {len(statements)}. Their tables are withheld until you run this with --apply.")


def _check(ask: Fetch, rules: Database, logins: list[str]) -> None:
    found = list(drift.differences(ask, rules, logins))
    for line in found:
        say(one_line(line))
    if found:
        say("Once the policy is as you want it, run this again with --apply in place of --check.")
        raise SystemExit(1)
    say("The login matches the policy.")


def _gains(ask: Fetch, rules: Database, reader: str, left_out: list[int]) -> list[str]:
    """Of a login that exists. A renamed column may be one that a rule used to hide."""
    if not mark.exists(ask, reader):
        return []
    catalog = pg_catalog.PgCatalog(ask, rules)
    gains = drift.unreadable(catalog, catalog.rights(reader), left_out)
    return [one_line(f"Becomes readable: {what}") for what in gains]


def _verify(ask: Fetch, rules: Database, logins: list[str]) -> None:
    catalog = pg_catalog.PgCatalog(ask, rules)
    reader = logins[0]
    for login in logins:
        problem = pg_catalog.power(ask, login)
        excess = list(catalog.excess(catalog.rights(login), "" if login == reader else reader).values())
        if excess and not problem:
            problem = f"could still {', '.join(excess[:5])}"
        if problem:
            raise Failure(f"The login {login} {problem}. A grant to PUBLIC or another role allows that: revoke it.")
