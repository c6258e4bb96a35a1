"""Compares what a login can really do with what the policy grants. The server and `stockade role` share this."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from stockade.postgres import role_views
from stockade.postgres.mark import Fetch
from stockade.postgres.reach import derived, side_channels
from stockade.postgres.reach.objects import USER_RELATION, Objects
from stockade.postgres.reach.walk import Walk
from stockade.postgres.role_views import seal
from stockade_policy import table_rules, tables
from stockade_policy.model import Database
from stockade_policy.tables import Matched, Relation, TableAccess

Rights = dict[int, "Right"]  # by relation

_POWERS = """
SELECT DISTINCT CASE
    WHEN rolsuper OR rolname IN ('rds_superuser', 'cloudsqlsuperuser', 'azure_pg_admin')
        THEN 'is or can become a superuser'
    WHEN rolname IN ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program')
      OR EXISTS (SELECT FROM pg_proc p WHERE has_function_privilege(r.oid, p.oid, 'EXECUTE') AND p.proname IN
        ('pg_read_file', 'pg_read_binary_file', 'pg_ls_dir', 'lo_import', 'lo_export', 'dblink_connect_u')
        AND p.prolang IN (12, 13)) THEN 'can reach the server''s files or programs'
    WHEN rolreplication THEN 'can copy the server''s files (REPLICATION)'
    WHEN rolcreaterole AND current_setting('server_version_num')::int < 160000
        THEN 'can grant itself roles (CREATEROLE)'
END AS power FROM pg_roles r WHERE pg_has_role($1::name, r.oid, 'MEMBER') ORDER BY 1
"""
_OF_EXTENSIONS = "SELECT objid::int8 AS oid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e'"
# The login's rights on each relation, including those of every role that it could switch to.
_RIGHTS = f"""
SELECT c.oid::int8, has_table_privilege(r.oid, c.oid, 'DELETE, TRUNCATE')
        OR has_any_column_privilege(r.oid, c.oid, 'INSERT, UPDATE') AS writes,
    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        AND has_column_privilege(r.oid, c.oid, attnum, 'SELECT')) AS reads,
    relrowsecurity AND (rolsuper OR rolbypassrls OR pg_has_role(r.oid, relowner, 'USAGE') AND NOT relforcerowsecurity)
        AS escapes
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, pg_roles r
WHERE {USER_RELATION} AND has_schema_privilege(r.oid, n.oid, 'USAGE') AND r.oid = ANY (ARRAY(
    SELECT o.oid FROM pg_roles o, pg_roles me WHERE me.rolname = $1 AND (o.oid = me.oid
        OR pg_has_role(me.oid, o.oid, 'MEMBER') AND NOT pg_has_role(me.oid, o.oid, 'USAGE'))))
"""
_WRITES = f"""
SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE {USER_RELATION} AND has_table_privilege(c.oid, 'INSERT, UPDATE, DELETE, TRUNCATE') LIMIT 1
"""


def power(fetch: Fetch, login: str) -> str:
    """Return what makes the login too strong to be confined by grants, or an empty string."""
    return ", and ".join(row["power"] for row in fetch(_POWERS, login) if row["power"])


def may_monitor(fetch: Fetch, login: str) -> bool:
    """Return whether the login can become a role that sees other sessions' queries."""
    return bool(fetch("SELECT WHERE pg_has_role($1::name, 'pg_read_all_stats', 'MEMBER')", login))


def can_write(fetch: Fetch) -> bool:
    return bool(fetch(_WRITES))


class Right(Struct, frozen=True):
    reads: frozenset[str] = frozenset()  # columns
    writes: bool = False
    escapes: bool = False  # whether it bypasses the table's row-level security


