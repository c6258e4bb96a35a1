"""A connection URL to libpq's parameters, completed as psql would from the environment and the user's files.

The front does this, so that a worker needs none of those files. No error repeats any part of a URL.
libpq's own parser does not serve here: it is slow to import, misreads a password that is not percent-encoded, and
quotes its input in errors.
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
    "host": "PGHOST", "hostaddr": "PGHOSTADDR", "port": "PGPORT", "dbname": "PGDATABASE", "user": "PGUSER",
    "password": "PGPASSWORD", "passfile": "PGPASSFILE", "options": "PGOPTIONS", "connect_timeout": "PGCONNECT_TIMEOUT",
    "channel_binding": "PGCHANNELBINDING", "sslmode": "PGSSLMODE", "sslrootcert": "PGSSLROOTCERT",
    "sslcert": "PGSSLCERT", "sslkey": "PGSSLKEY", "sslcrl": "PGSSLCRL",
}  # fmt: skip
_HOST = re.compile(r"(?:\[([^\]]+)\]|([\w.%-]*))(?::(\d{0,5}))?")
_PAIR = re.compile(r"\s*(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)*))\s*")
_MALFORMED = (
    "The database URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
    "and percent-encode any of @ : / ? # % in the password."
)


def parse(url: str) -> Parameters:
    scheme, _, rest = url.strip().partition("://")
    if re.fullmatch(r"postgres(ql)?(\+\w+)?", scheme):
        return _parse_url(rest)
    if not url.strip() or _PAIR.sub("", url):
        raise Failure(_MALFORMED)
    return {key: _unescaped(quoted or plain) for key, quoted, plain in _PAIR.findall(url)}


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _parse_url(rest: str) -> Parameters:
    """`rest` is what follows `://`."""
    options = []
    if query := re.search(r"\?\w+=[^?]*$", rest):
        options = query[0][1:].split("&")
        rest = rest[: query.start()]
    login, _, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    authorities, _, name = place.partition("/")
    hosts = []
    ports = []
    for text in authorities.split(","):
        address = _HOST.fullmatch(text)
        if not address:
            raise Failure(_MALFORMED)
        hosts.append(unquote(address[1] or address[2]))
        ports.append(address[3] or "")
    unencoded = re.search(r"[@/]|%(?![0-9a-fA-F]{2})", password)
    found = {
        "user": unquote(user),
        "password": password if unencoded else unquote(password),
        "host": ",".join(hosts),
        "port": ",".join(ports),
        "dbname": unquote(name),
    }
    for option in options:
        key, _, value = option.partition("=")
        if option == "ssl=true":
            found["sslmode"] = "require"
        else:
            found[key] = unquote(value)
    return {key: value for key, value in found.items() if value.strip(",")}


def complete(url: str) -> Parameters:
    given = parse(url)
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
    if found.get("sslrootcert") == "system":  # the bundled libpq would look in the wrong place
        found.setdefault("sslmode", "verify-full")
        found["sslrootcert"] = ssl.get_default_verify_paths().cafile or ""
    for key, name in CERTIFICATE_FILES.items():
        path = os.path.abspath(os.path.expanduser(found.get(key) or f"~/.postgresql/{name}"))
        if key in found or os.path.exists(path):
            found[key] = path
    passfile = os.path.expanduser(found.pop("passfile", "~/.pgpass"))
    if "password" not in found and (password := _stored_password(found, passfile)):
        found["password"] = password
    return found


def _local_host(port: str | None) -> str:
    for folder in ("/var/run/postgresql", "/tmp"):
        if os.path.exists(socket_path(folder, port)):
            return folder
    return "localhost"


def socket_path(folder: str, port: object) -> str:
    return f"{folder}/.s.PGSQL.{port or 5432}"


def addresses(parameters: Parameters) -> list[tuple[str, int]]:
    """Each host, or folder of a socket, with its port."""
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
    return dict(services[name])


def _stored_password(found: Parameters, path: str) -> str:
    host = found["host"].split(",")[0]
    _, port = addresses(found)[0]
    hosts = {host, "localhost"} if host.startswith("/") else {host}
    wanted = [hosts, {str(port)}, {found["dbname"]}, {found["user"]}]
    with suppress(OSError):
        if os.stat(path).st_mode & 0o077:  # as libpq does
            return ""
        for line in Path(path).read_text("utf-8-sig", "replace").splitlines():
            fields = [_unescaped(field) for field in re.findall(r"((?:[^:\\]|\\.)*):", f"{line}:")]
            if len(fields) >= 5 and all(field in {"*", *names} for field, names in zip(fields, wanted, strict=False)):
                return fields[4]
    return ""


def authority(parameters: Parameters, password: str = "") -> str:
    """`USER@HOST:PORT`, as in a URL."""
    names = parameters["host"].split(",")
    hosts = (f"[{name}]" if ":" in name else quote(name, "") for name in names)
    places = ",".join(f"{host}:{port}" for host, (_, port) in zip(hosts, addresses(parameters), strict=False))
    login = quote(parameters["user"], "")
    if password:
        login += ":" + quote(password, "")
    return f"{login}@{places}"
