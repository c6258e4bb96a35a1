"""Turns a connection URL into libpq's parameters, completed from the environment and the user's files as psql would.

The monitor does this, so that a worker needs none of those files. No error repeats any part of a URL, which may hold a
password.
"""

import configparser
import getpass
import math
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from stockade.calls.tool import Failure
from stockade.postgres.foreign_options import SSL_MODES, is_safe_to_ignore
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue

Parameters = dict[str, str]

CERTIFICATE_FILES = {
    "sslrootcert": "root.crt", "sslcert": "postgresql.crt", "sslkey": "postgresql.key", "sslcrl": "root.crl",
}  # fmt: skip
_FROM_ENVIRONMENT = {
    "host": "PGHOST", "hostaddr": "PGHOSTADDR", "port": "PGPORT", "dbname": "PGDATABASE", "user": "PGUSER",
    "password": "PGPASSWORD", "passfile": "PGPASSFILE", "options": "PGOPTIONS", "connect_timeout": "PGCONNECT_TIMEOUT",
    "channel_binding": "PGCHANNELBINDING", "sslmode": "PGSSLMODE", "sslrootcert": "PGSSLROOTCERT",
    "sslcert": "PGSSLCERT", "sslkey": "PGSSLKEY", "sslcrl": "PGSSLCRL", "client_encoding": "PGCLIENTENCODING",
}  # fmt: skip
_QUERY = re.compile(r"\?[\w.\[\]-]+=[^?]*$")
_REQUIRESSL = re.compile(r"(^|[\s'])requiressl\s*=")  # libpq lets this obsolete option replace a stricter `sslmode`
_OBSOLETE_OPTION = "The database's settings have the obsolete option requiressl. Write sslmode in its place."
_MALFORMED = (
    "The database URL is malformed, or has an option that libpq does not know. Write "
    "postgresql://USER:PASSWORD@HOST:PORT/NAME, and percent-encode any of @ : / ? # % in the password."
)


def parse(url: str, *, skip_unknown: bool = False) -> Parameters:
    """Return the parameters in a URL, or in libpq's `key=value` form. Never connect with those of `skip_unknown`."""
    # psycopg is slow to import, and a server without a database never needs it.
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    scheme, _, rest = url.strip().partition("://")
    is_url = re.fullmatch(r"postgres(ql)?(\+\w+)?", scheme)  # SQLAlchemy adds the driver's name
    if not url.strip() or "\0" in url:
        raise Failure(_MALFORMED)
    if not is_url and not skip_unknown and _REQUIRESSL.search(url):
        raise Failure(_OBSOLETE_OPTION)
    try:
        found = conninfo_to_dict(f"postgresql://{_percent_encoded(rest, skip_unknown)}" if is_url else url)
    except (Error, UnicodeError):  # libpq's message quotes its input
        raise Failure(_MALFORMED) from None
    parameters = {key: str(value) for key, value in found.items()}
    if not is_url:
        return parameters
    if not re.fullmatch(r"[\d,]*", parameters.get("port", "")):  # a password, in a URL that lacks its host
        raise Failure(_MALFORMED)
    return {key: value for key, value in parameters.items() if value.strip(",")}


def _percent_encoded(rest: str, skip_unknown: bool) -> str:
    """Return what follows `://`, with any special character that was left bare percent-encoded.

    libpq would take the part of a password that follows a bare `@` for the host, and show it in errors.
    """
    options = []
    if query := _QUERY.search(rest):
        rest = rest[: query.start()]
        options = _options_for_libpq(query[0].removeprefix("?"), skip_unknown)
    login, _, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    place = place.removesuffix("?")
    if "?" in place:  # options that were not recognised: they would be lost, and shown as the database's name
        raise Failure(_MALFORMED)
    hosts, _, name = place.partition("/")
    is_bare = re.search(r"[@/]|%(?![0-9a-fA-F]{2})", password)
    password = quote(password, "") if is_bare else _encoded(password)
    return f"{_encoded(user)}:{password}@{hosts}/{_encoded(name)}?{'&'.join(options)}"


