"""What a policy means for one of the users of an HTTP server."""

import re
from urllib.parse import quote

from msgspec.structs import replace

from stockade_policy.loading.reader import Reader
from stockade_policy.model import Document, Postgres
from stockade_policy.scalars import BadValue

MAX_NAME = 200
NOBODY = "%user"  # the value of `${user}` when there is no particular user; no real name escapes to this


def spelt(name: str) -> str:
    """Return the value of `${user}`: the name, escaped into one safe folder name that differs for each user."""
    text = quote(name, safe="@+", errors="surrogatepass")
    # `quote` keeps these, but they could make `..`, an option or a home folder.
    text = re.sub(r"^[.-]|~", lambda found: f"%{ord(found[0]):02X}", text)
    if not 0 < len(text) <= MAX_NAME:
        raise BadValue("the user's name is empty or too long", f"Use up to {MAX_NAME} plain characters.")
    return text


def with_own_logins(document: Document, name: str, reader: Reader) -> Document:
    """The document with this user's database URLs in place of the shared ones."""
    user = document.http.users.get(name)
    if not user or not document.postgres:
        return document
    databases = dict(document.postgres.databases)
    for database, url in user.databases.items():
        databases[database] = replace(databases[database], url=url)
        _use_own_login_status(reader, f"postgres.databases.{database}.url", f"http.users.{name}.databases.{database}")
    for database, url in user.writers.items():
        if writes := databases[database].writes:
            databases[database] = replace(databases[database], writes=replace(writes, url=url))
        _use_own_login_status(
            reader, f"postgres.databases.{database}.writes.url", f"http.users.{name}.writers.{database}"
        )
    return replace(document, postgres=Postgres(databases))


def _use_own_login_status(reader: Reader, shared_key: str, own_key: str) -> None:
    """A login is out of service for this user only if a variable in their own URL is unset."""
    reader.out_of_service.pop(shared_key, None)
    if problem := reader.out_of_service.get(own_key):
        reader.out_of_service[shared_key] = problem