class PgCatalog:
    def __init__(
        self, fetch: Fetch, database: Database, matched_before: Matched | None = None, objects: Objects | None = None
    ) -> None:
        self._fetch = fetch
        self._database = database
        self._objects = objects or Objects(fetch)
        self.relations = {relation.oid: relation for relation in self._objects.user_relations()}
        self.extensions = {row["oid"] for row in fetch(_OF_EXTENSIONS)}
        self.views = role_views.RoleViews(fetch, self._objects, self.relations)
        self.stand_ins = self.views.stand_ins
        self._own = [relation for oid, relation in self.relations.items() if oid not in self.views.schemas]
        # `hiding` ignores the policy's `tables` list, since a listed view may well read a table that is not listed.
        self.hiding, self.matched, self.stale = tables.ruling(database, self._own, matched_before or {})
        self.derived = derived.Derived()
        self.side_channels = side_channels.SideChannels()
        self.sources: dict[int, list[int]] = {}  # for each view, the relations that it reads
        self.lines: dict[int, str] = {}  # for a withheld view or foreign table, the line of policy that would offer it
        if table_rules.has_rules(database):
            self._hide_indirect_paths()
        self.access = {oid: self._listed(oid, access) for oid, access in self.hiding.items()}
        self.access |= dict.fromkeys(self.views.orphans, TableAccess("enforce"))

    def _walk(self) -> Walk:
        return Walk(self._objects, self._database, self.stand_ins)

    def _hide_indirect_paths(self) -> None:
        """Also hide whatever would reveal hidden data: derived columns, related tables, and views."""
        views = [relation.oid for relation in self._own if relation.kind in ("v", "m")]
        self._objects.load_views(views)
        self.sources = {oid: [table.oid for table in self._objects.view(oid).reads] for oid in views}
        with_relatives = self.hiding | tables.withheld_relatives(self._own, self.hiding)
        self.derived = derived.find(self._fetch, self._objects, self._database, with_relatives, self._walk)
        for oid, columns in self.derived.columns.items():
            self.hiding[oid] = replace(self.hiding[oid], hidden=self.hiding[oid].hidden.union(columns))
        self.side_channels = side_channels.find(self._fetch, self._objects, self._own, self.hiding)
        self.hiding |= dict.fromkeys(
            self.side_channels.split_by_hidden, TableAccess("hide_columns of its partition key")
        )
        self.hiding |= tables.withheld_relatives(self._own, self.hiding)
        followed = [each for each in self._own if each.kind in ("v", "m", "f") and not self.hiding[each.oid].withheld]
        # All are judged before any is withheld, so that the order does not matter.
        rules = {each.oid: self._rule_against(each) for each in followed}
        self.hiding |= {oid: TableAccess(rule) for oid, rule in rules.items() if rule}

    def _rule_against(self, view: Relation) -> str:
        """Return the rule that the view or foreign table would get around, or an empty string."""
        reach = self._walk().from_relation(view)
        for read in reach.reads:
            access = self.hiding.get(read.table.oid, TableAccess())
            if read.rights == "owner" and access.keeps_back(read.columns):
                return access.rule if " of " in access.rule else f"{access.rule} of {read.table}"
        for obstacle in reach.obstacles:
            self.lines[view.oid] = obstacle.line
            return f"functions[{obstacle.function}]"
        return ""

    def _listed(self, oid: int, access: TableAccess) -> TableAccess:
        # An extension's tables, such as PostGIS's, are for everybody to read.
        is_listed = oid in self.extensions or tables.is_listed(self._database, self.relations[oid])
        return access if is_listed or access.withheld else TableAccess("tables")

    def rights(self, login: str) -> Rights:
        found: Rights = {}
        for row in self._fetch(_RIGHTS, login):
            if row["oid"] in self.relations and (row["reads"] or row["writes"]):
                known = found.get(row["oid"], Right())
                found[row["oid"]] = Right(
                    known.reads.union(row["reads"]), known.writes or row["writes"], known.escapes or row["escapes"]
                )
        return found

    def excess(self, rights: Rights, reader: str = "") -> dict[int, str]:
        """Return what a login can do beyond the policy, by table.

        For a writing login, `reader` names the reading one.
        """
        return {self.table_of(oid).oid: what for oid, what in self._excess(rights, reader)}

    def table_of(self, oid: int) -> Relation:
        """Return the table that a stand-in stands for. Any other relation is returned as it is."""
        return self.stand_ins.get(oid) or self.relations[oid]

    def readable(self, rights: Rights) -> dict[int, frozenset[str]]:
        """Return the columns that `SELECT *` gives for each table, through its stand-in if the login has one."""
        direct = {oid: right.reads for oid, right in rights.items() if oid not in self.stand_ins}
        return direct | {table.oid: rights[oid].reads for oid, table in self.stand_ins.items() if oid in rights}

    def _excess(self, rights: Rights, reader: str) -> Iterator[tuple[int, str]]:
        readers = self.rights(reader) if reader else {}
        for oid, right in rights.items():
            relation = self.relations[oid]
            source = self.stand_ins.get(oid)
            access = self.access[source.oid if source else oid]
            hidden = access.hidden
            unfiltered = access.row_filter and not (source and self.views.seals[oid] == seal(access))
            # The login's grants on it are the extension's, and the statement check refuses it.
            if oid in self.extensions and oid in self.lines:
                continue
            if right.reads and access.withheld:
                yield oid, f"read {relation}"
            elif source and oid in self.views.outdated:
                yield oid, f"read {source} through a view that names what a migration has renamed"
            elif right.reads and source and source.secured:
                yield oid, f"read {relation}, which escapes row-level security"
            elif right.reads & hidden:
                yield oid, f"read {relation}.{min(right.reads & hidden)}"
            elif right.reads and unfiltered:
                yield oid, f"read rows of {relation} that its filter leaves out"
            elif reader and oid not in self.extensions:
                theirs = readers.get(oid, Right())
                if right.reads - theirs.reads or (right.escapes and not theirs.escapes):
                    yield oid, f"read more of {relation} than the reading login"
                elif right.writes and (unfiltered or not tables.may_be_affected(self._database, source or relation)):
                    yield oid, f"change {relation}"