def _options_for_libpq(query: str, skip_unknown: bool) -> list[str]:
    """Return the URL's options as libpq spells them. An unknown one is refused: it could be a misspelt `sslmode`."""
    from psycopg import pq

    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    options: list[str] = []
    for number, option in enumerate(filter(None, query.split("&")), 1):
        key, _, value = option.partition("=")
        if key == "ssl" and value.lower() in SSL_MODES:  # it goes first, so that an `sslmode` wins
            options.insert(0, f"sslmode={SSL_MODES[value.lower()]}")
        elif key in known:
            if value:
                options.append(f"{key}={_encoded(value)}")
        elif "@" in option:  # the `?` was a part of the password
            raise Failure(_MALFORMED)
        elif not skip_unknown and not is_safe_to_ignore(key, value):
            raise Failure(
                f"Option {number} after the `?` of the database URL is not one of libpq's current options, and is not "
                "safe to ignore. Correct its spelling, write libpq's option for it (such as sslmode), or remove it."
            )
    return options


def timeout(url: str) -> float:
    """Return node-postgres's `statement_timeout` option in seconds, or infinity if the URL sets no limit."""
    query = _QUERY.search(url.strip())
    found = query and re.search(r"[?&]statement_timeout=(\d{1,9})(&|$)", query[0])
    return int(found[1]) / 1000 if found and int(found[1]) else math.inf


def _encoded(text: str) -> str:
    return quote(unquote(text), "")


def complete(url: str, *, verify_tls: bool = False) -> Parameters:
    return _completed(parse(url), verify_tls=verify_tls)


def _completed(given: Parameters, *, verify_tls: bool = False) -> Parameters:
    service = given.pop("service", "") or os.environ.get("PGSERVICE", "")
    found = {key: os.environ[name] for key, name in _FROM_ENVIRONMENT.items() if os.environ.get(name)}
    found |= _service(service)
    found |= given
    found.setdefault("user", getpass.getuser())
    found.setdefault("dbname", found["user"])
    found.setdefault("host", found.get("hostaddr") or _local_host(found.get("port")))
    found.setdefault("connect_timeout", "5")
    found.setdefault("application_name", "stockade")
    found.setdefault("gssencmode", "disable")
    _complete_tls(found, verify_tls)
    passfile = os.path.expanduser(found.pop("passfile", "~/.pgpass"))
    if "password" not in found and (password := _stored_password(found, passfile)):
        found["password"] = password
    return found


def _comparable_addresses(found: Parameters) -> set[tuple[str, int]]:
    """A host's name is the same in any case. A socket's folder is not."""
    return {(host if host.startswith("/") else host.lower(), port) for host, port in addresses(found)}


def is_same_database(listed: str, url: str) -> bool:
    """Return whether `url` reaches the database that a ceiling has `listed`.

    `listed` is not completed from the environment, which the user controls. The user name and the database's name must
    match only if `listed` has them. An unknown option of `url` changes no address, and is refused when that is used.
    One of `listed` raises `BadValue`, since it may be a misspelt `dbname` or `user` that was meant as a bound.
    """
    if not listed:
        return False
    try:
        wanted = {"host": "localhost"} | parse(listed)
    except Failure as failure:
        raise BadValue("this URL cannot be used", str(failure)) from None
    try:
        given = _completed(parse(url, skip_unknown=True))
        is_there = _comparable_addresses(given) <= _comparable_addresses(wanted)
    except Failure:
        return False
    return is_there and all(given[key] == wanted[key] for key in ("dbname", "user") if key in wanted)


