"""Tells whether the catalogue is still the one that the remembered verdicts rest on.

There are two tests. If the database's snapshot is the same, nothing at all was committed, and asking costs next to
nothing. Otherwise a digest of the catalogue's rows decides. It covers each row's `xmin`, so it also notices a change
that was taken back.
"""

import time

from psycopg.pq.abc import PGresult

from stockade.postgres.connection import SqlError, Step, own, texts
from stockade.postgres.mark import Fetch

# A guard that tests only the snapshot is much cheaper to plan, but each commit trips it, which puts an error in the
# server's log. So it is used only for this long after the snapshot stayed the same from one statement to the next.
QUIET_SECONDS = 1.0

# Plain SQL has no RAISE, but reading a setting that does not exist stops the statements behind it.
_TRIPWIRE = "stockade.catalogue_may_have_changed"
# A standby's snapshot does not list running transactions, so it proves nothing there.
_SNAPSHOT = """CASE WHEN NOT pg_catalog.pg_is_in_recovery()
    THEN pg_catalog.concat(pg_catalog.txid_current_snapshot(), pg_catalog.current_setting('search_path')) END"""
# Objects that users made have oids from 16384 up. Other sessions' temporary ones come and go, and cannot be read.
_LOGIN_AND_FUNCTIONS = [
    "SELECT current_setting('search_path')",
    """SELECT (oid, rolname, rolsuper, rolinherit, rolcreaterole, rolreplication, rolbypassrls)::text FROM pg_roles
        WHERE pg_has_role(session_user, oid, 'MEMBER')""",
    "SELECT xmin::text FROM pg_auth_members",
    "SELECT xmin::text FROM pg_namespace WHERE nspname NOT LIKE 'pg\\_%'",
    """SELECT xmin::text FROM pg_proc WHERE oid >= 16384 OR proname = ANY
        ('{pg_read_file, pg_read_binary_file, pg_ls_dir, lo_import, lo_export}')""",
    # Each operator, cast, check and trigger that calls a function of the user's has a row here.
    "SELECT xmin::text FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid >= 16384",
]
_VIEWS = ["SELECT concat(xmin, ev_class::regclass) FROM pg_rewrite WHERE ev_class >= 16384"]
# Indexes and TOAST tables cannot be read either, and are most of pg_class.
_LASTING = """SELECT oid, xmin AS version FROM pg_class
    WHERE oid >= 16384 AND relpersistence <> 't' AND relkind NOT IN ('i', 'I', 't')"""
_OF_LASTING = "ANY (ARRAY(SELECT oid FROM lasting))"
_RELATIONS = [
    "SELECT version::text FROM lasting",
    f"SELECT xmin::text FROM pg_attribute WHERE attrelid = {_OF_LASTING} AND attnum > 0",
    f"SELECT xmin::text FROM pg_rewrite WHERE ev_class = {_OF_LASTING}",
    "SELECT xmin::text FROM pg_inherits",
    """SELECT concat(xmin, indexrelid::regclass) FROM pg_index
        WHERE indrelid >= 16384 AND (indnatts > 1 OR indpred IS NOT NULL)""",
    "SELECT xmin::text FROM pg_description WHERE objoid >= 16384",  # comments mark the stand-ins
]
_CONSTRAINTS = [f"SELECT xmin::text FROM pg_constraint WHERE conrelid = {_OF_LASTING}"]

# Changes to these are looked for only every few seconds.
_REST = """(SELECT concat(count(*), ' ', sum(hashtext(xmin::text))) FROM (SELECT xmin FROM pg_trigger
    UNION ALL SELECT xmin FROM pg_class WHERE relkind = 'i' AND relpersistence <> 't'
    UNION ALL SELECT xmin FROM pg_constraint
    UNION ALL SELECT xmin FROM pg_shdescription UNION ALL SELECT xmin FROM pg_db_role_setting) marks)"""

PROBE = own((f"SELECT {_SNAPSHOT}", ()))  # `CatalogueWatch.agrees` reads its result


class Stale(Exception):
    """The catalogue may have changed since the statement was judged."""


def tripped(error: SqlError) -> bool:
    return error.state == "42704" and _TRIPWIRE in error.message


class CatalogueWatch:
    def __init__(self, *, relations: bool, writer: bool) -> None:
        parts = list(_LOGIN_AND_FUNCTIONS)
        self.covers_tables = relations or writer
        parts += _RELATIONS if self.covers_tables else _VIEWS
        if writer:
            parts += _CONSTRAINTS
        self._digest_sql = f"""(WITH lasting AS ({_LASTING})
            SELECT concat(count(*), ' ', sum(hashtext(mark))) FROM ({" UNION ALL ".join(parts)}) marks (mark))"""
        # $1 is the remembered snapshot, and $2 the digest.
        self._is_same_sql = f"CASE WHEN {_SNAPSHOT} = $1 THEN true ELSE {self._digest_sql} = $2 END"
        self.in_doubt = False
        self._digest = ""
        self._rest = ""
        self._snapshot: str | None = None  # the latest snapshot under which the digest was right
        self._last_guarded: str | None = None  # the snapshot under which the last statement began
        self._quiet_until = 0.0

    def restart(self, fetch: Fetch) -> bool:
        """Take the present catalogue as the baseline, and return whether it differs from the last one."""
        rest = _REST if self.covers_tables else 0
        (now,) = fetch(f"SELECT {_SNAPSHOT} AS snapshot, {self._digest_sql} AS digest, {rest} AS rest")
        has_changed = (now["digest"], now["rest"]) != (self._digest, self._rest)
        self._digest, self._rest = now["digest"], now["rest"]
        self._note(now["snapshot"])
        return has_changed

    def distrust(self) -> None:
        self.in_doubt = True
        self._quiet_until = 0.0

    def unchanged(self, fetch: Fetch) -> bool:
        if self._quiet() and fetch(f"SELECT {_SNAPSHOT} AS snapshot")[0]["snapshot"] == self._snapshot:
            return True
        (now,) = fetch(f"SELECT {_SNAPSHOT} AS snapshot, {self._is_same_sql} AS is_same", self._snapshot, self._digest)
        if not now["is_same"]:
            return False
        self._note(now["snapshot"])
        return True

    def confirm(self, fetch: Fetch) -> None:
        if not self.unchanged(fetch):
            raise Stale

    def guard(self, settings: str) -> Step:
        """Return a statement that fails if the catalogue may have changed.

        It also applies `settings`, to save a step.
        """
        if self._quiet():
            test = f"{_SNAPSHOT} = $1"
            expected = texts(self._snapshot)
        else:
            test = self._is_same_sql
            expected = texts(self._snapshot, self._digest)
        guard = f"CASE WHEN {test} THEN {_SNAPSHOT} ELSE pg_catalog.current_setting('{_TRIPWIRE}') END"
        return f"SELECT {guard}, {settings}", expected

    def passed(self, guarded: PGresult) -> None:
        snapshot = _value(guarded)
        self._note(snapshot)
        if snapshot is not None and snapshot == self._last_guarded:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
        self._last_guarded = snapshot

    def agrees(self, probed: PGresult) -> bool:
        """Return whether nothing was committed since the guard passed. After False, `confirm` must decide."""
        return self._snapshot is not None and _value(probed) == self._snapshot

    def _quiet(self) -> bool:
        return time.monotonic() < self._quiet_until

    def _note(self, snapshot: str | None) -> None:
        if snapshot != self._snapshot:
            self._quiet_until = 0.0
        self._snapshot = snapshot
        self.in_doubt = False


def _value(result: PGresult) -> str | None:
    data = result.get_value(0, 0)
    return None if data is None else data.decode()
