"""What a policy means for one of the users of an HTTP server."""

import re
from urllib.parse import quote

from msgspec.structs import replace

from stockade_policy.loading.reader import Reader
from stockade_policy.model import Document, Postgres
from stockade_policy.scalars import BadValue

MAX_NAME = 200
NOBODY = "%user"  # no name is spelt so; it stands in where the policy is read for no user in particular


def spelt(name: str) -> str:
    """For `${user}`: one harmless folder name, which differs for each user."""
    text = re.sub(r"^[.-]|~", lambda found: f"%{ord(found[0]):02X}", quote(name, "@+", errors="surrogatepass"))
    if not 0 < len(text) <= MAX_NAME:
        raise BadValue("the user's name is empty or too long", f"Use up to {MAX_NAME} plain characters.")
    return text


def with_own_logins(document: Document, name: str, reader: Reader) -> Document:
    if not (user := document.http.users.get(name)) or not document.postgres:
        return document
    databases = dict(document.postgres.databases)
    for key, urls, suffix in (("databases", user.databases, "url"), ("writers", user.writers, "writes.url")):
        for which, url in urls.items():
            old = databases[which]
            new = replace(old, writes=replace(old.writes, url=url)) if key == "writers" and old.writes else old
            databases[which] = replace(old, url=url) if key == "databases" else new
            reader.out_of_service.pop(shared := f"postgres.databases.{which}.{suffix}", None)
            if problem := reader.out_of_service.get(f"http.users.{name}.{key}.{which}"):
                reader.out_of_service[shared] = problem
    return replace(document, postgres=Postgres(databases))