def unusable_urls(policy: Policy) -> Iterator[str]:
    """Yield a sentence for each database of the policy whose URL would be refused. Nothing is connected to."""
    databases = policy.document.postgres.databases if policy.document.postgres else {}
    for name, database in databases.items():
        urls = {"url": database.url, "writes.url": database.writes.url if database.writes else ""}
        for key, url in urls.items():
            try:
                if url and f"postgres.databases.{name}" not in policy.out_of_service:
                    complete(url)
            except Failure as failure:
                yield f"postgres.databases.{name}.{key}: {failure}"


def _complete_tls(found: Parameters, verify: bool) -> None:
    asks_for_tls = any(key in found for key in ("sslmode", *CERTIFICATE_FILES))
    if found.get("sslmode") == "no-verify":
        found["sslmode"] = "require"
    elif verify and asks_for_tls and found.get("sslmode") != "disable":
        found["sslmode"] = "verify-full"
    system_roots = ssl.get_default_verify_paths().cafile or ""  # the bundled libpq would look in the wrong place
    if found.get("sslrootcert") == "system":
        found.setdefault("sslmode", "verify-full")
        found["sslrootcert"] = system_roots
    for key, name in CERTIFICATE_FILES.items():
        path = os.path.abspath(os.path.expanduser(found.get(key) or f"~/.postgresql/{name}"))
        if key in found or os.path.exists(path):
            found[key] = path
    if found.get("sslmode") == "verify-full" and system_roots:
        found.setdefault("sslrootcert", system_roots)


def _local_host(port: str | None) -> str:
    for folder in ("/var/run/postgresql", "/tmp"):
        if os.path.exists(socket_path(folder, port)):
            return folder
    return "localhost"


def socket_path(folder: str, port: object) -> str:
    return f"{folder}/.s.PGSQL.{port or 5432}"


def addresses(parameters: Parameters) -> list[tuple[str, int]]:
    """Return each host, or folder of a Unix socket, with its port."""
    hosts = (parameters.get("hostaddr") or parameters["host"]).split(",")
    ports = parameters.get("port", "").split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    valid = all(re.fullmatch(r"\d{0,5}", port) and int(port or 1) <= 65535 for port in ports)
    if not valid or len(ports) != len(hosts):
        raise Failure(_MALFORMED)
    return [(host, int(port or 5432)) for host, port in zip(hosts, ports, strict=True)]


def _service(name: str) -> Parameters:
    if not name:
        return {}
    services = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error, UnicodeError):
        services.read(os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"), "utf-8-sig")
    if name not in services:
        raise Failure("The URL's service is not defined in ~/.pg_service.conf or PGSERVICEFILE.")
    if "requiressl" in services[name]:
        raise Failure(_OBSOLETE_OPTION)
    return dict(services[name])


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _stored_password(found: Parameters, path: str) -> str:
    host = found["host"].split(",")[0]
    _, port = addresses(found)[0]
    hosts = {host, "localhost"} if host.startswith("/") else {host}
    wanted = [hosts, {str(port)}, {found["dbname"]}, {found["user"]}]
    with suppress(OSError):
        if os.stat(path).st_mode & 0o077:  # like libpq, ignore a file that others have access to
            return ""
        for line in Path(path).read_text("utf-8-sig", "replace").splitlines():
            fields = [_unescaped(field) for field in re.findall(r"((?:[^:\\]|\\.)*):", f"{line}:")]
            if len(fields) >= 5 and all(field in {"*", *names} for field, names in zip(fields, wanted, strict=False)):
                return fields[4]
    return ""


def authority(parameters: Parameters, password: str = "") -> str:
    """Return `USER@HOST:PORT`, as in a URL."""
    names = parameters["host"].split(",")
    hosts = (f"[{name}]" if ":" in name else quote(name, "") for name in names)
    places = ",".join(f"{host}:{port}" for host, (_, port) in zip(hosts, addresses(parameters), strict=False))
    login = quote(parameters["user"], "")
    if password:
        login += ":" + quote(password, "")
    return f"{login}@{places}"
