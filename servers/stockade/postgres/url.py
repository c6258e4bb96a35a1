"""A connection URL to libpq's parameters, completed as psql would from the environment and the user's files.

The front does this, so that a worker needs none of those files. No error repeats any part of a URL.
"""

import configparser
import getpass
import os
import re
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from stockade.calls.tool import Failure

Parameters = dict[str, str]

CERTIFICATE_FILES = {
    "sslrootcert": "root.crt", "sslcert": "postgresql.crt", "sslkey": "postgresql.key", "sslcrl": "root.crl",
}  # fmt: skip
_FROM_ENVIRONMENT = {
    name: f"PG{name.upper().replace('_', '')}"
    for name in ("host", "hostaddr", "port", "user", "password", "passfile", "options", "channel_binding", "sslmode")
} | {"dbname": "PGDATABASE", "connect_timeout": "PGCONNECT_TIMEOUT", **{k: f"PG{k.upper()}" for k in CERTIFICATE_FILES}}
_HOST = re.compile(r"(?:\[([^\]]+)\]|([\w.%-]*))(?::(\d{0,5}))?")
_PAIR = re.compile(r"\s*(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)*))\s*")
_MALFORMED = (
    "The database URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
    "and percent-encode any of @ : / ? # % in the password."
)


def parse(url: str) -> Parameters:
    scheme, _, rest = url.strip().partition("://")
    if not re.fullmatch(r"postgres(ql)?(\+\w+)?", scheme):
        if not url.strip() or _PAIR.sub("", url):
            raise Failure(_MALFORMED)
        return {key: re.sub(r"\\(.)", r"\1", quoted or plain) for key, quoted, plain in _PAIR.findall(url)}
    query = re.search(r"\?\w+=[^?]*$", rest)
    login, _, place = rest[: query.start() if query else None].rpartition("@")
    (user, _, password), (hosts, _, name) = login.partition(":"), place.partition("/")
    addresses = [found for host in hosts.split(",") if (found := _HOST.fullmatch(host))]
    if len(addresses) <= hosts.count(","):
        raise Failure(_MALFORMED)
    as_typed = re.search(r"[@/]|%(?![0-9a-fA-F]{2})", password)  # nobody encoded this one
    found_in_url = {
        "user": unquote(user),
        "password": password if as_typed else unquote(password),
        "host": ",".join(unquote(address[1] or address[2]) for address in addresses),
        "port": ",".join(address[3] or "" for address in addresses),
        "dbname": unquote(name),
    }
    for key, _, value in (pair.partition("=") for pair in (query[0][1:].split("&") if query else ())):
        found_in_url |= {"sslmode": "require"} if (key, value) == ("ssl", "true") else {key: unquote(value)}
    return {key: value for key, value in found_in_url.items() if value.strip(",")}


def complete(url: str) -> Parameters:
    given = parse(url)
    found = {key: value for key, name in _FROM_ENVIRONMENT.items() if (value := os.environ.get(name))}
    found |= _service(given.pop("service", "") or os.environ.get("PGSERVICE", "")) | given
    found.setdefault("user", getpass.getuser())
    sockets = (path for path in ("/var/run/postgresql", "/tmp") if os.path.exists(socket_path(path, found.get("port"))))
    defaults = {
        "dbname": found["user"],
        "connect_timeout": "5",
        "application_name": "stockade",
        "gssencmode": "disable",
    }
    found = defaults | {"host": found.get("hostaddr") or next(sockets, "localhost")} | found
    if found.get("sslrootcert") == "system":  # the bundled libpq looks elsewhere
        found = {"sslmode": "verify-full"} | found | {"sslrootcert": ssl.get_default_verify_paths().cafile or ""}
    for key, name in CERTIFICATE_FILES.items():
        path = os.path.abspath(os.path.expanduser(found.get(key) or f"~/.postgresql/{name}"))
        found |= {key: path} if key in found or os.path.exists(path) else {}
    passfile = os.path.expanduser(found.pop("passfile", "~/.pgpass"))
    if "password" not in found and (password := _stored_password(found, passfile)):
        found["password"] = password
    return found


def socket_path(folder: str, port: object) -> str:
    return f"{folder}/.s.PGSQL.{port or 5432}"


def addresses(parameters: Parameters) -> list[tuple[str, int]]:
    """Each host, or folder of a socket, with its port."""
    hosts, ports = (parameters.get("hostaddr") or parameters["host"]).split(","), parameters.get("port", "").split(",")
    ports *= len(hosts) if len(ports) == 1 else 1
    if len(ports) != len(hosts) or not all(
        re.fullmatch(r"\d{0,5}", port) and int(port or 1) < 1 << 16 for port in ports
    ):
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
    return dict(services[name])


def _stored_password(found: Parameters, path: str) -> str:
    host, port = found["host"].split(",")[0], addresses(found)[0][1]
    wanted = [{host, "localhost"} if host.startswith("/") else {host}, {str(port)}, {found["dbname"]}, {found["user"]}]
    with suppress(OSError):
        if os.stat(path).st_mode & 0o077:  # as libpq does
            return ""
        for line in Path(path).read_text("utf-8-sig", "replace").splitlines():
            fields = [re.sub(r"\\(.)", r"\1", field) for field in re.findall(r"((?:[^:\\]|\\.)*):", f"{line}:")]
            if len(fields) >= 5 and all(field in {"*", *names} for field, names in zip(fields, wanted, strict=False)):
                return fields[4]
    return ""


def authority(parameters: Parameters, password: str = "") -> str:
    """`USER@HOST:PORT`, as in a URL."""
    names = parameters["host"].split(",")
    hosts = (f"[{name}]" if ":" in name else quote(name, "") for name in names)
    places = ",".join(f"{host}:{port}" for host, (_, port) in zip(hosts, addresses(parameters), strict=False))
    return f"{quote(parameters['user'], '')}{':' * bool(password)}{quote(password, '')}@{places}"
