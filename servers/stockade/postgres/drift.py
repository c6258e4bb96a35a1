"""How the logins differ from those that `stockade role --apply` would make now."""

from collections.abc import Iterator

from stockade.postgres import mark, pg_catalog
from stockade.postgres.mark import Fetch
from stockade.postgres.pg_catalog import PgCatalog, Rights
from stockade.postgres.role_views import seal
from stockade_policy import tables
from stockade_policy.model import Database
from stockade_policy.scalars import BadValue
from stockade_policy.tables import Relation, TableAccess

_MONITORING = "SELECT FROM pg_roles WHERE rolname = $1 AND pg_has_role($2::name, oid, 'MEMBER')"


def _offered(catalog: PgCatalog, left_out: list[int]) -> Iterator[tuple[Relation, TableAccess]]:
    for oid, access in catalog.access.items():
        if not access.withheld and oid not in catalog.extensions and oid not in left_out:
            yield catalog.relations[oid], access


def unreadable(catalog: PgCatalog, rights: Rights, left_out: list[int]) -> Iterator[str]:
    """Yield what the policy offers and the login cannot read."""
    readable = catalog.readable(rights)
    seals = {table.oid: catalog.views.seals[oid] for oid, table in catalog.stand_ins.items() if oid in rights}
    for relation, access in _offered(catalog, left_out):
        visible = access.visible(relation.columns)
        if relation.oid not in readable:
            if visible:
                yield f"{relation} ({', '.join(visible)})"
            continue
        yield from (f"{relation}.{column}" for column in visible if column not in readable[relation.oid])
        if seals.get(relation.oid) not in (None, seal(access), seal(TableAccess())):
            yield f"any rows of {relation} that only its earlier filter left out"


def _unwritable(catalog: PgCatalog, rights: Rights, database: Database, left_out: list[int]) -> Iterator[str]:
    written = {catalog.table_of(oid).oid for oid, right in rights.items() if right.writes}
    for relation, _ in _offered(catalog, left_out):
        if tables.may_be_affected(database, relation) and relation.oid not in written:
            yield str(relation)


def differences(fetch: Fetch, database: Database, logins: list[str]) -> Iterator[str]:
    """Yield a sentence for each difference. The first of `logins` is the reader."""
    reader = logins[0]
    marks = {login: mark.of_role(fetch, login) for login in logins}
    made = marks[reader]
    try:
        catalog = PgCatalog(fetch, database, made.matched if made else {})
    except BadValue as bad:
        yield f"In the policy, {bad.problem}. {bad.fix}"
        return
    for rule in catalog.stale:
        yield f"The rule {rule} no longer matches anything. If what it hid has a new name, put that in the policy."
    for login, made in marks.items():
        if not made:
            yield f"There is no login {login} that this command has made."
            continue
        if made.has_views_for_hidden_columns:
            yield f"{login} was made by an earlier version, whose views stand in the way of migrations."
        if power := pg_catalog.power(fetch, login):
            yield f"{login} {power}."
        rights = catalog.rights(login)
        for what in catalog.excess(rights, "" if login == reader else reader).values():
            yield f"{login} can {what}, which the policy does not grant."
        if login != reader:
            yield from (
                f"{login} cannot change {name}." for name in _unwritable(catalog, rights, database, made.left_out)
            )
            continue
        yield from (f"{login} cannot read {what}." for what in unreadable(catalog, rights, made.left_out))
        if database.monitor and not pg_catalog.may_monitor(fetch, login):
            yield f"{login} lacks what `monitor` needs."
        elif not database.monitor and fetch(_MONITORING, mark.shortened(f"{login}_monitor"), login):
            yield f"{login} can monitor, which the policy does not grant."
